"""Keeps together the arrays and tensors that share memory, which an ordinary pickle would part."""

import array as arrays
import ctypes
import mmap
import sys
from collections.abc import Callable, Container, Iterable
from itertools import pairwise
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np

from stepwell._state.copying.own_code import library_of
from stepwell._values.spaces import Array

C_DATA: Any = ctypes.Structure.__base__
BUFFERS = (bytearray, arrays.array, C_DATA)
_PLAIN = (np.ndarray, np.memmap)
_LARGE = 1024  # Items.
_SLACK = 4096  # So many bytes of a buffer are saved though no view may cover them.


class CallResult:
    """Stands in a pickle for what this call will return."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


class _Blank(NamedTuple):
    """Takes the place of a large buffer, of which only the parts that are looked at are saved."""

    memory: CallResult
    room: int  # Once so many more bytes have been saved, it is cheaper to save them all.


class Memory:
    """Reduces the arrays of one pickle, which holds the buffers of the ids in `held` whole."""

    def __init__(self, held: Container[int]) -> None:
        self.owners: dict[int, Any] = {}  # The arrays and buffers that the saved arrays look into.
        self.blanks: dict[int, _Blank] = {}
        self._held = held
        self._spans: dict[int, tuple[int, int]] = {}  # Of the owners, which takes long to find.
        self._whole: dict[int, Any] = {}  # What stands for each owner that is saved as a whole.
        self._tensors: dict[tuple[int, int, Any], Any] = {}
        self._loose: list[Any] = []  # Those that may overlap others in a way that a copy lacks.

    def reduce(self, array: Any) -> Any:
        whole, root = owners_of(array)
        is_plain = type(array) in _PLAIN and type(whole) in _PLAIN and array.size > 0
        if root is not whole:
            if is_plain and (reduced := _reduce_borrowed(whole, root)):
                return reduced if array is whole else as_view_of(whole, array)
            _check_is_private(whole, root)
        if not is_plain or (whole.dtype.hasobject and not _is_list_of_objects(whole)):
            self._loose += [array] * bool(array.size)
            return NotImplemented
        owner: Any = root if isinstance(root, BUFFERS) else whole
        if id(owner) not in self.owners:
            self._meet(owner, array, is_borrowed=root is not owner and type(root) is not bytes)
        if id(array) == id(owner) and id(owner) in self._whole:
            return _reduce_whole(array)
        form = array.shape, array.dtype, span(array)[2] - self._span(owner)[0], array.strides
        memory = self._whole[id(owner)] if id(owner) in self._whole else self._fill(owner, array)
        return look_into, (memory, *form, array.flags.writeable)

    def _span(self, owner: Any) -> tuple[int, int]:
        return self._spans.get(id(owner)) or self._spans.setdefault(id(owner), span(owner)[:2])

    def _meet(self, owner: Any, array: Array, *, is_borrowed: bool) -> None:
        self.owners[id(owner)] = owner
        self._loose += [owner] * is_borrowed
        is_array = isinstance(owner, np.ndarray)
        if array is owner and array.flags.forc:
            self._whole[id(owner)] = owner
            return
        start, end = self._span(owner)
        is_needed = end - start <= 2 * array.nbytes + _SLACK or id(owner) in self._held
        if not is_array and is_needed:
            self._whole[id(owner)] = CallResult(np.frombuffer, owner, "u1")
        elif is_array and (
            owner.dtype.hasobject or (is_needed and owner.flags.forc and owner.flags.writeable)
        ):
            self._whole[id(owner)] = owner
        else:  # The system gives such zeros no memory until they are written.
            self.blanks[id(owner)] = _Blank(CallResult(np.zeros, end - start, "u1"), end - start)

    def _fill(self, owner: Any, array: Array) -> CallResult:
        memory, room = self.blanks[id(owner)]
        if room >= 0:
            if (room := room - array.nbytes) < 0:
                array = owner if isinstance(owner, np.ndarray) else np.frombuffer(owner, "u1")
            offset = span(array)[2] - self._span(owner)[0]
            memory = CallResult(fill, memory, offset, array.strides, np.array(array, order="C"))
            self.blanks[id(owner)] = _Blank(memory, room)
        return memory

    def reduce_tensor(self, tensor: Any) -> Any:
        reduced = self._reduce_values(tensor)
        if not tensor.is_leaf or tensor.grad is None:
            return reduced
        if reduced is NotImplemented:  # PyTorch's own pickle lacks the gradient.
            reduced = tensor.__reduce_ex__(2)
        return *reduced, tensor.grad, None, None, set_gradient

    def _reduce_values(self, tensor: Any) -> Any:
        """Reduce a tensor to a view of the first one on its storage, which brings all of that."""
        torch = sys.modules["torch"]
        if type(tensor) is torch.nn.Parameter or tensor.layout != torch.strided:
            return NotImplemented  # These are pickled as the plain tensors that they hold.
        storage = tensor.untyped_storage()
        if tensor.is_cpu and storage.is_shared():
            raise SharedWithOutside
        if not is_a(tensor, "Tensor") or tensor.requires_grad or tensor.is_conj():
            self._loose.append(tensor)
        elif storage.data_ptr():
            memory = storage.data_ptr(), storage.nbytes(), tensor.dtype
            if (first := self._tensors.setdefault(memory, tensor)) is not tensor:
                place = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
                return methodcaller("as_strided", *place), (first,)
            self._loose.append(tensor)
        return NotImplemented

    def parted(self, pickled: Callable[[], Iterable[Any]]) -> Any:
        """Return an object that shares memory with another and whose copy would not, if any."""
        if not self._loose:
            return None
        buffers = [value for value in pickled() if issubclass(type(value), BUFFERS)]
        everything = {id(each): each for each in (*self.owners.values(), *buffers, *self._loose)}
        spans = sorted(((*span(each)[:2], each) for each in everything.values()), key=itemgetter(0))
        loose = set(map(id, self._loose))
        for (_, end, one), (start, _, other) in pairwise(s for s in spans if s[0] < s[1]):
            if start < end:
                return one if id(one) in loose else other
        return None


class SharedWithOutside(TypeError):
    def __init__(self) -> None:
        super().__init__("its memory is shared with a file or with other processes")


def is_a(value: Any, name: str) -> bool:
    """Whether it is of this class of PyTorch's, which is not imported to tell."""
    return type(value) is getattr(sys.modules.get("torch"), name, None)


