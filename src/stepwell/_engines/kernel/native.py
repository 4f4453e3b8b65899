"""What the helpers of `loops` become in compiled code."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from stepwell._engines.kernel import loops

_GENERATOR = types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")
_BIT_GENERATOR = types.NumPyRandomBitGeneratorType("NumPyRandomBitGeneratorType")
# In the order of NumPy's C struct `bitgen_t`.
_ADDRESSES = ("state", "fnptr_next_uint64", "fnptr_next_uint32", "fnptr_next_double")


def _borrow(typing_context: Any, array: Any) -> Any:
    # Each `array[row]` would otherwise cost two atomic operations: more than a small env's step.
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        view.meminfo = cgutils.get_null_value(view.meminfo.type)
        return view._getvalue()

    return array(array), generate


def _generator_of(typing_context: Any, table: Any, row: Any) -> Any:
    # Numba draws from NumPy's own generators, but takes 16 µs to unpack one that is passed to it.
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = cgutils.create_struct_proxy(_BIT_GENERATOR)(context, builder)
        for column, name in enumerate(_ADDRESSES):
            setattr(bits, name, _load_address(context, builder, table, arguments, column))
        generator = cgutils.create_struct_proxy(_GENERATOR)(context, builder)
        generator.bit_generator = bits._getvalue()
        return generator._getvalue()

    return _GENERATOR(table, types.intp), generate


def _prefetch_generator(typing_context: Any, table: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        state = _load_address(context, builder, table, arguments, 0)
        flags = [cgutils.int32_t(flag) for flag in (1, 3, 1)]  # To write; keep it close; data.
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in (0, 56):  # It may lie across two cache lines.
            address = builder.add(state, state.type(offset))
            builder.call(prefetch, [builder.inttoptr(address, cgutils.voidptr_t), *flags])
        return context.get_dummy_value()

    return types.none(table, types.intp), generate


def _load_address(context: Any, builder: Any, table: Any, arguments: Any, column: int) -> Any:
    addresses = context.make_array(table)(context, builder, arguments[0])
    index = [arguments[1], context.get_constant(types.intp, column)]
    return builder.load(cgutils.get_item_pointer(context, builder, table, addresses, index))


INTRINSICS: dict[Any, Any] = {
    loops.borrow: intrinsic(_borrow),
    loops.generator_of: intrinsic(_generator_of),
    loops.prefetch_generator: intrinsic(_prefetch_generator),
}
