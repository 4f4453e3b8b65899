"""Python and NumPy values as JSON, and back.

What JSON lacks is an object with one key that starts with `$`. Decoding builds only the types
in `_BUILDERS`: no name in a file is ever imported or called.
"""

import base64
import dataclasses
import datetime
import enum
import json
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, TypeAlias
from uuid import UUID

import numpy as np
from gymnasium.spaces import GraphInstance
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from stepwell._values.spaces import Array, object_column, to_array

Json: TypeAlias = Any
Builders: TypeAlias = Mapping[str, Callable[[Any], Any]]

_DEEPEST = 100  # Well within what JSON parsers follow. It also ends a value that holds itself.
_LONGEST_INTEGER = 14_000  # In bits. Python neither prints nor parses over 4,300 digits.
_HASHABLE_TAGS = ("$scalar", "$frozenset", "$bytes", "$float", "$complex", "$int")


class Unstorable(Exception):
    """A value has no encoding. The message says where it is and what it is."""


class Encoder:
    """Turns values into what `dumps` takes.

    A subclass of a type is stored as that type, and other well-known values as plain ones.
    """

    def __init__(self) -> None:
        self.path: list[Any] = []  # The keys that lead to the value in hand.
        self.has_long_integer = False

    def encode(self, value: Any, key: Any) -> Json:
        """Encode the value that its container calls `key`."""
        kind = type(value)
        if value is None or kind is str or kind is bool:
            return value
        if kind is float and math.isfinite(value):
            return value
        if kind is int and value.bit_length() <= _LONGEST_INTEGER:
            return value
        self.path.append(key)
        if len(self.path) > _DEEPEST:
            del self.path[4:]
            raise self._refusal(f"holds itself, or is nested more than {_DEEPEST} deep")
        encoded = self._tagged(value)
        self.path.pop()
        return encoded

    def key(self, key: Any) -> Json:
        """Encode a dict's key or a set's member, which must be hashable when it comes back."""
        encoded = self.encode(key, key)
        if not _is_hashable(encoded):
            raise self._refusal(f"has {key!r:.80} as a key, which would come back unhashable")
        return encoded

    def array(self, array: Array) -> Json:
        return {"$array": [self._dtype(array.dtype), list(array.shape), _text(array.tobytes())]}

    def other(self, value: Any) -> Json:
        """Encode a value that will not come back with its own type, or a base of that."""
        match value:
            case enum.Enum():
                return self.encode(value.value, "value")
            case int():
                self.has_long_integer = True
                return {"$int": hex(value)}
            case datetime.date() | datetime.time():
                return value.isoformat()
            case datetime.timedelta():
                return value.total_seconds()
            case Decimal() | Fraction() | UUID():
                return str(value)
            case os.PathLike():
                return os.fsdecode(value)
            case deque() | range():
                return self._items(value)
            case SimpleNamespace():
                return self.mapping(vars(value))
        if (fields := fields_of(value)) is not None:
            return self.mapping(fields)
        if hasattr(type(value), "model_dump"):  # It is a pydantic model.
            return self._tagged(value.model_dump())
        if hasattr(type(value), "__dlpack__") and not isinstance(value, np.ndarray):
            with suppress(TypeError, RuntimeError):  # The tensor is sparse, or on another device.
                return self._any_array(to_array(value))
        kind = type(value)
        raise self._refusal(f"is a {kind.__module__}.{kind.__qualname__}")

    def _tagged(self, value: Any) -> Json:
        match value:
            case np.generic() if not value.dtype.hasobject:  # Before float: float64 is both.
                held = _describable(np.asarray(value))
                return {"$scalar": [self._dtype(held.dtype), _text(held.tobytes())]}
            case Mapping():
                return self.mapping(value)
            case list():
                return self._items(value)
            case np.ndarray():
                return self._any_array(value)
            case GraphInstance():
                return {"$graph": self._items(value)}
            case tuple():
                return {"$tuple": self._items(value)}
            case set() | frozenset():  # Sorted, as a set's own order differs between processes.
                tag = "$set" if isinstance(value, set) else "$frozenset"
                return {tag: sorted(map(self.key, value), key=dumps)}
            case bytes() | bytearray():
                return {"$bytes": _text(value)}
            case float():
                return float(value) if math.isfinite(value) else {"$float": str(float(value))}
            case complex():
                return {"$complex": self._items([value.real, value.imag])}
            case int() if value.bit_length() > _LONGEST_INTEGER:
                return self.other(value)
            case int() | str():  # Such as the members of an IntEnum: JSON writes their values.
                return value
        return self.other(value)

    def _items(self, values: Iterable[Any]) -> list[Json]:
        return [self.encode(value, position) for position, value in enumerate(values)]

    def mapping(self, mapping: Mapping[Any, Any]) -> Json:
        if all(type(key) is str and key[:1] != "$" for key in mapping):
            return {key: self.encode(value, key) for key, value in mapping.items()}
        pairs = mapping.items()
        return {"$dict": [[self.key(key), self.encode(value, key)] for key, value in pairs]}

    def _any_array(self, array: Array) -> Json:
        if type(array) not in (np.ndarray, np.memmap, np.recarray):  # A mask or unit would be lost.
            return self.other(array)
        if array.dtype.kind == "O":
            return {"$objects": [list(array.shape), self._items(array.flat)]}
        if array.dtype.hasobject or array.dtype.isbuiltin == 2:  # 2: another library's dtype.
            raise self._refusal(f"is an array of dtype {array.dtype}")
        return self.array(_describable(array))

    def _dtype(self, dtype: np.dtype[Any]) -> Json:
        return dtype.str if dtype.names is None else self.encode(dtype_to_descr(dtype), "dtype")

    def _refusal(self, reason: str) -> Unstorable:
        root, *keys = self.path
        return Unstorable(f"{root}{''.join(f'[{key!r}]' for key in keys)} {reason}")


