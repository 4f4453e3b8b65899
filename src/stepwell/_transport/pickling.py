"""Pickling for users' values, and the records that let common infos do without it."""

import contextlib
import io
import pickle
import struct
import sys
import weakref
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any, Generic, TypeVar

import cloudpickle
import numpy as np

from stepwell._errors import UsageError
from stepwell._signals import pass_on_if_from_handler
from stepwell._transport.initializer import on_arrival
from stepwell._transport.spaces import Array

T = TypeVar("T")

_WITH_SETTER = 6  # The length of a reduction that ends with the function that sets its state.
# The classes that have travelled by value. This process defined those that left before they came.
_DEFINED_HERE: "weakref.WeakKeyDictionary[type, bool]" = weakref.WeakKeyDictionary()
_RENEW_CLASSES = ContextVar("renew_classes", default=True)


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, but for two things that it does.

    It may drop the file name of code, which leaves a traceback without its lines. And when a
    class comes back to the process that defined it, it overwrites the class with that copy.
    """

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            return _make_code, (*self.dispatch_table[CodeType](value), value.co_filename)
        if isinstance(value, type | FunctionType):
            _send_orphan_by_value(value.__module__)
        reduced = super().reducer_override(value)
        if type(value) is FunctionType and type(reduced) is tuple and len(reduced) == _WITH_SETTER:
            return *reduced[:-1], partial(_fill_function, reduced[-1])
        if isinstance(value, type) and type(reduced) is tuple and len(reduced) == _WITH_SETTER:
            _DEFINED_HERE.setdefault(value, True)
            return *reduced[:-1], partial(_fill_class, reduced[-1])
        return reduced


def _fill_class(set_state: Any, kind: type, state: Any) -> None:
    is_new = kind not in _DEFINED_HERE
    if not _DEFINED_HERE.setdefault(kind, False) and (is_new or _RENEW_CLASSES.get()):
        set_state(kind, state)
        on_arrival(kind)


def _fill_function(set_state: Any, function: FunctionType, state: Any) -> None:
    set_state(function, state)
    on_arrival(function)


def _send_orphan_by_value(name: str | None) -> None:
    """A file can be loaded as `plugins.maze` where there is no `plugins` to import it from."""
    if name in sys.modules and name.partition(".")[0] not in sys.modules:
        cloudpickle.register_pickle_by_value(sys.modules[name])


def _make_code(make: Any, arguments: tuple[Any, ...], filename: str) -> Any:
    return make(*arguments).replace(co_filename=filename)


def dump_by_value(value: Any, pickler: type[ValuePickler] = ValuePickler) -> bytes:
    """Pickle anything that can be: lambdas, closures and the classes of the main script too."""
    file = io.BytesIO()
    pickler(file).dump(value)
    return file.getvalue()


class Sealed(Generic[T]):
    """A user's value on its way to or from a worker.

    It is pickled at once, so the sender hears if it cannot be. It is unpickled only in `open`,
    so a value that cannot be loaded fails its own request and not the channel.
    """

    __slots__ = ("_content", "_remote")

    def __init__(
        self, value: T, *, remote: bool, pickler: type[ValuePickler] = ValuePickler
    ) -> None:
        self._remote = remote
        self._content: Any = dump_by_value(value, pickler) if remote else value

    @classmethod
    def of_pickle(cls, pickled: bytes) -> "Sealed[Any]":
        sealed: Sealed[Any] = Sealed(pickled, remote=False)
        sealed._remote = True
        return sealed

    def pickled(self) -> bytes:
        content: bytes = self._content if self._remote else dump_by_value(self._content)
        return content

    def open(self, *, renew_classes: bool = False, result_of: str | None = None) -> T:
        """A class that came by value before keeps its attributes and globals, unless renewed.

        What an env returned as the `result_of` a call raises `Unloadable` if it cannot be loaded.
        """
        value: T = self._content
        if self._remote:
            token = _RENEW_CLASSES.set(renew_classes)
            try:
                file, what = io.BytesIO(self._content), f"a result of {result_of}"
                value = load_result(file, what) if result_of else pickle.load(file)
            finally:
                _RENEW_CLASSES.reset(token)
        return value


def seal(
    value: T, what: str, *, remote: bool, pickler: type[ValuePickler] = ValuePickler
) -> Sealed[T]:
    """Seal an argument of the caller's, or refuse it by the name `what`."""
    try:
        return Sealed(value, remote=remote, pickler=pickler)
    except Exception as error:
        pass_on_if_from_handler(error)
        raise UsageError(
            f"{what} cannot be pickled for a worker ({type(error).__name__}: {error}). "
            "Make such objects inside the env, or use backend='thread' or 'inline'."
        ) from error


