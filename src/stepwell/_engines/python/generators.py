"""Gives each env global generators of its own: `random`, `numpy.random` and torch's for the CPU.

The generators stay the same objects, and their states are exchanged. An env's state stays in place
until another's is needed, so a loop over envs costs one exchange for each.
"""

import os
import random
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
from numpy.random import mtrand

from stepwell._engines.python import generator_memory
from stepwell._native import is_built
from stepwell._seeding import derive_seed
from stepwell._state.attributes import own_values
from stepwell._state.snapshot import Uncopyable
from stepwell._values.user_modules import Execute, ImportHook

P = ParamSpec("P")
T = TypeVar("T")

# `random`'s spare normal number, NumPy's bit generator, and the bytes of each of the memories.
State = list[Any]

_NAMES = ("random", "numpy.random", "numpy.random.gauss", "torch")  # Of the memories, in order.
_WITH_OWN_GENERATORS = (
    "gymnasium.core",
    "gymnasium.envs.classic_control.",
    "gymnasium.envs.mujoco.",
    "gymnasium.envs.toy_text.",
    "gymnasium.wrappers.common",
)
_GLOBAL_KINDS = {ModuleType, np.random.RandomState}
_HEAD = 32  # Any draw or new seed changes these first bytes of a state that has just been seeded.
_get_bit_generator = mtrand.get_bit_generator


class Live(NamedTuple):
    """The process's global generators. `_generators.c` reads these fields by position."""

    in_place: list[State]  # Its one item is the state that is in place.
    memories: list[memoryview]
    python: Any
    numpy: Any
    set_bit_generator: Callable[[Any], None]
    nobody: State  # In place while they are half overwritten, should a signal handler raise then.


def call_with(live: Live, state: State, function: Callable[..., T], /, *args: Any, **kw: Any) -> T:
    """Put `state` in place, and call the function. `_generators.c` does the same, faster."""
    in_place, memories, python, _, set_bit_generator, nobody = live
    if (old := in_place[0]) is not state:
        # Loops over the memories would take 40% longer.
        first, second, third = memories[0], memories[1], memories[2]
        old[0], old[1] = python.gauss_next, _get_bit_generator()
        old[2], old[3], old[4] = first.tobytes(), second.tobytes(), third.tobytes()
        if has_torch := len(memories) > 3:
            old[5:] = [memories[3].tobytes()]
        in_place[0] = nobody
        python.gauss_next = state[0]
        if old[1] is not state[1]:
            set_bit_generator(state[1])
        first[:], second[:], third[:] = state[2], state[3], state[4]
        if has_torch and len(state) > 5:
            memories[3][:] = state[5]
        in_place[0] = state
    return function(*args, **kw)


class _Process:
    """Made when the first env needs it."""

    def __init__(self) -> None:
        found = mtrand.get_bit_generator()
        self.twister = found if type(found) is np.random.MT19937 else np.random.MT19937()
        python, numpy = vars(random)["_inst"], vars(mtrand)["_rand"]
        self.memories = [
            generator_memory.of_random(python),
            generator_memory.of_twister(self.twister),
            generator_memory.of_spare_normal(numpy),
        ]
        self.host, self.nobody = self.new_state(), self.new_state()
        live = Live(
            [self.host], self.memories, python, numpy, mtrand.set_bit_generator, self.nobody
        )
        native = f"{__package__}._generators"
        call = import_module(native).call_with if is_built(native) else call_with
        self.live, self.call_with = live, partial(call, live)
        # A WeakSet's callback is Python code, in which a Ctrl-C would be swallowed.
        self.all: set[weakref.ref[Generators]] = set()
        self.torch: Any = None  # Its generator, once it is imported.
        self.visits: list[None] = []  # One for each call of `leaving_no_trace` that is under way.
        if "torch" in sys.modules:
            self._add_torch(lambda module: None, sys.modules["torch"])
        else:
            ImportHook({"torch"}, self._add_torch).install()

    def new_state(self) -> State:
        return [None, self.twister, *map(bytearray, self.memories)]

    def _add_torch(self, execute: Execute, torch: ModuleType) -> None:
        execute(torch)
        if self.torch is None and hasattr(torch, "Generator"):
            if (memory := generator_memory.of_torch(torch)) is not None:
                living = [each for ref in list(self.all) if (each := ref())]
                for state in (self.host, self.nobody, *(each.state for each in living)):
                    state.append(bytearray(memory))
                self.memories.append(memory)
                self.torch = torch.default_generator
                for generators in living:
                    generators.around(generators.seed_torch)()


_process = cache(_Process)


def leaving_no_trace(function: Callable[P, T]) -> Callable[P, T]:
    """Wrap `function` so that the generators are afterwards those that were in place before."""
    process = _process()
    in_place, visits, call = process.live.in_place, process.visits, process.call_with

    def visit(*args: P.args, **kwargs: P.kwargs) -> T:
        before = in_place[0]
        try:
            visits.append(None)
            return function(*args, **kwargs)
        finally:
            del visits[-1:]
            # Threads leave in any order, so `before` may be the state of another thread's env.
            call(before if visits else process.host, int)

    return visit


