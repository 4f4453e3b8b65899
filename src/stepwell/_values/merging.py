"""Makes a worker's module equal to a copy of the caller's.

Dicts, lists and objects are changed in place, and only where they differ, so whatever holds one of
them sees the change too.
"""

import pickle
import random
from collections import OrderedDict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pkgutil import resolve_name
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from stepwell._errors import UsageError
from stepwell._values.lazy_set_up import is_filled_on_demand
from stepwell._values.variables import (
    GENERATORS,
    Branch,
    Function,
    Mark,
    Place,
    Reader,
    TooLarge,
    bits_of,
    is_whole,
    names_of,
    parts_of,
    shape_of,
    value_of,
)
from stepwell._values.weights import Weights


@dataclass
class Merge:
    """Objects that are one in the caller become one here, and those that are two become two."""

    modules: Collection[str]
    own: set[Place]  # These stay as they are.
    only_leaves: bool = False
    # Modules whose files have been edited. What the caller lacks there is new, and not deleted.
    edited: set[str] = field(default_factory=set)
    changed: dict[str, None] = field(default_factory=dict)  # The variables' names.
    grown: list[tuple[list[Any], int, int]] = field(default_factory=list)  # Old and new lengths.
    # What could not be sent: its holder, and a copy of what that has instead.
    stale: dict[Place, tuple[Any, Any]] = field(default_factory=dict)
    unfilled: set[Place] = field(default_factory=set)  # Those of them that may be filled later.
    _objects: dict[int, Any] = field(default_factory=dict)  # By their identities in the caller.
    _taken: set[int] = field(default_factory=set)
    _undo: dict[tuple[int, Any], tuple[Any, Any]] = field(default_factory=dict)

    def of_leaves(self) -> "Merge":
        """One that adds and removes nothing in dicts and lists, to run before this one."""
        return replace(self, only_leaves=True, _objects={**self._objects}, _taken={*self._taken})

    def swap(self) -> None:
        """Take back all changes, or make them again."""
        for (identity, key), (holder, other) in self._undo.items():
            self._undo[identity, key] = holder, _content(holder, key)
            if key is not None:
                _put(holder, key, other)
            else:
                holder.clear()
                (holder.extend if type(holder) is list else holder.update)(other)

    def into(self, holder: Any, wanted: Branch, earlier: Any, place: Place) -> None:
        """What is the same in `earlier`, the copy that was merged before, is left alone."""
        found = self._members(holder)
        is_resized = wanted.shape == "list" and len(found) != len(wanted.members)
        if place in self.own or (is_resized and self.only_leaves) or _lacks_seed(holder, wanted):
            return
        before = earlier.members if type(earlier) is Branch else {}
        for step, copy in wanted.members.items():
            is_early = self.only_leaves and type(step) is Function
            if step is Mark.OPAQUE or copy is Mark.UNSEEN or is_early:
                continue
            # While imports are under way, the class of a value may not be there yet.
            with suppress(*(ImportError, AttributeError) if self.only_leaves else ()):
                key = self._make(step, place)
                value, old = found.get(key, Mark.ABSENT), before.get(step, Mark.ABSENT)
                if key in found or not self.only_leaves or len(place) == 1:
                    self._merge(holder, value, copy, old, (*place, key))
        if wanted != earlier and not self.only_leaves:
            self._trim(holder, wanted, earlier, place)
        if is_resized and len(found) < len(holder):
            self.grown.append((holder, len(found), len(holder)))

    def _merge(self, holder: Any, value: Any, copy: Any, old: Any, place: Place) -> None:
        """Change the holder's `value` in place, or replace it, or note that neither can be done."""
        is_put_off = self.only_leaves and type(copy) in (Branch, Function, TooLarge, Weights, Mark)
        if type(copy) is Branch and copy.shape == "tuple" and _is_like(value, copy):
            self.into(parts := parts_of(value), copy, old, place)
            if any(new is not part for new, part in zip(parts, parts_of(value), strict=True)):
                self._set(holder, place, _joined(type(value), parts))
        elif type(copy) is Branch and self._claim(value, copy):
            self.into(value, copy, old, place)
        elif is_put_off or copy == old or self._is(value, copy) or self._holds_own(place):
            pass
        elif is_whole(copy) or (type(copy) is Branch and copy.identity in self._objects):
            self._set(holder, place, self._make(copy, place))
        elif type(holder) is list or not (_is_lacking(value) and _is_set_up(copy)):
            self.stale[place] = holder, self._copy_at(holder, place)
            if value is None and _is_set_up(copy):
                self.unfilled.add(place)

    def refuse_stale(self, *, but_arrays: bool = False) -> None:
        """Raise for a value that could not be sent, unless this process has set it since."""
        for place, (holder, copy) in list(self.stale.items()):
            is_array = type(self._members(holder).get(place[-1])) in (np.ndarray, Weights)
            is_lazy = place in self.unfilled and is_filled_on_demand(place[-1], self.modules)
            if not (is_lazy or (but_arrays and is_array)) and self._copy_at(holder, place) == copy:
                raise UsageError(
                    f"{_name(place)} has another value in your program than in a new import, and "
                    "is too large or not plain enough to be sent to workers. Set it in a function "
                    "that you pass as initializer=, or begin its name with an underscore to have "
                    "each process keep its own."
                )
            del self.stale[place]

    def _members(self, holder: Any) -> dict[Any, Any]:
        reader, is_module = Reader(self.modules), isinstance(holder, ModuleType)
        return reader.named(vars(holder)) if is_module else dict(reader.members(holder) or {})

    def _copy_at(self, holder: Any, place: Place) -> Any:
        return Reader(self.modules).copy(self._members(holder).get(place[-1]))

    def _claim(self, value: Any, copy: Branch) -> bool:
        """Whether `value` can become the caller's object."""
        if copy.identity in self._objects or id(value) in self._taken:
            return False
        if not _is_like(value, copy) or Reader(self.modules).members(value) is None:
            return False
        self._objects[copy.identity] = value
        self._taken.add(id(value))
        return True

    def _is(self, value: Any, copy: Any) -> bool:
        if type(copy) is Branch and not copy.is_code:
            return self._objects.get(copy.identity, copy) is value
        if type(copy) in (Branch, Function):
            code: Any = copy.kind if type(copy) is Branch else copy
            return code.module != "__main__" and _is_named(value, code)
        if type(value) in (set, frozenset) and type(other := value_of(copy)) is type(value):
            return bool(value == other)  # The order of their members may differ.
        return value is not Mark.ABSENT and bool(Reader(self.modules).copy(value) == copy)

    def _holds_own(self, place: Place) -> bool:
        return any(each[: len(place)] == place for each in self.own)

    def _set(self, holder: Any, place: Place, value: Any) -> None:
        self._note(holder, place)
        _put(holder, place[-1], value)

    def _make(self, copy: Any, place: Place) -> Any:
        if type(copy) is not Branch:
            return _load(copy, place) if type(copy) is Function else value_of(copy)
        if copy.identity in self._objects:
            return self._objects[copy.identity]
        kind = self._make(copy.kind, place)
        if copy.is_code:
            return kind
        make = partial(self._make, place=place)
        members = {make(step): make(member) for step, member in copy.members.items()}
        if copy.shape == "tuple":
            return _joined(kind if isinstance(kind, type) else MethodType, [*members.values()])
        if kind in GENERATORS:
            made = pickle.loads(members["pickle"])
        else:
            made = kind.__new__(kind)
            for key, member in members.items():
                _put(made, key, member)
        self._taken.add(id(made))
        return self._objects.setdefault(copy.identity, made)

    def _trim(self, holder: Any, wanted: Branch, earlier: Any, place: Place) -> None:
        """Remove what the caller has removed, and put a dict's keys in the caller's order."""
        if Mark.OPAQUE in wanted.members or place[0] in self.edited:
            return
        make, found = partial(self._make, place=place), self._members(holder)
        keys = dict.fromkeys(map(make, wanted.members))
        known = set(map(make, earlier.members) if type(earlier) is Branch else found)
        for key in reversed(found):
            is_removed = key in known and key not in keys and type(found[key]) is not ModuleType
            if is_removed and not self._holds_own((*place, key)):
                self._set(holder, (*place, key), Mark.ABSENT)
        if type(holder) is dict and list(holder) != list(keys):
            holder.update({key: holder.pop(key) for key in keys if key in holder})

    def _note(self, holder: Any, place: Place) -> None:
        self.changed[_name(place)] = None
        key = place[-1] if shape_of(holder) == "object" else None
        if (id(holder), key) not in self._undo:
            self._undo[id(holder), key] = holder, _content(holder, key)