def dump_result(value: Any) -> bytes:
    """Pickle what an env returned: the fast way if that works, by value if not."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        pass_on_if_from_handler(error)
        return dump_by_value(value)


class Unloadable(Exception):
    """A value that a worker has pickled cannot be unpickled. The text goes after "returned"."""


class _Unpickler(pickle.Unpickler):
    latest = "value"

    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith(("numpy", "cloudpickle", "copyreg", "builtins", "stepwell.")):
            self.latest = name
        return super().find_class(module, name)


def load_result(file: io.BytesIO, what: str) -> Any:
    """Unpickle the next of an env's values, which the error calls `what`."""
    start = file.tell()
    try:
        return pickle.load(file)
    except Exception as error:
        pass_on_if_from_handler(error)
        file.seek(start)
        culprit = _Unpickler(file)
        with contextlib.suppress(Exception):
            culprit.load()
        raise Unloadable(
            f"{what} with a {culprit.latest} that was pickled but cannot be unpickled here "
            f"({type(error).__name__}: {error}). Mend its class, or return plain data."
        ) from error


# A NumPy scalar takes microseconds to pickle, and most infos are a few of them under the same
# keys at every step. Those travel as a record: a header that lists the fields, then the numbers.
# A field is (key, dtype, shape, whether it is a Python number).
Field = tuple[str, str, tuple[int, ...], bool]
Fields = tuple[Field, ...]

_RECORD = 0  # The first byte of a record. A pickle starts with 0x80.
_PREFIX = struct.Struct("=BI")
_STRUCT_CODES: dict[type, str] = {
    bool: "?",
    int: "q",
    float: "d",
    np.bool_: "?",
    np.float32: "f",
    np.float64: "d",
    np.int8: "b",
    np.int16: "h",
    np.int32: "i",
    np.int64: "q",
    np.uint8: "B",
    np.uint16: "H",
    np.uint32: "I",
    np.uint64: "Q",
}


@lru_cache(maxsize=256)
def _header(fields: Fields) -> bytes:
    listing = pickle.dumps(fields)
    return _PREFIX.pack(_RECORD, _PREFIX.size + len(listing)) + listing


@lru_cache(maxsize=256)
def _parse_header(header: bytes) -> tuple[Fields, np.dtype[np.void]]:
    fields: Fields = pickle.loads(header[_PREFIX.size :])
    return fields, np.dtype([("", dtype, shape) for _, dtype, shape, _ in fields])


@dataclass(frozen=True, slots=True)
class RecordFormat:
    header: bytes
    packing: struct.Struct  # Of the header and then the values.
    sizes: bytes  # Of each value.


@lru_cache(maxsize=256)
def record_format(*keys_and_types: Any) -> RecordFormat | None:
    """For a dict with these keys and then these types of values, if it can be a record.

    A number in place of a type stands for an array of so many bytes.
    """
    count = len(keys_and_types) // 2
    keys, types = keys_and_types[:count], keys_and_types[count:]
    codes = [f"{kind}s" if type(kind) is int else _STRUCT_CODES.get(kind, "") for kind in types]
    if any(type(key) is not str for key in keys) or not all(codes):
        return None
    fields = tuple(
        (key, "|u1", (kind,), False)
        if type(kind) is int
        else (key, np.dtype(kind).str, (), kind in (bool, int, float))
        for key, kind in zip(keys, types, strict=True)
    )
    header = _header(fields)
    sizes = bytes(struct.calcsize(f"={code}") for code in codes)
    return RecordFormat(header, struct.Struct(f"={len(header)}s{''.join(codes)}"), sizes)


