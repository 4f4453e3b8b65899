"""All that stepwell uses of MuJoCo beneath its Python API: C functions, structs and the clock."""

import ctypes
import threading
import weakref
from functools import cache
from typing import Any

import mujoco
import numpy as np

from stepwell._errors import UsageError
from stepwell._system import mappings
from stepwell._values.spaces import Array

_NUMBERS = {
    "mjtNum": "f8", "double": "f8", "float": "f4", "int": "i4", "mjtSize": "i8", "mjtBool": "?",
    "mjtByte": "u1", "char": "u1", "size_t": "u8", "uint64_t": "u8", "uintptr_t": "u8",
}  # fmt: skip
_MESSAGE_BYTES = 256
# Gives 0 on a thread that has set the key, and else asks the clock that MuJoCo had before.
_CLOCK = """
define double @clock() {{
  %get = inttoptr i64 {get} to ptr
  %mark = call i64 %get(i64 {key})
  %is_ours = icmp ne i64 %mark, 0
  br i1 %is_ours, label %ours, label %theirs
ours:
  ret double 0.0
theirs:
  %usual = inttoptr i64 {usual} to ptr
  %now = tail call double %usual()
  ret double %now
}}
"""
# For `mjb_apply`, whose own model and data are of no use to us. `call` has a function, a model, a
# data and a count. The last call is a jump, so a single one leaves no frame of ours on the stack.
_REPEAT = """
define void @repeat(ptr %their_model, ptr %their_data, i32 %simulation, ptr %call) {
start:
  %words = load {ptr, ptr, ptr, i64}, ptr %call
  %function = extractvalue {ptr, ptr, ptr, i64} %words, 0
  %model = extractvalue {ptr, ptr, ptr, i64} %words, 1
  %data = extractvalue {ptr, ptr, ptr, i64} %words, 2
  %count = extractvalue {ptr, ptr, ptr, i64} %words, 3
  br label %next
next:
  %left = phi i64 [%count, %start], [%fewer, %more]
  %is_last = icmp eq i64 %left, 1
  br i1 %is_last, label %last, label %more
more:
  call void %function(ptr %model, ptr %data)
  %fewer = sub i64 %left, 1
  br label %next
last:
  musttail call void %function(ptr %model, ptr %data, i32 %simulation, ptr %call)
  ret void
}
"""
# MuJoCo leaves `mjb_apply` by `longjmp` after an error, and compiled code has no tables to unwind.
MOST_REPEATS = 1 if mappings.LONGJMP_UNWINDS else 2**62
_clock_lock = threading.Lock()


def _unsupported(what: object) -> UsageError:
    return UsageError(
        f"MuJoCo {mujoco.__version__} lacks something that compiled envs need ({what}). "
        "Upgrade stepwell, install an earlier MuJoCo, or give the env compiled=False."
    )


@cache
def _library() -> ctypes.CDLL:
    return mappings.library_loaded_by(mujoco._functions.__file__, "mujoco")  # noqa: SLF001


def function(name: str) -> int:
    """The address of a function or a variable of MuJoCo's."""
    try:
        return ctypes.cast(_library()[name], ctypes.c_void_p).value or 0
    except AttributeError as error:
        raise _unsupported(error) from None


def python_function(name: str) -> int:
    """The address of a function of Python's C API, whose thread-local keys are portable."""
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


def address(struct: Any) -> int:
    """Of the C struct behind an `MjModel` or an `MjData`."""
    return int(struct._address)  # noqa: SLF001


@cache
def dtype_of(struct: str) -> np.dtype[Any]:
    """The layout of one of MuJoCo's structs. Pointers are integers."""
    try:
        from mujoco.introspect.structs import STRUCTS

        return _dtype(STRUCTS[struct])
    except (ImportError, AttributeError, KeyError) as error:
        raise _unsupported(repr(error)) from None


def _dtype(node: Any) -> np.dtype[Any]:
    if hasattr(node, "fields"):
        return np.dtype([(field.name, _dtype(field.type)) for field in node.fields], align=True)
    if hasattr(node, "extents"):
        return np.dtype((_dtype(node.inner_type), node.extents))
    if hasattr(node, "inner_type"):
        return np.dtype(np.intp)
    return np.dtype(_NUMBERS[node.name]) if node.name in _NUMBERS else dtype_of(node.name)


def struct_of(wrapper: Any) -> Array:
    """The C struct itself of an `MjModel` or an `MjData`, as an array with no axes."""
    dtype = dtype_of("mjModel" if isinstance(wrapper, mujoco.MjModel) else "mjData")
    memory = (ctypes.c_char * dtype.itemsize).from_address(address(wrapper))
    return np.ndarray((), dtype, memoryview(memory))


def check_layouts(model: Any, data: Any) -> None:
    """Refuse to go on unless the structs, as we read them, agree with the bindings."""
    for wrapper in (model, data):
        struct = struct_of(wrapper)
        for name in struct.dtype.names or ():
            value = getattr(wrapper, name, None)
            if isinstance(value, np.ndarray) and struct[name].ndim == 0 and value.size:
                if wrapper is model or name in ("qpos", "cfrc_ext"):  # Some others are copies.
                    if struct[name] != value.ctypes.data:
                        raise _unsupported(f"{name} is not where its header says")
            elif isinstance(value, int | float) and struct[name] != value:
                raise _unsupported(f"{name} is not where its header says")


class Guard:
    """A batch of one empty simulation, whose `mjb_apply` turns MuJoCo's errors into a result."""

    def __init__(self) -> None:
        make = ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 6)(function("mjb_makeBatch"))
        delete = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function("mjb_deleteBatch"))
        config = np.array([1, 0, 0, 0], np.intc)  # An `mjBatchConfig`: one thread, and no options.
        complaint = ctypes.create_string_buffer(_MESSAGE_BYTES)
        model = _empty_model()
        self.address: int = make(address(model), 1, config.ctypes.data, complaint, len(complaint))
        if not self.address:
            raise mujoco.FatalError(complaint.value.decode(errors="replace"))
        # Not at exit, when a thread that was given up on may still be using it.
        weakref.finalize(self, delete, self.address).atexit = False


@cache
def _empty_model() -> Any:
    return mujoco.MjModel.from_xml_string('<mujoco><size memory="16K"/></mujoco>')


@cache
def repeater() -> int:
    return _assemble(_REPEAT, "repeat")


def _assemble(source: str, name: str) -> int:
    from stepwell._engines.compiled.kernel.numba_internals import assemble

    start, engine = assemble(source, name)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # MuJoCo may call it until the very end.
    return start


def quiet_clock() -> int:
    """The key that a thread sets so that MuJoCo's profiler does not read the time on it.

    The bindings give the whole process a clock, which MuJoCo then reads around every stage of a
    step. Other threads, and ours between steps, still get that clock's times.
    """
    with _clock_lock:
        key, usual, ours = _make_clock()
        callback = ctypes.c_void_p.in_dll(_library(), "mjcb_time")
        if usual and callback.value == usual:
            callback.value = ours
        return key


@cache
def _make_clock() -> tuple[int, int, int]:
    allocate = ctypes.CFUNCTYPE(ctypes.c_void_p)(python_function("PyThread_tss_alloc"))
    create = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(python_function("PyThread_tss_create"))
    if not (key := allocate()) or create(key):
        raise OSError("the process has no thread-specific key left")
    usual = ctypes.c_void_p.in_dll(_library(), "mjcb_time").value or 0
    source = _CLOCK.format(get=python_function("PyThread_tss_get"), key=key, usual=usual)
    return key, usual, _assemble(source, "clock")