def _is_named(value: Any, function: Any) -> bool:
    return callable(value) and names_of(value) == function[:3]


def _is_like(value: Any, copy: Branch) -> bool:
    if shape_of(value) != copy.shape:
        return False
    if copy.shape == "tuple" and len(parts_of(value)) != len(copy.members):
        return False
    is_like = _is_named(value if copy.is_code else type(value), copy.kind)
    if is_like and isinstance(value, np.random.Generator | np.random.RandomState):
        return type(bits_of(value)) is type(bits_of(pickle.loads(copy.members["pickle"])))
    return is_like or (copy.shape == "dict" and not copy.is_whole)


def _is_lacking(value: Any) -> bool:
    return value is Mark.ABSENT or (type(value) in (dict, list) and not value)


def _is_set_up(copy: Any) -> bool:
    """Whether it is such as a model or a connection, which each process makes for itself."""
    if type(copy) is Branch and copy.shape == "object":
        return TooLarge not in map(type, copy.members.values())
    return copy is Mark.OPAQUE


def _joined(kind: Any, parts: list[Any]) -> Any:
    if kind is partial:
        return partial(parts[0], *parts[1], **parts[2])
    return MethodType(*parts) if kind is MethodType else tuple.__new__(kind, parts)


def _lacks_seed(holder: Any, wanted: Branch) -> bool:
    """Whether it is a `random.Random` with no seed, whose copies would all draw alike."""
    if type(holder) is not random.Random:
        return False
    return not any(map(_is_newly_seeded, (holder, pickle.loads(wanted.members["pickle"]))))


