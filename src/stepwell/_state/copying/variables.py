"""The objects that an env's code knows by name: its modules' variables and classes' attributes.

If an attribute is one of them or a member of one, a copy would make `self.mode is IDLE` false.
So a snapshot holds the name beside the copy, and a restore takes the module's own object if that
is still like the copy.
"""

import enum
import gc
import io
import pickle
import sys
import weakref
import zlib
from collections import ChainMap
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cached_property
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

from stepwell._state.copying import members
from stepwell._state.copying.own_code import SCALARS, codes_in, is_ours, library_of, names_in

Name: TypeAlias = tuple[str, list[members.Step]]  # A variable, and the way from it to a member.

# By the variable's id, so that all envs of a process look through a large one only once.
_MEMBERS: weakref.WeakValueDictionary[int, members.Members] = weakref.WeakValueDictionary()
_MOST_PER_ENV = 10_000  # Of more members, an env keeps no table of its own.


class Variables:
    """Finds them in the code of the env's own packages and the user's files, but no library's."""

    def __init__(self, layers: Iterable[Any]) -> None:
        layers = list(layers)
        self._packages = set(map(library_of, layers)) - {"gymnasium"}
        self._places: dict[str, tuple[Mapping[str, Any], str]] = {}
        # The function in which each lambda or closure is written.
        self.makers: dict[int, FunctionType] = {}
        self._code: list[CodeType] = []
        self._is_filled: dict[str, bool] = {}
        pending: list[Any] = [type(layer) for layer in layers]
        seen = set()
        while pending:
            code = pending.pop()
            if id(code) not in seen and not is_ours(code) and self._follows(code.__module__):
                seen.add(id(code))
                pending += self._read(code)

    def get(self, key: str, steps: Iterable[members.Step] = ()) -> Any:
        namespace, name = self._places.get(key, ({}, ""))
        return members.follow(namespace.get(name), steps)

    def keys_by_id(self) -> dict[int, str]:
        values = ((key, namespace.get(name)) for key, (namespace, name) in self._places.items())
        return {id(value): key for key, value in values if _has_identity(value)}

    @cached_property
    def _members(self) -> dict[str, members.Members]:
        found = {}
        for key in self._places:
            root = self.get(key)
            held = _MEMBERS.get(id(root)) or members.Members(root, self._opens)
            if held.holders:
                found[key] = _MEMBERS[id(root)] = held
        return found

    @cached_property
    def member_ids(self) -> Container[int]:
        tables = [held.holders for held in self._members.values()]
        is_large = sum(map(len, tables)) > _MOST_PER_ENV
        return ChainMap(*tables) if is_large else {key for table in tables for key in table}

    def name_of_member(self, value: Any) -> Name | None:
        """Return None if a copy does as well, or if the member may be this env's own."""
        kind: Any = type(value)
        if _has_identity(value) and (kind.__eq__ is object.__eq__ or self._compares_identities):
            for key, held in self._members.items():
                if held.root is self.get(key) and (steps := held.steps_to(value)):
                    if not self._is_filled_by_code(key):
                        return key, steps
        return None

    @cached_property
    def _compares_identities(self) -> bool:
        return any(map(members.compares_identities, self._code))

    def _is_filled_by_code(self, key: str) -> bool:
        """Whether envs add to the variable, as to a log. Its members are then their own state."""
        if key not in self._is_filled:
            name = self._places[key][1]
            users = (code for code in self._code if name in code.co_names + code.co_freevars)
            self._is_filled[key] = any(name in members.names_filled_by(code) for code in users)
        return self._is_filled[key]

    def _opens(self, kind: type) -> bool:
        is_env = hasattr(kind, "step") and hasattr(kind, "reset")
        return kind is SimpleNamespace or (self.is_own(kind) and not is_env)

    def is_own(self, kind: type) -> bool:
        """Return whether this class is of the code that is followed."""
        return self._follows(getattr(kind, "__module__", "builtins")) and not is_ours(kind)

    def _follows(self, module: str | None) -> bool:
        package = str(module).partition(".")[0]
        if package in self._packages:
            return True
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        is_library = package in sys.stdlib_module_names or "-packages" in file
        return not is_library and package != "stepwell"

    def _read(self, code: type | FunctionType) -> Iterator[type | FunctionType]:
        """Note the variables that this code uses, and yield the code that it uses."""
        namespaces: list[tuple[str, Mapping[str, Any]]]
        if isinstance(code, type):
            yield from code.__bases__
            names = [] if issubclass(code, enum.Enum) else list(vars(code))
            namespaces = [(f"{code.__module__}.{code.__qualname__}", vars(code))]
        else:
            outer, *nested = codes_in(code.__code__)
            self.makers |= dict.fromkeys(map(id, nested), code)
            self._code += [outer, *nested]
            names, cells = names_in(outer), _captured_by(code)
            names += code.__code__.co_freevars
            namespaces = [(code.__module__, code.__globals__), (code.__qualname__, cells)]
            for module in map(code.__globals__.get, names):
                if isinstance(module, ModuleType) and self._follows(module.__name__):
                    namespaces.append((module.__name__, vars(module)))
        for owner, namespace in namespaces:
            for name in names:
                value = inner_function(namespace.get(name))
                if isinstance(value, type | FunctionType):
                    yield value
                elif _has_identity(value) and not name.startswith("__"):
                    self._places[f"{owner}:{name}"] = namespace, name


def _captured_by(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: value for name, cell in cells for value in gc.get_referents(cell)}


def inner_function(value: Any) -> Any:
    if isinstance(value, property):
        return value.fget
    return value.__func__ if isinstance(value, staticmethod | classmethod) else value


def _has_identity(value: Any) -> bool:
    kind = type(value)
    if kind in (str, tuple):
        return len(value) > 0
    return kind not in SCALARS and not issubclass(kind, type | FunctionType | ModuleType)


class _Fingerprinter(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        return value.__qualname__ if isinstance(value, type | FunctionType) else None


def fingerprint(value: Any) -> int | None:
    """Return a checksum of what a value holds, or None if it cannot be pickled."""
    file = io.BytesIO()
    try:
        _Fingerprinter(file, 4).dump(value)
    except Exception:
        return None
    return zlib.crc32(file.getbuffer())