class Generators:
    """The global generators of one env, or of a policy."""

    def __init__(self, seed: int | None) -> None:
        self._process = process = _process()
        self.state = process.new_state()
        self.owed_seed: int | None = None  # It is used when a function is next put under them.
        process.all.add(weakref.ref(self, process.all.discard))
        self.seed(seed)

    def entering(self, function: Callable[P, T]) -> Callable[P, T]:
        """Wrap `function` to put these generators in place. Call it within `leaving_no_trace`."""
        if (seed := self.owed_seed) is not None:
            self.owed_seed = None
            self.seed(seed)
        return partial(self._process.call_with, self.state, function)

    def around(self, function: Callable[P, T]) -> Callable[P, T]:
        """Wrap `function` so that these generators are in place only while it runs."""
        return leaving_no_trace(self.entering(function))

    def seed(self, seed: int | None) -> None:
        self.around(self.seed_in_place)(seed)

    def seed_in_place(self, seed: int | None) -> None:
        self._seed = int.from_bytes(os.urandom(4)) if seed is None else seed
        seed_globals(self._seed)
        self._heads = [memory[:_HEAD].tobytes() for memory in self._process.memories[:3]]
        if self._process.torch is not None:
            self.seed_torch()

    def seed_torch(self) -> None:
        self._process.torch.manual_seed(self._seed % 2**64)
        self._heads[3:] = [self._process.memories[3][:_HEAD].tobytes()]

    def save(self) -> dict[str, Any]:
        """Return parts of a snapshot. The seed stands in for each generator that is unused."""
        return self.around(self._save)()

    def _save(self) -> dict[str, Any]:
        process = self._process
        if mtrand.get_bit_generator() is not process.twister:
            raise Uncopyable("it has replaced the bit generator of numpy.random")
        pairs = zip(_NAMES, process.memories, self._heads, strict=False)
        used = {name for name, memory, head in pairs if memory[:_HEAD] != head}
        parts: dict[str, Any] = {"generators.seed": self._seed}
        if "random" in used:
            _, words, gauss = random.getstate()
            parts |= {"random": np.array(words, np.uint32), "random.gauss": gauss}
        if "numpy.random" in used:
            state: Any = np.random.get_state()
            parts["numpy.random"] = np.append(state[1], np.uint32(state[2]))
            parts["numpy.random.gauss"] = state[4] if state[3] else None
        if "torch" in used:
            parts["torch"] = process.torch.get_state().numpy()
        return parts

    def load(self, parts: Mapping[str, Any]) -> None:
        """Take the states from a snapshot. A generator that it lacks stays as it is."""
        self.around(self._load)(parts)

    def _load(self, parts: Mapping[str, Any]) -> None:
        if "generators.seed" in parts:
            self.seed_in_place(parts["generators.seed"])
        if "random" in parts:
            words = tuple(parts["random"].tolist())
            random.setstate((random.Random.VERSION, words, parts["random.gauss"]))
        if "numpy.random" in parts:
            key, gauss = parts["numpy.random"], parts.get("numpy.random.gauss")
            np.random.set_state(("MT19937", key[:-1], int(key[-1]), gauss is not None, gauss or 0))
        if "torch" in parts:
            torch = import_module("torch")
            torch.set_rng_state(torch.from_numpy(parts["torch"].copy()))


def may_draw(layers: Iterable[Any], method: str) -> bool:
    """Return False for Gymnasium's own envs and wrappers, which use only their `np_random`."""
    for layer in layers:
        if method == "reset" and hasattr(type(layer), "reset_model"):  # MuJoCo's hook for users.
            return True
        kind = type(layer)
        if not kind.__module__.startswith(_WITH_OWN_GENERATORS):
            return True
        # As Gymnasium makes them, they hold no function and no global generator.
        held = own_values(layer)
        if any(map(callable, held)) or not _GLOBAL_KINDS.isdisjoint(map(type, held)):
            return True
        functions = [each for each in vars(kind).values() if type(each) is FunctionType]
        for function in (*functions, getattr(kind, method)):
            home = getattr(function, "__globals__", {}).get("__name__", "")
            if not home.startswith(_WITH_OWN_GENERATORS):
                return True
    return False


def holds_generators(parts: Mapping[str, Any]) -> bool:
    return not parts.keys().isdisjoint(_NAMES)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


class GlobalSeeder:
    """Seeds the generators that a worker's envs share if they have none of their own."""

    def __init__(self, first_row: int, seed: int | None) -> None:
        self._purpose = f"worker at {first_row}"
        self._seeded_by_a_reset = False
        process = _process()
        self._seed = leaving_no_trace(partial(process.call_with, process.host, seed_globals))
        if seed is not None:
            self._seed(derive_seed(seed, f"start of {self._purpose}"))

    def follow(self, seeds: Mapping[int, int]) -> None:
        # Seeding takes as long as several small steps, so only the first env's seed renews it.
        if 0 in seeds or not self._seeded_by_a_reset:
            self._seed(derive_seed(seeds[min(seeds)], self._purpose))
            self._seeded_by_a_reset = True