def _is_newly_seeded(generator: random.Random) -> bool:
    """Undo the two passes by which Python mixes in a seed. A user's is short, so it repeats."""
    words, fixed = generator.getstate()[1], bits_of(np.random.RandomState(19650218)).state["state"]

    def mix(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor

    first = [((words[i] + i) ^ mix(words[i - 1], 1566083941)) % 2**32 for i in range(4, 204)]
    pairs = zip(pairwise(first), fixed["key"][5:].tolist(), strict=False)
    return len({(new - (word ^ mix(last, 1664525))) % 2**32 for (last, new), word in pairs}) < 100


def _load(function: Function, place: Place) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise UsageError(
            f"your program has put {function.name} into {_name(place)}, and it cannot be sent to "
            "workers. Set it in a function that you pass as initializer=."
        )

    if function.blob:
        return pickle.loads(function.blob)
    with suppress(ImportError, AttributeError, ValueError):
        if function.blob is None:
            return resolve_name(f"{function.module}:{function.name}")
    return refuse


def _content(holder: Any, key: Any) -> Any:
    if type(holder) in GENERATORS:
        return pickle.dumps(holder)
    return holder.copy() if key is None else getattr(holder, key, Mark.ABSENT)


def _put(holder: Any, key: Any, value: Any) -> None:
    if type(holder) is np.random.Generator:
        bits_of(holder).__setstate__(bits_of(pickle.loads(value)).__getstate__())
    elif type(holder) in GENERATORS:
        holder.__setstate__(pickle.loads(value).__getstate__())
    elif value is Mark.ABSENT and shape_of(holder) != "object":
        del holder[key]
    elif value is Mark.ABSENT:
        (delattr if isinstance(holder, type) else object.__delattr__)(holder, key)
    elif type(holder) is list:
        holder[key : key + 1] = [value]
    elif isinstance(holder, OrderedDict):
        holder[key] = value
    elif isinstance(holder, dict):
        dict.__setitem__(holder, key, value)
    elif isinstance(holder, type | FunctionType):
        setattr(holder, key, value)
    else:
        object.__setattr__(holder, key, value)  # Also of a frozen dataclass.


def _name(place: Place) -> str:
    """The variable alone: even a dict's key may be a secret."""
    return ".".join(place[:2])