def _type_in_record(value: Any) -> type | int:
    """A short array of bytes, such as an emulator's memory, is slow to pickle too."""
    is_bytes = type(value) is np.ndarray and value.dtype == np.uint8 and value.ndim == 1
    return len(value) if is_bytes and 0 < len(value) < 256 else type(value)


def encode_info(info: Any) -> bytes:
    if type(info) is dict:
        values: Any = info.values()
        record = record_format(*info, *map(type, values))
        if not record and (record := record_format(*info, *map(_type_in_record, values))):
            values = [value.tobytes() if type(value) is np.ndarray else value for value in values]
        if record:
            try:
                return record.packing.pack(record.header, *values)
            except struct.error:  # An int beyond 64 bits.
                pass
    elif not isinstance(info, Mapping):
        raise TypeError(f"info must be a dict, but the env returned a {type(info).__name__}")
    try:
        return dump_result(info)
    except Exception:
        for key, value in info.items():
            try:
                dump_result(value)
            except Exception as error:
                raise TypeError(f"info[{key!r}] cannot be pickled: {error}") from None
        raise


def info_record_format(columns: Mapping[str, Array]) -> tuple[bytes, np.dtype[np.void]]:
    """The header, and the dtype of the numbers after it, for infos with a column per key."""
    header = _header(tuple((k, c.dtype.str, c.shape[1:], False) for k, c in columns.items()))
    return header, _parse_header(header)[1]


def decode_info(blob: bytes) -> dict[str, Any]:
    if not blob:
        return {}
    if blob[0] != _RECORD:
        info: dict[str, Any] = load_result(io.BytesIO(blob), "an info")
        return info
    start = _PREFIX.unpack_from(blob)[1]
    fields, dtype = _parse_header(blob[:start])
    record = np.frombuffer(blob, dtype, 1, start)[0]
    return {
        key: value.item() if native else value.copy() if shape else value
        for (key, _, shape, native), value in zip(fields, record, strict=True)
    }


def as_pickle(info: bytes) -> bytes:
    """An encoded info, in the form that is fit to be stored."""
    return pickle.dumps(decode_info(info)) if info and info[0] == _RECORD else info


def decode_info_columns(encoded: Array) -> dict[str, Array] | None:
    """One array per key, if these rows of bytes are all records with the same fields."""
    found = _fields_and_columns(encoded)
    return None if found is None else {field[0]: column.copy() for field, column in found}


def decode_info_rows(encoded: Array) -> list[dict[str, Any]] | None:
    """What `decode_info` gives for each such row, in a fraction of the time."""
    if not (found := _fields_and_columns(encoded)):
        return None
    keys = [field[0] for field, _ in found]
    columns = [_values(field, column) for field, column in found]
    return [dict(zip(keys, values, strict=True)) for values in zip(*columns, strict=True)]


def _values(field: Field, column: Array) -> list[Any]:
    _, _, shape, is_python_number = field
    if is_python_number:
        return list(column.tolist())
    return [row.copy() for row in column] if shape else list(column)


def _fields_and_columns(encoded: Array) -> list[tuple[Field, Array]] | None:
    if encoded[0, 0] != _RECORD:
        return None
    start = _PREFIX.unpack_from(encoded[0])[1]
    header = encoded[0, :start].tobytes()
    if encoded[:, :start].tobytes() != header * len(encoded):
        return None
    fields, dtype = _parse_header(header)
    records = encoded[:, start : start + dtype.itemsize].view(dtype)[:, 0]
    return list(zip(fields, map(records.__getitem__, dtype.names or ()), strict=True))
