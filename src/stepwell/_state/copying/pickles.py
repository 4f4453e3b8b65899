"""Pickles an env's attributes, and mends or refuses what an ordinary pickle would get wrong."""

import copyreg
import gc
import io
import pickle
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import attrgetter, getitem, methodcaller
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    ModuleType,
)
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.utils import EzPickle

from stepwell._state.copying import emulators, fidelity, own_pickles, physics, renderers, sets
from stepwell._state.copying.fidelity import Unfaithful
from stepwell._state.copying.memory import BUFFERS, CallResult, Memory, span
from stepwell._state.copying.named import NamedVariables
from stepwell._state.copying.own_code import is_importable, is_jax_key, is_ours
from stepwell._state.copying.paths import fields_of, parts_shown, reachable
from stepwell._state.copying.surroundings import Surroundings, shared
from stepwell._state.copying.unpickling import adopt_fields, set_state
from stepwell._system.signals import pass_on_if_from_handler
from stepwell._values.pickling import ValuePickler
from stepwell._values.stored_names import NAMES, PREFIX

_PROTOCOL = 5
_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
_DICT_VIEWS: dict[type, Any] = {
    MappingProxyType: MappingProxyType,
    **{
        type(getattr(mapping, name)()): methodcaller(name)
        for mapping in (dict[str, Any](), OrderedDict[str, Any]())
        for name in ("keys", "values", "items")
    },
}
_PLAIN = frozenset({float, str, bool, type(None), bytes, list, tuple, dict, bytearray})
_NUMPYS_OWN = (np.dtype, np.number, np.bool_, np.random.PCG64, np.random.SeedSequence)
_ADDRESSES = range(2**32, 2**57, 8)
_GAPS = object()  # Stands in a pickle for the list of what fills its gaps.


@dataclass
class Lessons:
    """What one attempt has found out too late, and the next knows from the start."""

    simulations: list[Any] = field(default_factory=list)  # MuJoCo's models and data.
    buffers: set[int] = field(default_factory=set)  # Those that the env holds beside views.
    hidden: set[int] = field(default_factory=set)  # Shared parts that an own pickle left out.
    unnamed: set[int] = field(default_factory=set)  # Variables that only a copy can stand for.


# An object with its own way of pickling, what it holds, and all that it gives to be pickled.
Hiding: TypeAlias = tuple[Any, Iterable[Any], Mapping[int, Any]]


class Pickled(NamedTuple):
    blob: bytes
    has_code: bool
    gaps: list[Any]  # What was left out, in the order of the numbers that the pickle has for them.
    has_jax_key: bool
    variables: bytes | None  # The names, checksums and copies of those that the pickle numbers.


def dump(value: Any, around: Surroundings, hiding: Sequence[Hiding], with_gaps: bool) -> Pickled:
    """Return a faithful pickle, or raise `Unfaithful`."""
    lessons, names = Lessons(), around.variables.keys_by_id()
    while True:
        pickler = StatePickler(around, lessons, names, with_gaps=with_gaps)
        for each in hiding:
            pickler.note_hidden(*each)
        pickled = pickler.dumps(value)
        if not pickler.learn():
            pickler.check_sharing()
            return pickled


