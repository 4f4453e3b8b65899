"""A source says how to make the engine for each worker's envs."""

import hashlib
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from gymnasium import Space

from stepwell._engines.base import Engine
from stepwell._engines.compiled.block import BlockEngine, Simulator
from stepwell._engines.python.engine import PythonEngine
from stepwell._engines.python.roster import Block, Env
from stepwell._sources.foreign import as_gymnasium, with_spaces
from stepwell._sources.shared_data import SharingPickler
from stepwell._sources.thread_gate import ThreadGate
from stepwell._transport.status import Doing, Limit
from stepwell._values.pickling import Sealed, ValuePickler, seal


@dataclass(frozen=True)
class Recipe:
    """The pool's arguments that shape each env."""

    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Callable[[Any], Any]] = ()
    observation_space: Space[Any] | None = None
    action_space: Space[Any] | None = None
    isolate_rng: bool | None = None
    reward_shape: tuple[int, ...] = ()
    limits: Mapping[Doing, Limit] = field(default_factory=dict)
    watches_modules: bool = False  # For envs that overwrite the same variable.
    gate: ThreadGate | None = None
    on_this_machine: bool = False  # The workers are processes that can open the caller's files.

    def for_threads(self) -> "Recipe":
        """Return the recipe for threads, which all share the global generators."""
        return replace(self, isolate_rng=False, gate=ThreadGate())

    def build(self, factory: Callable[[], Any]) -> Env:
        return self.gate.admit(partial(self._build, factory)) if self.gate else self._build(factory)

    def _build(self, factory: Callable[[], Any]) -> Env:
        env = as_gymnasium(factory())
        for wrapper in self.wrappers:
            env = as_gymnasium(wrapper(env))
        return with_spaces(env, self.observation_space, self.action_space)


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    default_backend: str = "process"
    # Roughly what one env's step costs. Known for compiled envs, so that small jobs skip threads.
    step_seconds: float | None = None
    threads: int = 0  # That claim rows in each worker. See `on_threads`.
    # Whether a seed can be given with each reset.
    takes_seeds: bool = True
    # Why the envs cannot share a process with the caller's threads, if they cannot.
    unsafe_in_threads: str | None = None
    # For `evaluate`, where rewards are clipped or each life is an episode: from a step's info to
    # its true reward and whether the game is over. Until then, a reset with no seed must play on.
    game_step: Callable[[Mapping[str, Any]], tuple[float, bool]] | None = None

    def on_threads(self, threads: int) -> "Source | None":
        """Return this source with threads that share each block, or None if it cannot have any."""
        return None

    @abstractmethod
    def engine_maker(
        self, rows: range, recipe: Recipe, seeds: Sequence[int | None], *, remote: bool
    ) -> Callable[..., Engine]:
        """Return what makes the engine of `rows` from a writer and setters. `seeds` are theirs."""


@dataclass(frozen=True)
class PythonSource(Source):
    """Python envs, from one factory for all or one for each. Those take no arguments."""

    factories: Sequence[Callable[[], Any]]
    # Equal factories, which may hold a data set each, share one pickle. By its digest.
    _pickles: dict[bytes, Sealed[Callable[[], Env]]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    _instances: dict[int, object] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def engine_maker(
        self, rows: range, recipe: Recipe, seeds: Sequence[int | None], *, remote: bool
    ) -> Callable[..., Engine]:
        pickler = SharingPickler if recipe.on_this_machine else ValuePickler
        by_id: dict[int, Sealed[Callable[[], Env]]] = {}

        def sealed(index: int) -> Sealed[Callable[[], Env]]:
            factory = self.factories[index]
            if id(factory) not in by_id:
                what = f"the factory of env {index}, with its env_kwargs and wrappers,"
                build: Callable[[], Env] = partial(recipe.build, factory)
                packed = seal(build, what, remote=remote, pickler=pickler)
                if remote:
                    digest = hashlib.sha256(pickle.dumps(packed)).digest()
                    packed = self._pickles.setdefault(digest, packed)
                by_id[id(factory)] = packed
            return by_id[id(factory)]

        shared = len(self.factories) == 1
        factories = [sealed(0)] * len(rows) if shared else [sealed(row) for row in rows]
        isolates = recipe.isolate_rng is not False
        block = Block(factories, seeds, self._instances, isolates, recipe.watches_modules)
        return partial(PythonEngine, block, recipe.limits)


@dataclass(frozen=True)
class SimulatorSource(Source):
    """Compiled envs, of which `make_simulator(count)` gives a block."""

    make_simulator: Callable[..., Simulator]
    claims_rows: bool = False  # Whether `make_simulator` also takes a number of `threads`.

    def on_threads(self, threads: int) -> "Source | None":
        if not self.claims_rows:
            return None
        make_simulator = partial(self.make_simulator, threads=threads)
        return replace(self, make_simulator=make_simulator, threads=threads)

    def engine_maker(
        self, rows: range, recipe: Recipe, seeds: Sequence[int | None], *, remote: bool
    ) -> Callable[..., Engine]:
        sealed = seal(self.make_simulator, "the compiled env, with its env_kwargs,", remote=remote)
        return partial(BlockEngine, make_simulator=sealed, count=len(rows))
