"""Joins the barriers to the pool that runs the worlds.

Its methods are for the holder of `critical`, except `wait` and `flush`.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from weakref import WeakSet

import numpy as np

from stepwell._agents.barrier import (
    CUTS,
    Barrier,
    Ends,
    Go,
    LastRow,
    Lineup,
    Restart,
    Seating,
    Slots,
    Vote,
)
from stepwell._agents.cast import Role
from stepwell._agents.records import Status, lay_out
from stepwell._agents.role_rows import RoleRows
from stepwell._batch import Batch, columns_of, infos_of
from stepwell._envs.view import ViewInternals
from stepwell._pool.driver import Replies
from stepwell._pool.faults import WAS_REPLACED, Fault
from stepwell._system.clock import RunningClock
from stepwell._system.signals import CriticalSection
from stepwell._transport.messages import Op
from stepwell._values.spaces import Array, count_nonzero

MOST_EPISODES_UNHEARD = 1000  # An agent that is never due cannot be waited for, or paid, for ever.
NEVER_DUE = (
    "With autoreset an agent's rows wait until it is due. Use autoreset=False, collect() or "
    "evaluate() for an agent that may never be."
)


@dataclass(eq=False)
class Owner:
    """A seat or a view of one, as the others see it."""

    role: int
    ends: Ends
    slots: dict[int, set[int]]  # By world, the agents whose replies go to it.
    thread: threading.Thread | None = None  # The latest that made a call through it.
    latest_thread: threading.Thread | None = None  # Of a seat: through it or any view, open or not.
    # Of a seat, by world: agents that another view's vote has reset before their own view asked.
    reset_early: dict[int, set[int]] = field(default_factory=dict)


@dataclass(eq=False)
class Waiter:
    """A call that waits on a seat, as the other calls see it."""

    owner: Owner
    thread: threading.Thread = field(default_factory=threading.current_thread)
    # By world, the roles that it needs, while only other seats can end its wait.
    blocked_by: Mapping[int, set[int]] | None = None
    replaced: bool = False
    deadlocked: bool = False
    has_left: bool = False


class Hub:
    """`casts` has the roles of each world, or just of the first if all are alike."""

    def __init__(
        self,
        worlds: ViewInternals,
        casts: Sequence[Sequence[Role]],
        autoreset: bool,
        seat_timeout: float | None,
    ) -> None:
        roles = casts[0]
        self.worlds, self.roles, self.seat_timeout = worlds, roles, seat_timeout
        self.clock = RunningClock(ticks_itself=seat_timeout is not None)
        self.driver, self._scope = worlds.driver, worlds.scope
        self.check_open = worlds.scope.check_open
        self._scope.noun = "world"
        self.critical = CriticalSection()
        agents = [frozenset(role.slots) for role in roles]
        self.seating = Seating([role.name for role in roles], agents, Ends.of(autoreset))
        self.barriers = [Barrier(self.seating) for _ in range(worlds.num_envs)]
        records = lay_out(roles)
        self.role_rows = [
            RoleRows(*each, self.barriers, remote=self.driver.remote)
            for each in zip(zip(*casts, strict=True), records, strict=True)
        ]
        self.rows_of = [each for each in self.role_rows for _ in each.role.slots]  # By slot.
        self._statuses = np.array([place for each in records for place in each.statuses()])

        self.seats: dict[int, Owner] = {}  # By role, those that are taken.
        self.owners: list[WeakSet[Owner]] = [WeakSet() for _ in roles]  # With their open views.
        self.departures: dict[int, str] = {}  # How each role that was given up was left.
        self.fallbacks: dict[int, Callable[[Batch], Any]] = {}
        self.fallbacks_at_work: set[int] = set()
        self.older_threads = WeakSet(threading.enumerate())
        self._waiters: list[Waiter] = []

        self.faults: dict[int, Fault] = {}  # Each world's latest.
        self.losses: dict[int, str] = {}  # By role: what its next wait must say has no row.
        self.arrivals = np.zeros(worlds.num_envs)  # When each world last answered.
        self.eager = False  # Whether somebody wants worlds before their worker has done them all.
        self.paused: Counter[int] = Counter()  # These worlds begin no step and no reset.
        self.restoring: dict[int, Callable[[Lineup], None]] = {}  # By world: takes its answer.

    @property
    def waits(self) -> list[Waiter]:
        return [waiter for waiter in self._waiters if not waiter.has_left]

    def add_waiter(self, waiter: Waiter) -> None:
        self._waiters = [*self.waits, waiter]

    def wake_others(self) -> None:
        me = threading.current_thread()
        if self.paused or any(waiter.thread is not me for waiter in self.waits):
            self.driver.wake()

    def wait(self, until: Callable[[], bool], timeout: float | None = None) -> Replies:
        """Wait until any world answers, and give the barriers what has come."""
        return self.driver.wait(
            self._scope, until, timeout=timeout, errors_together=True, deliver=self._on_replies
        )

    def flush(self) -> None:
        self.driver.flush(self._scope, self._scope.all)

    # Requests

    def advance(self, worlds: Iterable[int]) -> None:
        """Start whatever these worlds can do now, and let every waiter look again."""
        self._start(worlds)
        self.wake_others()

    def advance_all(self) -> None:
        self.advance(range(len(self.barriers)))

    def advance_after_actions(self, worlds: Iterable[int]) -> None:
        """Do as `advance` does, but wake nobody if only the workers' answers can follow."""
        if self._start(worlds) or not self.driver.remote:
            self.wake_others()

    def _start(self, worlds: Iterable[int]) -> bool:
        """Submit the steps and resets that are due. Return whether any episode is or was over."""
        steps: list[int] = []
        votes: dict[int, Vote] = {}
        any_over = False
        for world in set(worlds) - self.paused.keys() if self.paused else worlds:
            barrier = self.barriers[world]
            move = barrier.advance()
            if move is None:
                any_over |= barrier.over
            elif type(move) is Go:
                steps.append(world)
            elif isinstance(move, Restart):
                self._keep(world, move.last_rows)
                votes[world] = move.vote
        if steps or votes:
            self._submit(np.array(steps, np.int64), votes)
        return any_over or bool(votes)

    def _submit(self, steps: Array, votes: dict[int, Vote]) -> None:
        actions = tuple(column for each in self.role_rows for column in each.actions(steps))
        ids, resetting, seeds, options = steps, None, None, None
        if votes:
            ids = np.concatenate([steps, list(votes)])
            resetting = np.arange(len(ids)) >= len(steps)
            seeds = [vote.seed for vote in votes.values()]
            for world, vote in votes.items():
                if vote.seed is None:  # The pool may have one ready, which a fallback must follow.
                    self.barriers[world].seed = self.driver.states.next_seeds.get(world)
            options = [vote.options for vote in votes.values()]
            options = options if any(options) else None
        scope = self._scope
        self.driver.submit(
            scope, ids, Op.STEP, actions, resetting, seeds, options, scope.owner, self.eager
        )

    def _keep(self, world: int, last_rows: Mapping[int, LastRow]) -> None:
        for slot, last in last_rows.items():
            rows = self.rows_of[slot]
            last.record = rows.record(rows.row(world, slot), is_cut=last.reply in CUTS)
            if not len(self.barriers[world].held[slot]) % MOST_EPISODES_UNHEARD:
                self.losses[self.role_rows.index(rows)] = (
                    f"{self._name(world, {slot})} has taken part in {MOST_EPISODES_UNHEARD:,} "
                    f"episodes without being due. {NEVER_DUE}"
                )

    def drop_requests(self, role: int, world: int) -> None:
        """Tell those who wait for this role's replies from a world that they will not come."""
        barrier = self.barriers[world]
        if not self.seating.agents[role].isdisjoint(barrier.with_errors()):
            self._warn_of_unheard(self.faults[world], world)
        for wait in self.waits:
            if wait.owner.role == role and (own := wait.owner.slots.get(world)):
                wait.replaced |= not own.isdisjoint({*barrier.asked, *barrier.ready})

    def give(self, owner: Owner, world: int, slots: Slots) -> None:
        """Have these agents' replies go to `owner`, and to no other."""
        for other in self.owners[owner.role]:
            if other is not owner and world in other.slots:
                other.slots[world].difference_update(slots)
        owner.slots[world] |= slots

    # Replies

    def _on_replies(self, replies: Replies) -> None:
        with self.critical:
            if batch := replies.batch:
                self.arrivals[batch.ids] = self.driver.states.answered_at[batch.ids]
                self._deliver(batch)
                self.advance(batch.ids.tolist())
            if replies.faults:
                self._deliver_errors(replies.faults)

    def _deliver(self, batch: Batch) -> None:
        if count_nonzero(batch.interrupted):
            lost = batch.interrupted & ~np.isin(batch.ids, list(self.restoring))
            for world in batch.ids[lost].tolist():
                self.barriers[world].interrupt()
            batch = batch[~lost]
            if not len(batch):
                return
        data, pickled = columns_of(batch)[0], iter(columns_of(batch)[1:])
        for role_rows in self.role_rows:
            role_rows.store(batch.ids, data, pickled, infos_of(batch))
        status = data.take(self._statuses, 1)
        for world, flags, over in zip(batch.ids.tolist(), status, batch.done.tolist(), strict=True):
            lineup = _lineup(flags.tobytes())
            if world in self.restoring:
                self.restoring.pop(world)(lineup)
            elif too_late := self.barriers[world].arrive(lineup, over):
                # All seats are told, since that of the agent may never wait again.
                self.losses |= dict.fromkeys(
                    self.seating.taken,
                    f"the env paid {self._name(world, too_late)}, or brought it back, after its "
                    "last row. Without autoreset that row comes at once, so this is not supported. "
                    "With autoreset=True, collect() or evaluate() it waits for the episode's end.",
                )

    def _deliver_errors(self, faults: dict[int, Fault]) -> None:
        self.faults |= faults
        seated = self.seating.agents_of(self.seating.taken)
        heard = {fault for world, fault in faults.items() if self.barriers[world].fail() & seated}
        for world, fault in faults.items():
            if not self.restoring.pop(world, None) and fault not in heard:
                self._warn_of_unheard(fault, world)
        self.advance(faults)

    def _warn_of_unheard(self, fault: Fault, world: int) -> None:
        """Make a warning of an error that no seat is left to get."""
        if message := fault.as_warning(WAS_REPLACED):
            self.driver.notices.warn([world], message)

    def _name(self, world: int, slots: Slots) -> str:
        role = self.rows_of[slot := min(slots)].role
        return f"agent {role.agents[slot - role.slots.start]!r} of world {world}"


@lru_cache(maxsize=1024)
def _lineup(status: bytes) -> Lineup:
    def having(flag: int) -> frozenset[int]:
        return frozenset(slot for slot, flags in enumerate(status) if flags & flag)

    ended = Status.TERMINATED | Status.TRUNCATED
    return Lineup(*map(having, map(int, (Status.DUE, ended, Status.UNMOVED, Status.PAID_LATE))))
