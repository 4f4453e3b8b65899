"""Copies of the plain values in the user's modules, which can be compared and sent.

A copy is a tree. Dicts, lists, classes, config objects, generators and whatever holds one are its
branches, and all else that is plain is a leaf. No property of the user's is run to make one.
"""

import dataclasses
import io
import logging
import pickle
import random
import re
import sys
import zlib
from collections import OrderedDict, deque
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Literal, NamedTuple

import numpy as np

from stepwell._system.signals import pass_on_if_from_handler
from stepwell._values.pickling import ValuePickler, dump_by_value, is_global_generator
from stepwell._values.weights import Weights, is_model, weights_of

Place = tuple[Any, ...]  # A module's name, a variable, and the keys and attributes from there on.

_MOST_MEMBERS = 2000  # A variable with more is copied as one leaf.
_MOST_BYTES = 4 << 20
_DEEPEST = 20
_LARGEST_SEED = 1 << 64  # NumPy takes 128 bits from the system for a generator that has no seed.
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_EXACT = {str, int, bytes, type(None)}  # Equal only to values of their own type.
_SCALARS = _EXACT | {bool, float, complex}
_PLAIN: tuple[type, ...] = (PurePath, Enum, np.generic, np.dtype, range, slice, complex)
_PLAIN += (set, frozenset, tuple, deque, bytearray, re.Pattern, logging.Logger)
_FUNCTIONS = {FunctionType, BuiltinFunctionType, np.ufunc, type(np.mean), type(cache(len))}
_CODE = (*_FUNCTIONS, MethodType, CodeType, CellType, ModuleType, partial)
_MAKERS = ("numpy", "builtins", "copyreg", "_pickle", "re", "logging")
_PLAIN_MODULES = ("datetime", "decimal", "fractions", "uuid")


class Mark(Enum):
    ABSENT = "absent"
    OPAQUE = "not plain"
    UNSEEN = "too deep, or within itself"


class Attribute(str):
    """In a place, the name of an attribute or a variable, as opposed to a key."""


class Index(int):
    """In a place, a position in a list."""


class Pickled(NamedTuple):
    blob: bytes


class TooLarge(NamedTuple):
    checksum: int


class Draws(NamedTuple):
    """The state of a seeded generator, as it is watched."""

    checksum: int


class Function(NamedTuple):
    """A function or a class."""

    module: str
    name: str
    variant: Any = None  # It tells apart lambdas and closures of one name.
    blob: bytes | None = None  # None if it is imported by its name, empty if it cannot be sent.


@dataclasses.dataclass(slots=True)
class Branch:
    shape: Literal["dict", "list", "tuple", "object"]
    members: dict[Any, Any]  # By the copy of each key, index or name.
    identity: int = dataclasses.field(compare=False)
    kind: Function | None = None  # Its class, or itself if it is code.
    is_code: bool = False
    is_whole: bool = dataclasses.field(compare=False, default=False)  # It can be made anew.

    def __reduce__(self) -> tuple[Any, ...]:  # This is several times as fast as the default.
        fields = self.shape, self.members, self.identity, self.kind, self.is_code, self.is_whole
        return Branch, fields


def value_of(leaf: Any) -> Any:
    if type(leaf) is Pickled:
        return pickle.loads(leaf.blob)
    return leaf[0] if type(leaf) is tuple else leaf


def differences(old: Any, new: Any, place: Place) -> Iterator[tuple[Place, Any, Any]]:
    """The innermost places in which two copies differ, with what each has there."""
    if old == new:
        return
    if type(old) is type(new) is Branch and old.shape == new.shape:
        for key in old.members | new.members:
            pair = old.members.get(key, Mark.ABSENT), new.members.get(key, Mark.ABSENT)
            step = Attribute(key) if old.shape == "object" else value_of(key)
            yield from differences(*pair, (*place, Index(step) if old.shape == "list" else step))
    else:
        yield place, old, new


class _Overflow(Exception):
    pass


