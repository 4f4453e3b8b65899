"""Infos as bytes.

A NumPy scalar takes microseconds to pickle, and most infos are a few of them under the same keys at
every step. Those travel as a record: a header that lists the fields, then the numbers.
"""

import io
import pickle
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from stepwell._native import is_built
from stepwell._values.pickling import dump_result, load_result
from stepwell._values.spaces import Array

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
    """Return the format for a dict with these keys and then these types, if it can have one.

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
    """Return the value's type, or the length of a short array of bytes, such as a RAM's."""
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
    header = _header(tuple([(k, c.dtype.str, c.shape[1:], False) for k, c in columns.items()]))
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
    return None if found is None else {field[0]: column for field, column in found}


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
    first = encoded[0].tobytes()
    if first[0] != _RECORD:
        return None
    header = first[: _PREFIX.unpack_from(first)[1]]
    fields, record = _parse_header(header)
    columns = _split(encoded, header, record)
    return None if columns is None else list(zip(fields, columns, strict=True))


def split(encoded: Array, header: bytes, record: np.dtype[np.void], /) -> list[Array] | None:
    """A new array for each field, if every row of bytes is `header` and then a `record`."""
    start = len(header)
    if encoded[:, :start].tobytes() != header * len(encoded):
        return None
    records = encoded[:, start : start + record.itemsize].view(record)[:, 0]
    return [records[name].copy() for name in record.names or ()]


if is_built("stepwell._values._records"):
    from stepwell._values._records import split as _split
else:
    _split = split
