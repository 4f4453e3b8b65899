"""All that stepwell uses of Numba beyond its decorators.

That is the type of a `Row`, what the helpers of the loop become in compiled code, and the way to
a function's address and to its cache.
"""

# ruff: noqa: SLF001

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache as once
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import extending, types
from numba.core import caching, callconv, cgutils, rewrites, serialize
from numba.core.codegen import RuntimeLinker
from numba.core.compiler_lock import global_compiler_lock
from numba.core.ir import SetAttr
from numba.core.registry import cpu_target
from numba.core.typing.templates import AttributeTemplate
from numba.extending import intrinsic, models

from stepwell._engines.compiled.kernel import cache, copies, loops
from stepwell._engines.compiled.kernel.columns import Layout, Leaf, holds_integers, no_field
from stepwell._engines.compiled.kernel.messages import explain
from stepwell._errors import UsageError

LOCK = global_compiler_lock

_WORD, _BYTES = cgutils.intp_t, cgutils.voidptr_t
_JOB = numba.void(*[numba.intp] * 4)
_BIT_GENERATOR = types.NumPyRandomBitGeneratorType("NumPyRandomBitGeneratorType")
_NUMBAS_GENERATOR = types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")
# In the order of NumPy's C struct `bitgen_t`.
_ADDRESSES = ("state", "fnptr_next_uint64", "fnptr_next_uint32", "fnptr_next_double")
_NOT_DESCRIBED = 1
# Numba links a recursive call only while it compiles. Such code would crash if it were loaded.
_RECURSIVE_CALL = RuntimeLinker.PREFIX.encode()


# Compiling and caching


def address_of(job: Any) -> int:
    job.compile(_JOB)
    result = job.overloads[_JOB.args]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name))


def declared_signatures(jitted: Any) -> list[Any]:
    return [] if jitted._can_compile else list(jitted.nopython_signatures)


def assemble(source: str, name: str) -> tuple[int, Any]:
    """The address of a function in LLVM's own language, and the object that keeps it there."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(source), machine)
    engine.finalize_object()
    return engine.get_function_address(name), engine


def c_function(name: str) -> int:
    """The address of a function of the C library, as compiled code would be linked to it."""
    cpu_target.target_context.codegen()  # LLVM looks into the process only once it has an engine.
    return int(binding.address_of_symbol(name))


def keep_on_disk(dispatcher: Any) -> None:
    """Numba chooses the folder. If none can be written to, or its cache has changed, none is."""
    with suppress(RuntimeError, AttributeError):
        kept = caching.FunctionCache(dispatcher.py_func)
        inner, _ = kept._impl, kept._cache_file
        kept._cache_file = _Files(Path(kept.cache_path), inner.filename_base)
        inner.locator.ensure_cache_path = lambda: None  # `cache.write` sees to that.
        dispatcher._cache = kept


class _Files:
    def __init__(self, folder: Path, stem: str) -> None:
        self._folder, self._stem = folder, stem

    def _path(self, key: Any) -> Path:
        """The stem has the program's digest, and the key the kind of processor."""
        variant = hashlib.sha256(repr((key, numba.__version__)).encode()).hexdigest()[:12]
        return self._folder / f"{self._stem}.{variant}.nbc"

    def load(self, key: Any) -> Any:
        data = cache.read(self._path(key))
        return pickle.loads(data) if data and _RECURSIVE_CALL not in data else None

    def save(self, key: Any, entry: Any) -> None:
        cache.write(self._path(key), serialize.dumps(entry))


# Rows. One is three integers: the address of the table, the env and the thread.


class _Row(types.Type):  # type: ignore[misc]
    def __init__(self, layout: Layout) -> None:
        self.members, self._key = dict(layout.members), repr(layout)
        super().__init__(layout.name)

    @property
    def key(self) -> str:
        return self._key

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return f"row{hashlib.sha256(self._key.encode()).hexdigest()[:20]}", ()


@once
def row_type(kind: str) -> Any:
    """The class of the types of rows of one kind, to which methods can be added."""
    row_class = type(kind, (_Row,), {})
    words = [(name, types.intp) for name in ("table", "row", "thread")]
    extending.register_model(row_class)(lambda owner, row: models.StructModel(owner, row, words))
    return row_class