def fields_of(value: Any) -> dict[str, Any] | None:
    """Return the fields of a dataclass's instance, or None for any other value."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return None
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}


def _describable(array: Array) -> Array:
    """NumPy's format has no words for fields that lie out of order, as in `records[["b", "a"]]`."""
    try:
        _ = array.dtype.names and array.dtype.descr
    except ValueError:
        from numpy.lib.recfunctions import repack_fields  # Slow to import.

        return repack_fields(array, recurse=True)
    return array


def _is_hashable(encoded: Json) -> bool:
    match encoded:
        case {"$tuple": items}:
            return all(map(_is_hashable, items))
        case dict():
            return not encoded.keys().isdisjoint(_HASHABLE_TAGS)
    return not isinstance(encoded, list)


def _text(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _array(descr: Any, shape: list[int], text: str) -> Array:
    # frombuffer refuses dtypes with objects, whose bytes would be taken for pointers.
    return np.frombuffer(bytearray(base64.b64decode(text)), descr_to_dtype(descr)).reshape(shape)


_BUILDERS: Builders = {
    "$array": lambda body: _array(*body),
    "$scalar": lambda body: _array(body[0], [], body[1])[()],
    "$objects": lambda body: object_column(body[1]).reshape(body[0]),
    "$graph": lambda body: GraphInstance(*body),
    "$dict": dict,
    "$tuple": tuple,
    "$set": set,
    "$frozenset": frozenset,
    "$bytes": base64.b64decode,
    "$float": float,
    "$int": lambda body: int(body, 16),
    "$complex": lambda body: complex(*body),
}


def dumps(encoded: Json) -> str:
    """Strict JSON in ASCII, which no locale or parser can misread."""
    return json.dumps(encoded, separators=(",", ":"), allow_nan=False, check_circular=False)


def loads(text: str | bytes, more_builders: Builders | None = None) -> Any:
    builders = {**_BUILDERS, **(more_builders or {})}

    def build(entries: dict[str, Any]) -> Any:
        if len(entries) == 1:
            [(tag, body)] = entries.items()
            if tag[:1] == "$":
                if tag not in builders:
                    raise ValueError(f"unknown tag {tag!r}")
                return builders[tag](body)
        return entries

    return json.loads(text, object_hook=build)
