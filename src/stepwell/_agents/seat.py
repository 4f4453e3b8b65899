"""A role's agents in all worlds, behind the interface of a pool."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from stepwell._agents.barrier import Ends, ReplyKind
from stepwell._agents.claim import Claim
from stepwell._agents.fixed import FixedSeat
from stepwell._agents.requests import Requests
from stepwell._agents.world import OWN_METADATA, World
from stepwell._batch import Batch
from stepwell._envs.base import Envs
from stepwell._envs.common import CommonCalls
from stepwell._envs.internals import Functions, SeatInternals, Spoiled
from stepwell._envs.view import NOT_PICKLED, ViewInternals
from stepwell._errors import EnvError, UsageError
from stepwell._pool.arguments import ResetOptions, check_view
from stepwell._pool.faults import Fault
from stepwell._pool.origin import Origin
from stepwell._pool.rows import Ids
from stepwell._seeding import Seed
from stepwell._transport.messages import Op
from stepwell._values.spaces import Array


class Seat(CommonCalls):
    """The envs of one learner: a row for each agent of its role in each world, world by world.

    `reset`, `step` and `recv` wait for worlds, not for rows, and return the agents that are due
    or have ended. So act on `batch.ids`. A reset is this seat's vote for the rows' worlds.

    Attributes:
        agents: The (world, agent) pair of each row.
    """

    _internals: "ClaimInternals"

    def __init__(self, internals: "ClaimInternals") -> None:
        self._internals, self._requests = internals, internals.requests
        self.num_envs, self.agents = internals.num_envs, list(internals.agents)
        self.observation_space, self.action_space = (
            internals.observation_space,
            internals.action_space,
        )
        self.render_mode, self.metadata = internals.base.description.render_mode, internals.metadata

    @property
    def autoreset(self) -> bool:
        return self._requests.claim.owner.ends is Ends.WHEN_DUE_AGAIN

    @autoreset.setter
    def autoreset(self, autoreset: bool) -> None:
        self._requests.claim.owner.ends = Ends.of(autoreset)

    def async_reset(
        self, ids: Ids | None = None, *, seed: Seed = None, options: ResetOptions = None
    ) -> None:
        self._requests.async_reset(ids, seed=seed, options=options)

    def send(self, actions: Any, ids: Ids | None = None) -> None:
        self._requests.send(actions, ids)

    def recv(self, n: int | None = None, *, timeout: float | None = None) -> Batch:
        return self._requests.recv(n, timeout=timeout)

    def reset(
        self, ids: Ids | None = None, *, seed: Seed = None, options: ResetOptions = None
    ) -> Batch:
        return self._requests.reset(ids, seed=seed, options=options)

    def step(self, actions: Any, ids: Ids | None = None) -> Batch:
        return self._requests.step(actions, ids)

    def view(self, ids: Ids | None = None, *, autoreset: bool | None = None) -> "Seat":
        return Seat(self._internals.part(ids, autoreset))

    def call(
        self, method: str | Callable[..., Any], /, *args: Any, ids: Ids | None = None, **kwargs: Any
    ) -> list[Any]:
        """As on a pool, but it runs once in each world, whose rows share the result."""
        target = partial(_on_users_env, method) if callable(method) else method
        return super().call(target, *args, ids=ids, **kwargs)

    def close(self) -> None:
        """Give the seat up. Actions already sent stand. Closing a view keeps the seat."""
        self._requests.leave("given up")

    def __exit__(self, *exception: Any) -> None:
        kind, error, _ = exception
        why = f" when its learner raised {error!r:.200}" if kind else ""
        self._requests.leave(f"given up{why}")

    def __repr__(self) -> str:
        return f"<Seat {self._requests.claim.name!r} with {self.num_envs} rows>"

    def __reduce__(self) -> Any:
        raise UsageError(NOT_PICKLED)


class ClaimInternals(SeatInternals):
    """The internals of a seat, or of a view of one."""

    def __init__(self, claim: Claim, origin: Origin) -> None:
        self._claim, self._hub = claim, claim.hub
        self.origin, self.requests = origin, Requests(claim)
        role, own = claim.role_rows.role, claim.role_rows.own_action_spaces
        spaces = [own.get(row, role.action_space) for row in claim.rows.tolist()]
        self.num_envs, self.metadata = len(spaces), self.base.metadata[OWN_METADATA]
        self.observation_space, self.action_space = role.observation_space, spaces[0]
        self.own_action_spaces = {i: each for i, each in enumerate(spaces) if each is not spaces[0]}
        self.agents = [(w, role.agents[slot - role.slots.start]) for w, slot in claim.places]

    @property
    def base(self) -> ViewInternals:
        return self._hub.worlds

    def part(self, ids: Ids | None, autoreset: bool | None) -> "ClaimInternals":
        rows = self._claim.rows[self.requests.select(ids)]
        autoreset = check_view(len(rows), autoreset, self._claim.owner.ends is Ends.WHEN_DUE_AGAIN)
        with self._hub.critical:
            self._claim.check_open()
            claim = Claim(self._hub, self._claim.role, rows, Ends.of(autoreset), self._claim)
            claim.open()
        return ClaimInternals(claim, self.origin)

    def fixed_view(self, op: Op, ids: Ids | None = None) -> Envs:
        part = self.part(ids, autoreset=True)
        return FixedSeat(part, part.requests, op)

    def recv_at_least(self, n: int) -> Batch:
        return self.requests.recv_at_least(n)

    def recv_unless(self, until: Callable[[], bool]) -> Batch:
        return self.requests.recv_unless(until)

    def apply(
        self, functions: Functions, ids: Ids | None, what: str, sets: str | None = None
    ) -> list[Any]:
        worlds = self.requests.worlds(self.requests.select(ids))
        distinct = list(dict.fromkeys(worlds))
        if not callable(functions):
            functions = list(dict(zip(worlds, functions, strict=True)).values())
        try:
            results = self.base.apply(functions, distinct, what, sets)
        except EnvError as error:
            error.ids = self._claim.ids_in(error.ids)
            raise
        by_world = dict(zip(distinct, results, strict=True))
        return [by_world[world] for world in worlds]

    def set_advice(self, advice: str) -> None:
        self._claim.advice = advice

    def begin_collecting(self) -> None:
        claim, hub = self._claim, self._hub
        with hub.critical:
            claim.owner.ends = Ends.WITH_THE_EPISODE
            self.requests.earlier_rollouts = {
                world: frozenset(r for r, worlds in hub.seating.rollouts.items() if world in worlds)
                for world in claim.covered
            }

    @contextmanager
    def rolling(self) -> Iterator[None]:
        rollouts, rollout = self._hub.seating.rollouts, object()
        try:
            with self._hub.critical:
                rollouts[rollout] = self._claim.covered
            yield
        finally:
            with self._hub.critical:
                rollouts.pop(rollout, None)

    def seed_of(self, world: int) -> int | None:
        return self._hub.barriers[world].seed

    def spoil(self, world: int) -> None:
        with self._hub.critical:
            barrier = self._hub.barriers[world]
            barrier.spoiled = barrier.spoiled or Spoiled("collector")

    def give_up(self, world: int) -> None:
        with self._hub.critical:
            if not (barrier := self._hub.barriers[world]).over:
                barrier.spoiled = Spoiled("failure", self._claim.name)

    def spoiled(self, world: int) -> Spoiled | None:
        return self._hub.barriers[world].spoiled

    def fault_of(self, world: int) -> tuple[Fault, bool]:
        return self.base.fault_of(world)

    def has_failed(self, world: int) -> bool:
        return not self._hub.barriers[world].failed.isdisjoint(self._claim.covered[world])

    def usage(self) -> object:
        with self._hub.critical:  # Whoever makes a request takes its rows over.
            return [frozenset(slots) for slots in self._claim.owned.values()]

    def standing(self) -> tuple[Batch, Array]:
        claim, stuck = self._claim, []
        with self._hub.critical:
            claim.check_open()
            for world, slots in claim.covered.items():
                barrier = self._hub.barriers[world]
                if barrier.is_restored:
                    self._take_over(world, slots)
                owed = claim.owned[world] & {*barrier.asked, *barrier.ready}
                if not slots <= barrier.idle | owed:
                    stuck.append(world)
            (ids,) = claim.idle().nonzero()
            batch = claim.role_rows.batch(ids, claim.rows[ids], [ReplyKind.STEP] * len(ids))
        batch.rewards[:], batch.first[:] = 0.0, batch.episode_lengths == 0
        return batch, np.array(claim.ids_in(stuck), np.int64)

    def _take_over(self, world: int, slots: set[int]) -> None:
        """Take the requests that a restore has left with the seat itself."""
        claim, hub, seat = self._claim, self._hub, self._claim.root.owner
        barrier = hub.barriers[world]
        if barrier.with_errors() or any(wait.owner is seat for wait in hub.waits):
            return
        due = {slot for slot, reply in barrier.ready.items() if reply < ReplyKind.END}
        if taken := slots & seat.slots[world] & (barrier.asked | due):
            barrier.take(taken & due)
            barrier.set_ends(taken, claim.owner.ends)
            claim.own(world, taken)
            hub.advance([world])

    def totals_at_cut(self, row: int) -> tuple[Any, int]:
        with self._hub.critical:
            _, total, length = self._claim.role_rows.tally_at_cut(self._claim.rows.item(row))
        return total, int(length.flat[0])

    def finished_worlds(self) -> list[int]:
        with self._hub.critical:
            covered, barriers = self._claim.covered, self._hub.barriers
            return [world for world in covered if barriers[world].is_done_with(covered[world])]

    def quit(self, world: int) -> None:
        with self._hub.critical:
            self._claim.check_open()
            self._hub.barriers[world].quit(self._claim.role)
            self._hub.advance([world])


def _on_users_env(function: Callable[..., Any], world: World, /, *args: Any, **kwargs: Any) -> Any:
    return function(world.real_env, *args, **kwargs)