def _type_of(member: Leaf | Layout) -> Any:
    if isinstance(member, Layout):
        return row_type(member.kind)(member)
    element = numba.from_dtype(member.dtype)
    if not member.shape:
        return element
    return types.Array(element, len(member.shape), "C", readonly=not member.writable)


@extending.infer_getattr
class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = _Row

    def generic_resolve(self, row: _Row, name: str) -> Any:
        if name not in row.members:
            raise numba.TypingError(no_field(row.name, name, row.members))
        return _type_of(row.members[name])


def _load_word(builder: Any, address: Any, index: int = 0) -> Any:
    return builder.load(cgutils.gep(builder, builder.inttoptr(address, _WORD.as_pointer()), index))


def _locate(context: Any, builder: Any, leaf: Leaf, row: Any) -> tuple[Any, list[Any]]:
    """The pointer to a row of a column, and its shape."""

    def word(index: int, known: int | None) -> Any:
        if known is not None:
            return _WORD(known)
        loaded = _load_word(builder, builder.extract_value(row, 0), leaf.entry + index)
        loaded.set_metadata("invariant.load", builder.module.add_metadata([]))
        return loaded

    offset = builder.mul(builder.extract_value(row, 1), word(1, leaf.stride))
    address = builder.add(builder.add(word(0, None), offset), _WORD(leaf.offset))
    element = context.get_data_type(numba.from_dtype(leaf.dtype))
    shape = [word(2 + axis, size) for axis, size in enumerate(leaf.shape)]
    return builder.inttoptr(address, element.as_pointer()), shape


def _array_at(context: Any, builder: Any, kind: Any, data: Any, shape: list[Any]) -> Any:
    """It has no reference count, since the pool owns its memory."""
    itemsize = _WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    strides = [itemsize]
    for size in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], size))
    array = context.make_array(kind)(context, builder)
    context.populate_array(
        array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None
    )
    return array._getvalue()


@extending.lower_getattr_generic(_Row)  # type: ignore[untyped-decorator]
def _get_field(context: Any, builder: Any, kind: _Row, row: Any, name: str) -> Any:
    member = kind.members[name]
    if isinstance(member, Layout):
        return row
    data, shape = _locate(context, builder, member, row)
    if shape:
        return _array_at(context, builder, _type_of(member), data, shape)
    return context.unpack_value(builder, _type_of(member), data)


@rewrites.register_rewrite("after-inference")
class _KeepTypesOfAssignedValues(rewrites.Rewrite):  # type: ignore[misc]
    """Numba would cast a value to its field's type, which it does wrongly for most arrays."""

    def match(self, function: Any, block: Any, typemap: Any, calltypes: Any) -> bool:
        for statement in block.find_insts(SetAttr):
            if isinstance(owner := typemap[statement.target.name], _Row):
                member, value = owner.members[statement.attr], typemap[statement.value.name]
                field = f"{owner.name}.{statement.attr}"
                if isinstance(member, Layout) or not member.writable:
                    raise numba.TypingError(f"{field} is read-only.", statement.loc)
                if not member.shape and isinstance(value, types.Array) and value.ndim:
                    raise numba.TypingError(f"{field} is one number, not an array.", statement.loc)
                number = value.dtype if isinstance(value, types.Array) else value
                if member.dtype.kind in "iu" and isinstance(number, types.Float):
                    raise numba.TypingError(holds_integers(field), statement.loc)
                del calltypes[statement]
                calltypes[statement] = types.none(owner, value)
        return False


def _fill(array: Any, value: Any) -> None:
    array[:] = value