def owners_of(array: Any) -> tuple[Any, Any]:
    """Return the last array among those that it looks into, and what has the memory of that."""
    whole = root = array
    while (base := _base_of(root)) is not None:
        root = base
        if isinstance(base, np.ndarray):
            whole = base
    return whole, root


def _base_of(value: Any) -> Any:
    return value.obj if type(value) is memoryview else getattr(value, "base", None)


def _check_is_private(whole: Any, root: Any) -> None:
    if isinstance(root, mmap.mmap):
        if getattr(whole, "mode", None) != "c":
            raise SharedWithOutside
    elif isinstance(root, C_DATA):
        check_owns_memory(root)
    elif not isinstance(root, (bytes, *BUFFERS)) and library_of(root) not in ("jaxlib", "torch"):
        # An object with no public member only keeps the memory alive, and cannot write to it.
        if any(not name.startswith("_") for name in dir(root)):
            raise TypeError(f"it looks into the memory of a {type(root).__name__}")


def check_owns_memory(data: Any) -> None:
    """Refuse a value of `ctypes` that looks into other memory."""
    if not data._b_needsfree_:
        raise TypeError("it looks into memory that is not its own")


def _is_list_of_objects(whole: Array) -> bool:
    return bool(whole.dtype == object and whole.flags.forc)


def span(value: Any) -> tuple[int, int, int]:
    """Return the addresses at which its memory starts and ends, and that of its first item."""
    if hasattr(type(value), "untyped_storage"):
        start = value.untyped_storage().data_ptr()
        return start, start + value.untyped_storage().nbytes(), start
    array = np.frombuffer(value, "u1") if isinstance(value, BUFFERS) else np.asarray(value)
    first = array.ctypes.data
    if array.flags.forc:
        return first, first + array.nbytes, first
    return *np.lib.array_utils.byte_bounds(array), first


def _reduce_whole(array: Array) -> Any:
    if array.dtype.hasobject:  # Its items may hold views of it, so its memory must come first.
        order = "C" if array.flags.c_contiguous else "F"
        return np.empty, (array.shape, "O", order), list(array.flat), None, None, fill_objects
    if array.size > _LARGE and array.flags.carray and _is_uniform(array):
        return np.full, (array.shape, array.flat[0], array.dtype)  # As most bounds of images are.
    return NotImplemented


def _is_uniform(array: Array) -> bool:
    raw = array.tobytes()
    return raw == raw[: array.itemsize] * array.size


def _reduce_borrowed(whole: Any, root: Any) -> Any:
    """Say how to get this array again from a tensor, or from a file that is mapped for reading."""
    if isinstance(root, mmap.mmap) and getattr(whole, "mode", None) == "r":
        order = "C" if whole.flags.c_contiguous else "F"
        return np.memmap, (str(whole.filename), whole.dtype, "r", whole.offset, whole.shape, order)
    if is_a(root, "Tensor") and whole.flags.forc:
        if root.numpy().__array_interface__ == whole.__array_interface__:
            return methodcaller("numpy"), (root,)
    return None


def as_view_of(whole: Array, view: Array) -> Any:
    offset = view.ctypes.data - whole.ctypes.data
    return np.ndarray, (view.shape, view.dtype, whole, offset, view.strides)


# Stored pickles call these.


def look_into(
    memory: Array, shape: Any, dtype: Any, offset: int, strides: Any, is_writeable: bool
) -> Array:
    view: Array = np.ndarray(shape, dtype, memory, offset, strides)
    if not is_writeable:
        view.flags.writeable = False
    return view


def fill(memory: Array, offset: int, strides: Any, values: Array) -> Array:
    np.ndarray(values.shape, values.dtype, memory, offset, strides)[...] = values
    return memory


def set_gradient(tensor: Any, gradient: Any) -> None:
    tensor.grad = gradient


def fill_objects(array: Array, items: list[Any]) -> None:
    for index, item in zip(np.ndindex(array.shape), items, strict=True):
        array[index] = item