class StatePickler(ValuePickler):
    """Makes one attempt at a faithful pickle.

    Without `names` it only tries a part: it refers to no variable, and adds nothing to own pickles.
    """

    def __init__(
        self,
        around: Surroundings,
        lessons: Lessons,
        names: Mapping[int, str] | None = None,
        *,
        with_gaps: bool = False,
    ) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=_PROTOCOL)
        self._around, self._lessons, self._with_gaps = around, lessons, with_gaps
        self._is_main = names is not None
        self._named = NamedVariables(around.variables, names, lessons.unnamed)
        self._names, self._member_ids = self._named.names, self._named.member_ids
        self._sets: dict[int, sets.AnySet] = {}
        layers = around.layers
        self._references: dict[int, tuple[Any, ...]] = {
            id(_GAPS): ("gaps",),
            **{id(value): ("shared", name) for name, value in shared().items()},
            **{id(value): ("class", *name) for name, value in around.code.items()},
            **{id(value): ("asset", key) for key, value in around.assets.items()},
            **{id(layer): ("layer", place) for place, layer in layers.items()},
            **{id(vars(layer)): ("fields", place) for place, layer in layers.items()},
        }
        self._known = list(self._references)
        attributes = [
            (place, name, value)
            for place, layer in layers.items()
            for name, value in vars(layer).items()
        ]
        self._emulators = {
            id(value): (place, name, layers[place])
            for place, name, value in reversed(attributes)
            if emulators.is_emulator(value)
        }
        values = [value for _, _, value in attributes]
        self._physics = physics.Physics([*values, *lessons.simulations], around.assets)
        self._memory = Memory(lessons.buffers)
        self._latest: Any = None  # The object that is being pickled.
        self._has_code = self._has_jax_key = False
        self._gaps: list[Any] = []
        self._addresses: set[int] = set()  # The numbers that may be an `id()`.
        # Each object that has its own pickle, with the ids of the parts which that lacks.
        self._hidden: list[tuple[Any, set[int]]] = []

    def dumps(self, value: Any) -> Pickled:
        try:
            self.dump(value)
            gaps = set(map(id, self._gaps))
            copied = [each for key, each in self._sets.items() if key not in gaps]
            if layouts := [*filter(None, map(sets.layout_of, copied))]:
                self.dump(layouts)
        except Exception as error:
            pass_on_if_from_handler(error)
            raise Unfaithful(self._latest, str(error)) from error
        variables, has_code = self._named.dump(partial(_copy_alone, self._around), self._known)
        blob, has_code = self._file.getvalue(), has_code or self._has_code
        return Pickled(blob, has_code, self._gaps, self._has_jax_key, variables)

    # What is referred to

    def persistent_id(self, value: Any) -> Any:
        kind, key = type(value), id(value)
        if kind is int:
            if value > 0xFFFFFFFF and value in _ADDRESSES:
                self._addresses.add(value)
            return None
        if key in self._references:
            return self._references[key]
        if (key in self._names or key in self._member_ids) and (found := self._named.refer(value)):
            return self._references.setdefault(key, found)
        if kind in _PLAIN:
            return None
        self._latest = value
        if issubclass(kind, sets.KINDS):
            if key not in self._sets:
                sets.check(self._sets.setdefault(key, value))
        elif key in self._emulators:
            place, name, layer = self._emulators[key]
            self._references[key] = "ale", place, name, *emulators.save(value, layer)
        elif (kind is FunctionType or issubclass(kind, type)) and is_ours(value):
            if is_importable(value):
                place_of_code = f"{value.__module__.removeprefix(PREFIX)}:{value.__qualname__}"
                if place_of_code not in NAMES:
                    raise TypeError(f"it holds stepwell's own {value.__qualname__}")
                self._references[key] = "stepwell", NAMES[place_of_code]
        return self._references.get(key)

    # What is copied

    def reducer_override(self, value: Any) -> Any:
        try:
            return self._reduce(value)
        except Exception as error:
            pass_on_if_from_handler(error)
            self._latest = value
            if not self._with_gaps or isinstance(error, RecursionError):
                raise
            self._gaps.append(value)
            return getitem, (_GAPS, len(self._gaps) - 1)

    def _reduce(self, value: Any) -> Any:
        kind: Any = type(value)
        if issubclass(kind, np.ndarray):
            return self._physics.reduce_view(value) or self._memory.reduce(value)
        if kind is CallResult or issubclass(kind, _NUMPYS_OWN):
            return NotImplemented
        if kind is FunctionType or issubclass(kind, type):
            return self._reduce_code(value)
        if issubclass(kind, np.void) and value.base is not None:  # A row of a record array.
            return getitem, (np.asarray(value), ())
        if reduced := self._physics.reduce(value) or renderers.reduce(value):
            return reduced
        if kind in _DICT_VIEWS:
            return _DICT_VIEWS[kind], tuple(gc.get_referents(value))
        if kind in _LOCKS:
            return methodcaller(_LOCKS[kind]), (threading,)
        if kind is CellType:  # Closures that share it go on doing so.
            state = [(None, {"cell_contents": each}) for each in gc.get_referents(value)]
            return CellType, (), *state
        if issubclass(kind, np.random.Generator) and not getattr(value, "__dict__", None):
            return kind, (value.bit_generator,)  # Old Gym's subclass cannot be unpickled.
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
            return self._memory.reduce_tensor(value)
        fidelity.check(value)
        self._has_code |= kind is CodeType
        self._has_jax_key |= is_jax_key(value)
        if kind is CodeType or kind is ModuleType:
            return super().reducer_override(value)
        if isinstance(value, Space):
            value.np_random  # noqa: B018  Or each copy would draw a seed of its own.
        return self._reduce_object(value)

    def _reduce_code(self, code: Any) -> Any:
        if str(code.__module__).partition(".")[0] == "numpy" and "<" not in code.__qualname__:
            return NotImplemented  # This is only quicker.
        reduced = super().reducer_override(code)
        if type(code) is not FunctionType or reduced is NotImplemented:
            return reduced
        # cloudpickle would give the function cells and globals of its own.
        make, (bytecode, variables, *names, _), (fields, slots), *rest = reduced
        slots = slots | {"__closure__": None}
        maker = self._around.variables.makers.get(id(bytecode))
        if maker and (id(maker) in self._references or is_importable(maker)):
            variables, slots["__globals__"] = CallResult(attrgetter("__globals__"), maker), {}
        return make, (bytecode, variables, *names, code.__closure__), (fields, slots), *rest

    def _reduce_object(self, value: Any) -> Any:
        kind: Any = type(value)
        is_ours_with_gaps = self._with_gaps and is_ours(kind) and kind.__new__ is object.__new__
        if kind.__getstate__ is EzPickle.__getstate__ or is_ours_with_gaps:
            return own_pickles.by_fields(value)
        is_dict_shared = own_pickles.has_shared_dict(value)
        own_way = self.dispatch_table.get(kind)
        reduced = own_way(value) if own_way else value.__reduce_ex__(_PROTOCOL)
        if isinstance(reduced, str):
            pickle.dumps(value)  # It raises unless that name leads to this very object.
            return reduced
        if is_dict_shared and not fidelity.pickles_itself(kind):
            make, arguments, state, items, pairs = reduced
            slots = state[1] if isinstance(state, tuple) else {}
            return make, arguments, (vars(value), slots), items, pairs, adopt_fields
        if not (kind in copyreg.dispatch_table if own_way else fidelity.may_hide_parts(kind)):
            return reduced
        if own_pickles.only_calls_the_class(value, reduced):
            return own_pickles.by_fields(value)
        make, arguments, state, items, pairs, setter = (*reduced, None, None, None, None)[:6]
        items, pairs = list(items or ()), list(pairs or ())
        given = [make, arguments, state, items, pairs]
        is_own = self._is_main and setter is None and self._around.variables.is_own(kind)
        is_remade = hasattr(kind, "__setstate__") or make is not copyreg.__newobj__  # type: ignore[attr-defined]
        lacking = {}
        if is_own:
            test = partial(can_be_copied, self._around)
            lacking = own_pickles.left_out(fields_of(value), given[1:], test, is_remade=is_remade)
        given += lacking.values()
        if (shown := parts_shown(value, given)) is None:
            known = (*self._known, id(value))
            if (wanted := self._lessons.hidden) and setter is None:
                fields = getattr(value, "__dict__", {}).values()
                given += (each for each in fields if wanted & reachable([each], known).keys())
            shown = reachable(given, known)
            self.note_hidden(value, [value], shown)
        if setter is None and (handed := own_pickles.handed_on(value, shown) | lacking):
            state, setter = (state, handed), set_state
        items_again, pairs_again = (iter(each) if each else None for each in (items, pairs))
        return make, arguments, state, items_again, pairs_again, setter

    # Whether all that is shared stays so

    def note_hidden(self, owner: Any, parts: Iterable[Any], shown: Mapping[int, Any]) -> None:
        hidden = fidelity.hidden_parts(parts, shown, (*self._references, *self._names))
        if hidden := hidden - {id(owner)}:
            self._hidden.append((owner, hidden))

    @cached_property
    def _pickled(self) -> dict[int, Any]:
        return {key: value for key, (_, value) in self.memo.copy().items()} | self._memory.owners

    def learn(self) -> bool:
        """Add to the lessons after a dump, and return whether another attempt would do better."""
        lessons, owners = self._lessons, self._memory.owners
        blanks = (key for key in self._memory.blanks if isinstance(owners[key], BUFFERS))
        buffers = {key for key in blanks if key in self.memo.copy()}
        unnamed = self._named.needing_copies(lambda: self._pickled)
        hidden = {key for _, keys in self._sharers(self._hidden) for key in keys} - lessons.hidden
        lessons.simulations += self._physics.strangers
        lessons.buffers |= buffers
        lessons.unnamed |= unnamed
        lessons.hidden |= hidden
        return bool(self._physics.strangers or buffers or unnamed or hidden)

    def _sharers(self, hidden: list[tuple[Any, set[int]]]) -> Iterator[tuple[Any, set[int]]]:
        """Yield the objects with hidden parts that are also pickled, or hidden in another."""
        taken = set(self._pickled) if hidden else set()
        for owner, parts in hidden:
            if shared_parts := taken & parts:
                yield owner, shared_parts
            taken |= parts

    def check_sharing(self) -> None:
        for owner, _ in self._sharers(self._hidden):
            raise Unfaithful(owner, "its own pickle lacks a part that something else shares")
        if (parted := self._memory.parted(lambda: self._pickled.values())) is not None:
            raise Unfaithful(parted, "it shares its memory in a way that a copy would not")
        if self._addresses:
            arrays = self._memory.owners.values()
            layers = {id(layer): layer for layer in self._around.layers.values()}
            targets = {span(each)[0]: each for each in arrays} | self._pickled | layers
            for address in self._addresses & targets.keys():
                raise Unfaithful(targets[address], "the env keeps its address, as id() gives it")


def _copy_alone(around: Surroundings, value: Any) -> tuple[bytes, bool] | None:
    """Return a pickle that needs nothing else of the env, and whether it has bytecode."""
    pickler = StatePickler(around, Lessons())
    try:
        copy = pickler.dumps(value)
        pickler.check_sharing()
    except Unfaithful:
        return None
    return None if pickler.learn() or copy.has_jax_key else (copy.blob, copy.has_code)


def can_be_copied(around: Surroundings, value: Any) -> bool:
    try:
        StatePickler(around, Lessons()).dumps(value)
    except Unfaithful:
        return False
    return not renderers.is_renderer(value)