@extending.lower_setattr_generic(_Row)  # type: ignore[untyped-decorator]
def _set_field(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    (owner, kind), (row, value) = signature.args, arguments
    member = owner.members[name]
    (data, shape), field = _locate(context, builder, member, row), _type_of(member)
    if not shape:
        context.pack_value(builder, field, context.cast(builder, value, kind, field), data)
    elif kind == field:  # This compiles in far less time than the general case.
        given = context.make_array(kind)(context, builder, value)
        for ours, theirs in zip(shape, cgutils.unpack_tuple(builder, given.shape), strict=True):
            with cgutils.if_unlikely(builder, builder.icmp_signed("!=", ours, theirs)):
                message = f"{owner.name}.{name} was assigned an array of another shape"
                context.call_conv.return_user_exc(builder, ValueError, (message,))
        cgutils.raw_memmove(builder, data, given.data, given.nitems, given.itemsize)
    else:
        array = _array_at(context, builder, field, data, shape)
        context.compile_internal(builder, _fill, types.none(field, kind), [array, value])


def _typed(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make the signature and the generator that an intrinsic returns."""

    def pair(build: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = build(context, builder, *arguments)
            return context.get_dummy_value() if value is None else value

        return result(*parameters), generate

    return pair


def row_of(layout: Layout) -> Any:
    def typer(typing_context: Any, table: Any, row: Any, thread: Any) -> Any:
        return _typed(_type_of(layout), *[types.intp] * 3)(
            lambda context, builder, *words: cgutils.make_anonymous_struct(builder, words)
        )

    return intrinsic(typer)


def _env_and_thread(typing_context: Any, row: Any) -> Any:
    return _typed(types.UniTuple(types.intp, 2), row)(
        lambda context, builder, words: cgutils.pack_array(
            builder, [builder.extract_value(words, place) for place in (1, 2)]
        )
    )


# Raw memory and C functions


def _peek(typing_context: Any, address: Any) -> Any:
    return _typed(types.intp, types.intp)(lambda context, builder, at: _load_word(builder, at))


def _pointer(typing_context: Any, address: Any) -> Any:
    return _typed(types.voidptr, types.intp)(lambda _, builder, at: builder.inttoptr(at, _BYTES))


def _move(typing_context: Any, target: Any, source: Any, size: Any) -> Any:
    @_typed(types.none, *[types.intp] * 3)
    def move(context: Any, builder: Any, target: Any, source: Any, size: Any) -> None:
        target, source = (builder.inttoptr(address, _BYTES) for address in (target, source))
        cgutils.raw_memmove(builder, target, source, size, 1)

    return move


def _call_c(typing_context: Any, function: Any, arguments: Any) -> Any:
    """For C functions of integers and pointers. The result has a whole register's bits."""

    @_typed(types.intp, types.intp, arguments)
    def call(context: Any, builder: Any, address: Any, given: Any) -> Any:
        values = zip(cgutils.unpack_tuple(builder, given), arguments, strict=True)
        words = [context.cast(builder, value, kind, types.intp) for value, kind in values]
        kind = ir.FunctionType(_WORD, [_WORD] * len(words))
        return builder.call(builder.inttoptr(address, kind.as_pointer()), words)

    return call


def call_c(function: int, arguments: tuple[int, ...]) -> int:
    raise NotImplementedError("only compiled code can call this")


# Calling a kernel


def _attempt(typing_context: Any, function: Any, given: Any) -> Any:
    # Numba's own `try` would lose the exception. This keeps the address of its description.
    plain = function.dispatcher.py_func
    try:
        taken = tuple(given)[: plain.__code__.co_argcount]
        called = function.get_call_type(typing_context, taken, {})
    except Exception as error:
        raise UsageError(explain(plain, error)) from None
    result_type = types.Tuple([types.boolean, types.intp, called.return_type])

    @_typed(result_type, function, given)
    def call(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        compiled = function.dispatcher.get_compile_result(called)
        context.add_linking_libs([compiled.library])
        values = cgutils.unpack_tuple(builder, arguments)
        values = [context.cast(builder, *each) for each in zip(values, given, called.args)]  # noqa: B905
        status, result = context.call_internal_no_propagate(
            builder, compiled.fndesc, called, values
        )
        with cgutils.if_unlikely(builder, status.is_python_exc):  # Its thread cannot keep it.
            python = context.get_python_api(builder)
            gil = python.gil_ensure()
            python.err_clear()
            python.gil_release(gil)
        address = builder.ptrtoint(status.excinfoptr, _WORD)
        error = builder.select(status.is_user_exc, address, _WORD(_NOT_DESCRIBED))
        return context.make_tuple(builder, result_type, [status.is_error, error, result])

    return call


def _complete(typing_context: Any, outcome: Any) -> Any:
    parts = outcome if isinstance(outcome, types.BaseTuple) else ()
    are_numbers = all(isinstance(part, types.Number | types.Boolean) for part in parts)
    if len(parts) not in (2, 3) or not are_numbers:
        raise UsageError(loops.WRONG_OUTCOME.format(outcome))
    result_type = types.Tuple([types.float64, types.boolean, types.boolean])

    @_typed(result_type, outcome)
    def convert(context: Any, builder: Any, given: Any) -> Any:
        values = zip(cgutils.unpack_tuple(builder, given), parts, result_type, strict=False)
        cast = [context.cast(builder, *each) for each in values]
        return context.make_tuple(builder, result_type, [*cast, cgutils.false_bit][:3])

    return convert


def _raise_described(typing_context: Any, address: Any) -> Any:
    @_typed(types.none, types.intp)
    def throw(context: Any, builder: Any, address: Any) -> None:
        description = builder.inttoptr(address, callconv.excinfo_ptr_t)
        status = context.call_conv._get_return_status(
            builder, callconv.RETCODE_USEREXC, description
        )
        with builder.if_then(status.is_error):
            context.call_conv.return_status_propagate(builder, status)

    return throw


_RAISE = intrinsic(_raise_described)
_raise = numba.njit(lambda address: _RAISE(address))


def exception_of(error: int) -> Exception:
    """The exception that a compiled `attempt` has given this number for. Ask only once."""
    try:
        if error != _NOT_DESCRIBED:
            _raise(error)
    except Exception as raised:
        return raised.with_traceback(None)
    return RuntimeError("Python code in the kernel raised. Give it compiled=False to see what.")


# Generators. Numba draws from NumPy's own, but takes 16 µs to unpack one that is passed to it.


class _Generator(types.NumPyRandomGeneratorType):  # type: ignore[misc]
    """As Numba's, but `integers` takes a single bound too."""


_GENERATOR = _Generator("Generator")
extending.register_model(_Generator)(
    lambda owner, _: owner.lookup(_NUMBAS_GENERATOR).__class__(owner, _GENERATOR)
)
_AS_NUMBAS = intrinsic(
    lambda typing_context, rng: _typed(_NUMBAS_GENERATOR, rng)(lambda context, builder, rng: rng)
)


@extending.overload_method(_Generator, "integers")
def _integers(rng, low, high=None, size=None, dtype=np.int64, endpoint=False):  # type: ignore[no-untyped-def]
    def draw(rng, low, high=None, size=None, dtype=np.int64, endpoint=False):  # type: ignore[no-untyped-def]
        if high is None:
            return _AS_NUMBAS(rng).integers(0, low, size, dtype, endpoint)
        return _AS_NUMBAS(rng).integers(low, high, size, dtype, endpoint)

    return draw


def _generator_of(typing_context: Any, entry: Any) -> Any:
    @_typed(_GENERATOR, entry)
    def make(context: Any, builder: Any, array: Any) -> Any:
        words = context.make_array(entry)(context, builder, array).data
        bits = cgutils.create_struct_proxy(_BIT_GENERATOR)(context, builder)
        for place, name in enumerate(_ADDRESSES):
            setattr(bits, name, builder.load(cgutils.gep(builder, words, place)))
        generator = cgutils.create_struct_proxy(_GENERATOR)(context, builder)
        generator.bit_generator = bits._getvalue()
        return generator._getvalue()

    return make


def _prefetch_generator(typing_context: Any, entry: Any) -> Any:
    @_typed(types.none, entry)
    def prefetch(context: Any, builder: Any, array: Any) -> None:
        state = builder.load(context.make_array(entry)(context, builder, array).data)
        flags = [cgutils.int32_t(flag) for flag in (1, 3, 1)]  # To write; keep it close; data.
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in (0, 56):  # It may lie across two cache lines.
            address = builder.add(state, state.type(offset))
            builder.call(function, [builder.inttoptr(address, _BYTES), *flags])

    return prefetch


ENV_AND_THREAD, POINTER, CALL_C = map(intrinsic, (_env_and_thread, _pointer, _call_c))
# What stands for each of these plain functions in compiled code.
INTRINSICS: dict[Any, Any] = {
    call_c: CALL_C,
    copies.move: intrinsic(_move),
    copies.peek: intrinsic(_peek),
    loops.attempt: intrinsic(_attempt),
    loops.complete: intrinsic(_complete),
    loops.generator_of: intrinsic(_generator_of),
    loops.prefetch_generator: intrinsic(_prefetch_generator),
}
