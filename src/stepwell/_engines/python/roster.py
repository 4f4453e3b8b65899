"""Builds, rebuilds and closes the Python envs of one worker."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Space

from stepwell._engines.python import gl_contexts
from stepwell._engines.python.async_env import between_awaits, layers, make_blocking, waiting_by
from stepwell._engines.python.generators import Generators, may_draw
from stepwell._engines.python.module_state import ModuleWatch
from stepwell._errors import SpacesDiffer, UsageError
from stepwell._seeding import derive_seed
from stepwell._state.copying.copier import Copier
from stepwell._system import machine
from stepwell._transport.messages import Description, Failure, Setter, Spaces
from stepwell._transport.row_writer import RowWriter
from stepwell._transport.status import Doing
from stepwell._values.pickling import Sealed
from stepwell._values.settings import naming_carried_settings
from stepwell._values.spaces import Layout, Leaf

Env = gymnasium.Env[Any, Any]

_ENVS_TO_WEIGH = 4


class Member:
    """A built env. Its `reset` and `step` run under its own global generators, if it has any."""

    reset: Callable[..., Any]
    step: Callable[[Any], Any]
    _resets: list[Callable[..., Any]]  # The one that `reset` leads to, however that is wrapped.

    def __init__(
        self,
        env: Env,
        row: int,
        identity: int,
        generators: Generators | None,
        watch: ModuleWatch | None,
    ) -> None:
        self._row, self._watch = row, watch
        self.identity = identity  # As it was when the env was built.
        self.generators, self.copier = generators, Copier(env)
        self.newly_built, self.failed = True, False
        self.take_on(env)

    def take_on(self, env: Env) -> None:
        self.env, self.is_async = env, make_blocking(env)
        self.calls_back = False  # Whether `reset` is wrapped, for `save_before_resets`.
        resets: list[Callable[..., Any]] = []
        self._resets = resets
        self.reset = lambda **arguments: resets[0](**arguments)
        self._find_methods()

    def _find_methods(self) -> None:
        env = self.env
        # The env's `reset` may have no defaults for `seed` and `options`.
        defaults = _reset_defaults(getattr(env.reset, "__func__", None))
        reset: Callable[..., Any] = partial(env.reset, **defaults) if defaults else env.reset
        step, self._may_draw = env.step, False
        if self.generators:
            draws_in_step = may_draw(layers(env), "step")
            self._may_draw = draws_in_step or may_draw(layers(env), "reset")
            if self._may_draw:
                reset = self.generators.entering(reset)
            if draws_in_step:
                step = self.generators.entering(step)
        if self._watch is not None:
            self._unwatched_step = step
            reset = partial(self._watched, self._watch, "reset", reset)
            step = partial(self._watched, self._watch, "step", step)
        self._resets[:], self.step = [reset], step

    def call(self, function: Callable[[Any], Any], env: Env) -> Any:
        """Run a function of the user's, which may put other methods into the env."""
        try:
            return self.around(function)(env)
        finally:
            self._find_methods()

    def seed_generators(self, seed: int) -> None:
        """Seed its global generators. That is slow, so it is put off if the env never draws."""
        if self.generators and self._may_draw:
            self.generators.seed(seed)
        elif self.generators:
            self.generators.owed_seed = seed

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function` to run under the env's generators."""
        return self.generators.around(function) if self.generators else function

    def _watched(
        self,
        watch: ModuleWatch,
        method: str,
        function: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not watch.takes_call(self._row, method):
            if method == "step":
                self.step = self._unwatched_step
            return function(*args, **kwargs)
        classes = [kind for layer in layers(self.env) for kind in type(layer).__mro__]
        run, call = partial(watch.run, self._row, classes), partial(function, *args, **kwargs)
        watch.check()
        result = between_awaits(run, call) if self.is_async else run(call)
        watch.check()
        return result


class Block(NamedTuple):
    """How to build one worker's envs. The factories and the seeds are by row."""

    factories: Sequence[Sealed[Callable[[], Env]]]
    seeds: Sequence[int | None]
    instances: dict[int, object]  # The pool's envs in this process, to find one that is used twice.
    isolate_rng: bool = False
    watches_modules: bool = False


class Roster:
    def __init__(
        self, block: Block, writer: RowWriter, setters: Mapping[int, Mapping[str, Setter]]
    ) -> None:
        self.members: dict[int, Member] = {}
        self._writer, self._setters = writer, setters
        self._factories, self._seeds, self._instances, self._isolate_rng, watches = block
        self.on_closed: Callable[[int], None] = lambda row: None
        self._watch = ModuleWatch() if watches and len(block.factories) > 1 else None

    def describe(self) -> Description:
        env = self.member(0).env
        return Description(
            env.observation_space, env.action_space, env.render_mode, dict(env.metadata)
        )

    def build_all(self, num_envs: int) -> None:
        sizes = []
        for row in range(len(self._factories)):
            self._check_spaces(self.member(row).env)
            if row < _ENVS_TO_WEIGH:
                sizes.append(machine.resident_memory())
            if row == _ENVS_TO_WEIGH - 1:
                _check_memory(min(b - a for a, b in pairwise(sizes)), num_envs)

    def own_spaces(self) -> dict[int, Spaces]:
        board = self._writer.board
        layouts = board.observation_layout, board.action_layout
        spaces = {
            row: Spaces(member.env.observation_space, member.env.action_space)
            for row, member in self.members.items()
        }
        return {row: own for row, own in spaces.items() if not all(map(_is_space_of, own, layouts))}

    def member(self, row: int) -> Member:
        if row not in self.members:
            self._build(row)
        return self.members[row]

    def sound_member(self, row: int) -> Member:
        """Return an env that is fit for a reset. One that has failed is built again first."""
        member = self.members.get(row)
        if member is None or member.failed:
            self.discard(row)
            member = self.member(row)
            self._check_spaces(member.env)
        return member

    def discard(self, row: int) -> None:
        if row in self.members:
            self._writer.begin(Doing.BUILDING, row)
            self._close(row)

    def mark_failed(self, row: int) -> None:
        # It stays open until its next reset, so that the caller can look into it.
        if row in self.members:
            self.members[row].failed = True

    def close(self) -> dict[int, Failure]:
        failures = {}
        for row in sorted(self.members):
            self._writer.begin(Doing.CLOSING, row)
            if failure := self._close(row):
                failures[row] = failure
        return failures

    def _close(self, row: int) -> Failure | None:
        member = self.members.pop(row)
        self._instances.pop(member.identity, None)
        try:
            with waiting_by(self._writer.awaited):
                self._writer.awaited(member.around(member.env.close)())
        except BaseException as error:
            return self._writer.failure(error)
        finally:
            self.on_closed(row)
        return None

    def _build(self, row: int) -> None:
        self._writer.begin(Doing.BUILDING, row)
        with naming_carried_settings():
            self._construct(row)

    def _construct(self, row: int) -> None:
        # Opened anew for each env, so that neighbours share nothing that a factory captured.
        unseal = partial(self._factories[row].open, renew_classes=True)
        if self._isolate_rng:
            seed = self._seeds[row]
            seed = None if seed is None else derive_seed(seed, "constructor")
            generators = Generators(seed)
            factory = generators.around(generators.around(unseal)())
            generators.seed(seed)  # Only the first env's unpickling imports, and that may draw.
        else:
            generators, factory = None, unseal()
        with waiting_by(self._writer.awaited):
            env = factory()
        self._writer.exit_if_fork()
        identity = self._claim(env)
        gl_contexts.keep_apart()
        self.members[row] = member = Member(env, row, identity, generators, self._watch)
        for setter in self._setters.get(row, {}).values():
            member.call(setter.open(), env)

    def _claim(self, env: Env) -> int:
        identity, claim = _identity(env), [env]
        holder: Any = self._instances.setdefault(identity, claim)
        # A wrapper may have replaced its env since, and a new one can get the old one's address.
        if holder is not claim and _identity(holder[0]) == identity:
            raise UsageError("the factory returned the same env twice. Make a new one per call.")
        self._instances[identity] = claim
        return identity

    def _check_spaces(self, env: Env) -> None:
        board = self._writer.board
        for kind, space, layout in (
            ("observation", env.observation_space, board.observation_layout),
            ("action", env.action_space, board.action_layout),
        ):
            if not layout.matches(Layout(space)):
                raise SpacesDiffer(
                    f"its {kind} space is {space}, but env 0's is {layout.space}. "
                    "The envs of one pool need equal shapes and dtypes. Pad them with a wrapper, "
                    f"or give the pool {kind}_space=stepwell.ObjectSpace()."
                )


def _is_space_of(space: Space[Any], layout: Layout) -> bool:
    """Compare spaces exactly. `Box.__eq__` allows for rounding, and is very slow."""
    return all(map(_is_same, Layout(space).leaves, layout.leaves))


def _is_same(leaf: Leaf, other: Leaf) -> bool:
    a, b = leaf.space, other.space
    if isinstance(a, Box) and isinstance(b, Box):
        return np.array_equal(a.low, b.low) and np.array_equal(a.high, b.high)
    return bool(a == b)


@lru_cache(maxsize=64)
def _reset_defaults(method: Any) -> dict[str, Any]:
    """Gymnasium's vector envs and wrappers always pass both, so some envs give no defaults."""
    parameters = inspect.signature(method).parameters.values() if method else ()
    required = {each.name for each in parameters if each.default is each.empty}
    return dict.fromkeys(required & {"seed", "options"})


def _identity(env: Env) -> int:
    """Return the `id` of the real env, which may lie behind an adapter that is new each time."""
    return getattr(type(env.unwrapped), "_id_of_real_env", id)(env.unwrapped)


def _check_memory(bytes_per_env: int, num_envs: int) -> None:
    if bytes_per_env * num_envs > (usable := machine.usable_memory()) and bytes_per_env > 2**20:
        raise UsageError(
            f"each env takes {bytes_per_env / 1e6:,.0f} MB, so {num_envs:,} envs need "
            f"{bytes_per_env * num_envs / 1e6:,.0f} MB, and there are {usable / 1e6:,.0f} "
            "MB of memory. Use fewer envs."
        )
