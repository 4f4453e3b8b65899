"""The pool of multi-agent worlds: an ordinary pool, and the seats that share it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, Literal, Self

import gymnasium
import numpy as np
from gymnasium import Space

from stepwell._agents.cast import Casting, check_roles
from stepwell._agents.claim import Claim
from stepwell._agents.fallbacks import RandomFallback
from stepwell._agents.hub import Hub
from stepwell._agents.seat import ClaimInternals, Seat
from stepwell._agents.snapshots import restore_snapshots, take_snapshots
from stepwell._agents.world import NEEDS_ISOLATION, OWN_METADATA, ROLES, World, build_world
from stepwell._batch import Batch
from stepwell._envs.internals import internals
from stepwell._envs.pool import BackendName, EnvSource, OnError, Pool
from stepwell._errors import EnvError, UsageError
from stepwell._pool.arguments import (
    WorkerEnv,
    check_flag,
    check_reward_shape,
    check_seconds,
    check_type,
)
from stepwell._pool.rows import Ids
from stepwell._pool.snapshots import Snapshots
from stepwell._pool.stats import Stats
from stepwell._seeding import Seed
from stepwell._sources import kaggle, registry, text_ids
from stepwell._sources.base import Recipe
from stepwell._sources.kaggle_env import GAME_KEY, UNSAFE_IN_THREADS


class MultiAgentPool:
    """Many multi-agent worlds, in which each role is played by a learner of its own.

    Each learner takes a `seat`. Use the pool in a `with` block, or call `close`. The arguments
    that are not listed here, and the errors, are those of `Pool`, with a world for an env.

    Args:
        env: A factory of PettingZoo envs, RLlib-style dict envs or AI Economist simulations, the
            Gymnasium id of a dict env, "kaggle/<name>", "textarena/<id>", or a list with one per
            world.
        num_envs: How many worlds there are.
        roles: The agents of each role. By default those with equal spaces form a role, which is
            named after the first.
        seat_timeout: Seconds that a world may wait for one seat before the others get `SeatError`.
        state: Whether each row also has its world's `state()`, as for a central critic.
        observation_space: A space by role, to use in place of the env's own.
        action_space: A space by role, to use in place of the env's own.

    Attributes:
        num_envs: How many worlds there are.
        roles: The agents of each role.
    """

    def __init__(
        self,
        env: EnvSource | Sequence[EnvSource],
        num_envs: int | None = None,
        *,
        roles: Mapping[str, Sequence[Any]] | None = None,
        seat_timeout: float | None = None,
        state: bool = False,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Callable[[Any], Any]] = (),
        observation_space: Mapping[str, Space[Any]] | None = None,
        action_space: Mapping[str, Space[Any]] | None = None,
        reward_shape: tuple[int, ...] = (),
        seed: Seed = None,
        workers: int | None = None,
        backend: BackendName | None = None,
        autoreset: bool = True,
        on_error: OnError = "raise",
        step_timeout: float | None = None,
        reset_timeout: float | None = None,
        call_timeout: float | None = None,
        stall_after: float | None = 60,
        isolate_rng: bool | None = None,
        initializer: Callable[[], object] | None = None,
        worker_env: WorkerEnv | None = None,
        ray_options: Mapping[str, Any] | None = None,
        journal: bool = False,
        scratch: bool = False,
        memory_limit: float | None = None,
    ) -> None:
        check_type(env_kwargs, "env_kwargs", Mapping, "a dict")
        check_type(wrappers, "wrappers", Sequence, "a list of callables")
        autoreset = check_flag(autoreset, "autoreset")
        seat_timeout = check_seconds(seat_timeout, "seat_timeout")
        casting = Casting(
            check_roles(roles),
            _check_spaces(observation_space, "observation_space"),
            _check_spaces(action_space, "action_space"),
            check_reward_shape(reward_shape),
            check_flag(state, "state"),
        )
        kwargs = dict(env_kwargs or {})

        def world_factory(source: Any) -> Callable[[], Any]:
            return partial(build_world, _factory(source, kwargs), tuple(wrappers or ()), casting)

        is_list = isinstance(env, Sequence) and not isinstance(env, str)
        try:
            core = Pool(
                [*map(world_factory, env)] if is_list else world_factory(env),  # type: ignore[arg-type]
                num_envs,
                seed=seed,
                workers=workers,
                backend=backend,
                autoreset=False,
                on_error=on_error,
                step_timeout=step_timeout,
                reset_timeout=reset_timeout,
                call_timeout=call_timeout,
                stall_after=stall_after,
                isolate_rng=isolate_rng,
                initializer=initializer,
                worker_env=worker_env,
                ray_options=ray_options,
                journal=journal,
                scratch=scratch,
                memory_limit=memory_limit,
            )
        except EnvError as error:
            # Only a built env can show that the roles are wrong, but the mistake is the caller's.
            if isinstance(error.__cause__, UsageError):
                raise UsageError(str(error.__cause__)) from None
            raise
        if backend == "thread" and (reason := _why_no_threads(core.metadata, isolate_rng)):
            core.close()
            raise UsageError(f"backend='thread' cannot be used: {reason}. Use backend='process'.")
        # The worlds of a list may differ in their action spaces.
        casts = core.call(_roles_in) if is_list else [core.metadata[ROLES]]
        self._core, self._internals = core, internals(core)
        self._hub = Hub(self._internals.base, casts, autoreset, seat_timeout)
        # Every role draws the same seeds for its runs of episodes, in whatever order they ask.
        shared = self._internals.origin.next_seed()
        origin = replace(
            self._internals.origin, env=env, env_kwargs=kwargs, reward_shape=casting.reward_shape
        )
        self._origins = [replace(origin, seed=shared, _draws=count()) for _ in self._hub.roles]
        self.num_envs = core.num_envs
        self.roles = {role.name: list(role.agents) for role in self._hub.roles}

    def seat(self, role: str) -> Seat:
        """Take a role's seat: an `Envs` with a row for each of the role's agents in each world.

        It is yours until you close it or leave its `with` block. A role that was played before goes
        on from where it stands, until you reset it. An unknown or taken role is a `UsageError`.
        """
        hub, number = self._hub, self._number(role)
        with hub.critical:
            hub.check_open()
            if number in hub.seating.taken:
                raise UsageError(
                    f"the seat {role!r} is taken. Use the seat that you have, or close it first."
                )
            seat = Seat(self._internals_of(number, taken=True))
            hub.advance_all()
        return seat

    def _internals_of(self, role: int, *, taken: bool) -> ClaimInternals:
        hub = self._hub
        rows = np.arange(self.num_envs * hub.role_rows[role].size)
        claim = Claim(hub, role, rows, hub.seating.ends)
        if taken:
            claim.open()
        return ClaimInternals(claim, self._origins[role])

    def set_fallback(
        self, role: str, policy: Callable[[Batch], Any] | Literal["random"] | None
    ) -> None:
        """Let `policy(batch)` play the role whenever its seat is free. None takes it away.

        It runs in the thread of a seat that waits for it, and agrees to every reset. "random"
        plays the legal actions that `policy=None` would.
        """
        hub, number = self._hub, self._number(role)
        if isinstance(policy, str) and policy == "random":
            policy = RandomFallback(self._internals_of(number, taken=False))
        check_type(
            policy, "policy", Callable, "a function from a batch to actions, 'random' or None"
        )
        with hub.critical:
            hub.check_open()
            if policy is None:
                hub.fallbacks.pop(number, None)
            else:
                hub.fallbacks[number] = policy
            hub.seating.with_fallback = set(hub.fallbacks)
            hub.advance_all()

    def snapshot(self, ids: Ids | None = None) -> list[bytes]:
        """Return bytes for each world of `ids`, by default all, from which `restore` goes on.

        They also hold whose turn it is, the actions given and the rewards still owed. This is legal
        at any time after a reset, and first waits for steps that have begun.
        """
        return take_snapshots(self._hub, ids)

    def restore(self, snapshots: Snapshots, ids: Ids | None = None, *, seed: Seed = None) -> None:
        """Put worlds where snapshots were taken. Each seat's `recv` then has its rows that are due.

        Requests in flight there are dropped, as by a reset. The arguments are as a pool's.
        """
        restore_snapshots(self._hub, snapshots, ids, seed)

    def stats(self) -> Stats:
        """Return what `Pool.stats` does, with a world for an env."""
        return self._core.stats()

    def close(self) -> None:
        """Close every world. A seat that is waiting gets `Closed`. A second call does nothing."""
        self._core.close()

    def _number(self, role: str) -> int:
        names = [each.name for each in self._hub.roles]
        if role not in names:
            raise UsageError(f"there is no role {role!r}. The roles are {self.roles}.")
        return names.index(role)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<MultiAgentPool of {self.num_envs} worlds with the roles {list(self.roles)}>"

    def __reduce__(self) -> Any:
        return self._core.__reduce__()


def _roles_in(world: World) -> Any:
    return world.metadata[ROLES]


def _why_no_threads(metadata: Mapping[str, Any], isolate_rng: bool | None) -> str | None:
    if GAME_KEY in metadata[OWN_METADATA]:
        return UNSAFE_IN_THREADS
    if isolate_rng is None and metadata[NEEDS_ISOLATION]:
        return "this env draws from generators that all threads share"
    return None


def _check_spaces(by_role: Any, name: str) -> dict[str, Space[Any]]:
    if by_role is None:
        return {}
    if not isinstance(by_role, Mapping) or not all(isinstance(s, Space) for s in by_role.values()):
        raise UsageError(f"{name} must be a dict of Gymnasium spaces by role, not {by_role!r:.80}.")
    return dict(by_role)


def _factory(env: Any, kwargs: dict[str, Any]) -> Callable[[], Any]:
    if isinstance(env, str) and env.startswith(kaggle.PREFIX):
        return kaggle.players_factory(env, kwargs)
    if isinstance(env, str) and env.startswith(text_ids.PREFIXES):
        return text_ids.factory(env, kwargs)
    if isinstance(env, str):
        registry.resolve(env, Recipe())  # It refuses an unknown id, and suggests another.
        return partial(_make_bare, env, kwargs)
    if not callable(env):
        raise UsageError(
            f"env must be a factory, such as `simple_spread_v4.parallel_env`, not {env!r:.80}. "
            "A pool builds its own envs."
        )
    return partial(env, **kwargs)


def _make_bare(env_id: str, kwargs: dict[str, Any]) -> Any:
    # Gymnasium's own wrappers take the dicts by agent for one agent's values.
    return gymnasium.make(env_id, disable_env_checker=True, **kwargs).unwrapped