class Reader:
    """Makes copies, in which an object that is met twice is one branch."""

    def __init__(
        self, modules: Container[str], running: Container[str] = (), *, for_watching: bool = False
    ) -> None:
        """`for_watching` takes in private names, and leaves out variables with many members.

        Code from the modules that are still `running` cannot be sent.
        """
        self._own_modules, self._running, self._for_watching = modules, running, for_watching
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._kinds: dict[type, Function] = {}
        self._room = _MOST_MEMBERS

    def namespace(self, variables: Mapping[str, Any]) -> Branch:
        members = {name: self.copy(value) for name, value in self.named(variables).items()}
        return Branch("object", members, id(variables))

    def copy(self, value: Any) -> Any:
        self._room = _MOST_MEMBERS
        try:
            return self._copy(value, 0)
        except _Overflow:
            leaf = Mark.OPAQUE if self._for_watching else _pickled(value, checked=True)
            if leaf is Mark.OPAQUE and type(value) in (dict, list) and not self._for_watching:
                leaf = TooLarge(len(value))
            self._seen[id(value)] = value, leaf
            return leaf

    def members(self, value: Any) -> Mapping[Any, Any] | None:
        """What a branch holds. None for any other value."""
        kind = type(value)
        if kind is FunctionType:  # Its defaults may have been computed from a setting.
            has_defaults = value.__defaults__ or value.__kwdefaults__
            if has_defaults and value.__module__ in self._own_modules:
                return {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
        elif issubclass(kind, dict):
            return value if kind is dict else dict(dict.items(value))
        elif kind is list:
            return dict(enumerate(value))
        elif issubclass(kind, type):
            if value.__module__ in self._own_modules and not issubclass(value, Enum):
                return self.named(vars(value))
        elif shape_of(value) == "tuple":
            return None if self._for_watching else dict(enumerate(parts_of(value)))
        elif kind in GENERATORS:
            if not self._for_watching and _may_be_seeded(value):
                return {"pickle": pickle.dumps(value)}
        elif kind is ModuleType or issubclass(kind, _PLAIN):
            return None
        elif is_model(kind) and not self._for_watching:
            return {**self.named(_fields(value)), "_weights": weights_of(value)}
        elif kind.__module__ in self._own_modules or _is_record(kind):
            return self.named(_fields(value))
        return None

    def named(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        hidden = "__" if self._for_watching else "_"
        return {
            name: value
            for name, value in list(variables.items())
            if type(name) is str and (not name.startswith(hidden) or name == "__init__")
        }

    def _copy(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _EXACT or kind is Weights:
            return value
        if kind in _SCALARS:
            return value, kind
        if kind is tuple and _SCALARS.issuperset(kinds := tuple(map(type, value))):
            return value, kinds
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        may_be_plain = issubclass(kind, tuple) and not any(map(callable, value))
        if may_be_plain and (leaf := self._leaf(value)) is not Mark.OPAQUE:
            return leaf
        if kind in (dict, list) and len(value) > self._room:
            raise _Overflow
        members = self.members(value)
        if members is None:
            self._seen[id(value)] = value, (leaf := self._leaf(value))
            return leaf
        if depth >= _DEEPEST:
            return Mark.UNSEEN if (leaf := self._leaf(value)) is Mark.OPAQUE else leaf
        self._room -= len(members)
        if self._room < 0:
            raise _Overflow
        self._seen[id(value)] = value, Mark.UNSEEN
        try:
            copies = {
                key if type(key) in _EXACT else self._key(key): self._copy(member, depth + 1)
                for key, member in list(members.items())
            }
        finally:
            del self._seen[id(value)]
        branch = Branch(shape_of(value), copies, id(value))
        if self._for_watching:
            pass
        elif kind is FunctionType or issubclass(kind, type):
            branch.kind, branch.is_code, branch.is_whole = self._function(value), True, True
        else:
            if kind not in self._kinds:
                self._kinds[kind] = self._function(kind)
            branch.kind = self._kinds[kind]
            is_simple = branch.shape == "tuple" or _can_be_made(value, members)
            is_simple &= branch.kind.blob != b"" or kind is MethodType
            branch.is_whole = is_simple and all(map(is_whole, (*copies, *copies.values())))
        self._seen[id(value)] = value, branch
        return branch

    def _key(self, key: Any) -> Any:
        if type(key) in _FUNCTIONS or isinstance(key, type):
            function = self._function(key)  # Each copy of one that has no name would be a new key.
            return function if function.blob is None or isinstance(key, type) else Mark.OPAQUE
        is_scalar = _SCALARS.issuperset(map(type, key if type(key) is tuple else [key]))
        return self._copy(key, 0) if is_scalar else _pickled(key, checked=False)

    def _leaf(self, value: Any) -> Any:
        kind = type(value)
        if kind in _FUNCTIONS or issubclass(kind, type):
            return Mark.OPAQUE if self._for_watching else self._function(value)
        if _is_plain(value):
            return _pickled(value, checked=not self._for_watching)
        is_watched = self._for_watching and kind in GENERATORS and _may_be_seeded(value)
        return Draws(hash(pickle.dumps(value))) if is_watched else Mark.OPAQUE

    def _function(self, value: Any) -> Function:
        module, name, variant = names_of(value)
        if module in self._running and module != "__main__":
            return Function(module, name, variant, b"")
        found: Any = sys.modules.get(module)
        for step in name.split("."):
            found = getattr(found, step, None)
        if found is value and module != "__main__":
            return Function(module, name, variant)
        kind = ValuePickler if isinstance(value, type) else _FunctionPickler
        copy = _pickled(value, checked=False, kind=kind)
        return Function(module, name, variant, getattr(copy, "blob", b""))


def names_of(code: Any) -> tuple[str, str, Any]:
    """The module, name and variant of a function or a class."""
    name, variant = getattr(code, "__qualname__", None) or getattr(code, "__name__", ""), None
    if type(code) is FunctionType and "<" in code.__code__.co_qualname:
        variant = (code.__code__.co_firstlineno, *map(_variant, code.__closure__ or ()))
    return str(getattr(code, "__module__", "numpy")), name, variant


def _variant(cell: CellType) -> str | None:
    with suppress(ValueError):  # It is empty.
        if type(value := cell.cell_contents) in _SCALARS:
            return repr(value)
    return None


def _may_be_seeded(generator: Any) -> bool:
    """One with no seed is each process's own, and each env has the global ones."""
    if type(generator) is random.Random or is_global_generator(generator):
        return not is_global_generator(generator)
    entropy = getattr(bits_of(generator).seed_seq, "entropy", 0)
    return type(entropy) is not int or entropy <= _LARGEST_SEED


def bits_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", None) or generator._bit_generator  # noqa: SLF001


def shape_of(value: Any) -> Literal["dict", "list", "tuple", "object"]:
    """A "tuple" is whatever has to be made anew to change one of its parts."""
    kind = type(value)
    if issubclass(kind, tuple) or kind is partial or kind is MethodType:
        return "tuple"
    return "dict" if issubclass(kind, dict) else "list" if kind is list else "object"


def parts_of(value: Any) -> list[Any]:
    if type(value) is partial:
        return [value.func, value.args, value.keywords]
    return [value.__func__, value.__self__] if type(value) is MethodType else list(value)


def is_whole(copy: Any) -> bool:
    return copy.is_whole if type(copy) is Branch else type(copy) not in (Mark, TooLarge, Weights)


def _is_record(kind: type) -> bool:
    return (
        kind is SimpleNamespace
        or kind.__module__ in ("argparse", "__main__")
        or hasattr(kind, "__dataclass_fields__")
    )


def _fields(value: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    with suppress(AttributeError):
        fields |= object.__getattribute__(value, "__dict__")
    for kind in type(value).__mro__:
        for name in vars(kind).get("__slots__", ()):
            with suppress(AttributeError, KeyError):
                fields[name] = vars(kind)[name].__get__(value)
    fields.pop("__dict__", None)
    fields.pop("__weakref__", None)
    return fields


def _can_be_made(value: Any, members: Mapping[Any, Any]) -> bool:
    """Whether its members are all there is to it."""
    kind: Any = type(value)
    if kind in (dict, list, OrderedDict, *GENERATORS):
        return True
    is_simple = kind.__new__ is object.__new__ or kind is SimpleNamespace
    return is_simple and not hasattr(kind, "__del__") and _fields(value).keys() == members.keys()


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if kind is not np.ndarray:
        return issubclass(kind, _PLAIN) or kind.__module__ in _PLAIN_MODULES
    while type(value) is np.ndarray:
        value = value.base
    return value is None or type(value) is bytes  # Not over memory that is shared or mapped.


class _PlainPickler(ValuePickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__":
            return pickle.loads, (dump_by_value(value),)
        if type(value) is np.ndarray and value.nbytes > _MOST_BYTES:
            raise _Overflow
        # Classes and some functions stand in the pickles of plain values.
        is_maker = isinstance(value, type) or (
            callable(value) and str(getattr(value, "__module__", "")).partition(".")[0] in _MAKERS
        )
        if is_maker or _is_plain(value):
            return NotImplemented
        raise pickle.PicklingError("not plain")


class _FunctionPickler(_PlainPickler):
    """Takes code too, but no such global as a model or a connection."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, *_CODE)) or is_global_generator(value):
            return ValuePickler.reducer_override(self, value)
        return super().reducer_override(value)


class _Checksum(_PlainPickler):
    """Is its own file. It copies no array, and a set's order makes no difference to it."""

    def __init__(self) -> None:
        super().__init__(self, protocol=4)
        self.fast, self.value = True, 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)

    def persistent_id(self, value: Any) -> Any:
        if type(value) in (set, frozenset):
            return str(sorted(map(repr, value)))
        if type(value) is np.ndarray and _is_plain(value):
            if value.dtype.hasobject:
                return [value.shape, *value.flat]
            return str((value.shape, value.dtype, zlib.crc32(value.ravel("K").view(np.uint8).data)))
        return None


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise _Overflow
        return super().write(data)


def _pickled(
    value: Any, *, checked: bool, kind: type[ValuePickler] = _PlainPickler
) -> Pickled | TooLarge | Mark:
    """A value that is too large gets a checksum if it is to be `checked`."""
    file = _SmallFile()
    pickler = kind(file, protocol=4)
    pickler.fast = kind is _PlainPickler  # With no memo, equal values have equal pickles.
    try:
        with suppress(_Overflow):
            pickler.dump(value)
            return Pickled(file.getvalue())
        if checked:
            (checksum := _Checksum()).dump(value)
            return TooLarge(checksum.value)
    except Exception as error:
        pass_on_if_from_handler(error)
    return Mark.OPAQUE
