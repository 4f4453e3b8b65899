"""Joins the barriers to the pool that runs the worlds. Every method runs within a `Turn`."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from stepwell._agents.barrier import Barrier, Go, Restart, Seating, Slots
from stepwell._agents.cast import Role
from stepwell._agents.records import Status, lay_out
from stepwell._agents.role_rows import RoleRows
from stepwell._batch import Batch
from stepwell._pool.faults import Fault
from stepwell._pool.pool import Pool
from stepwell._pool.turn import Turn
from stepwell._transport.pickling import seal
from stepwell._transport.spaces import count_nonzero

if TYPE_CHECKING:
    from stepwell._agents.waiting import Wait


class Hub:
    def __init__(
        self, core: Pool, roles: Sequence[Role], autoreset: bool, seat_timeout: float | None
    ) -> None:
        self.core, self.roles, self.seat_timeout = core, roles, seat_timeout
        self.crew = core._crew
        self.seating = Seating([frozenset(role.slots) for role in roles], autoreset)
        self.barriers = [Barrier(self.seating) for _ in range(core.num_envs)]
        records, remote = lay_out(roles), self.crew.backend.remote
        self.role_rows = [
            RoleRows(*each, core.num_envs, remote=remote)
            for each in zip(roles, records, strict=True)
        ]
        self._statuses = np.array([place for each in records for place in each.statuses()])
        self.fallbacks: dict[int, Callable[[Batch], Any]] = {}
        self.fallbacks_at_work: set[int] = set()
        self.departures: dict[int, str] = {}  # How each role that was given up was left.
        self.faults: dict[int, Fault] = {}  # Each world's latest.
        self.arrivals = np.zeros(core.num_envs)  # When each world last answered.
        self.waits: list[Wait] = []
        self.eager = False  # Whether somebody wants worlds before their worker has done them all.
        self._exchange, self._scope = core._exchange, core._scope

    def advance(self, worlds: Iterable[int]) -> None:
        """Start whatever these worlds can do now, and let every waiter look again."""
        self._start(worlds)
        self.crew.switchboard.wake_all()

    def advance_after_actions(self, worlds: Iterable[int]) -> None:
        """As `advance`, but waiters sleep on if all that can follow is the workers' answers."""
        has_lost_workers = bool(self._exchange.recovery.lost)
        if self._start(worlds) or has_lost_workers:
            self.crew.switchboard.wake_all()

    def _start(self, worlds: Iterable[int]) -> bool:
        """Post the steps and resets that are due. Return whether any episode is or was over."""
        steps: list[int] = []
        any_over = False
        restarts: dict[Any, dict[int, int | None]] = {}  # Seeds by world, by options.
        for world in worlds:
            barrier = self.barriers[world]
            move = barrier.advance()
            if move is None:
                any_over |= barrier.over
            elif type(move) is Go:
                steps.append(world)
            elif isinstance(move, Restart):
                self._hold(world, move.last_rows)
                restarts.setdefault(move.vote.options, {})[world] = move.vote.seed
        if steps:
            self._post_steps(steps)
        for options, seeds in restarts.items():
            rows = self._scope.select(list(seeds))
            self._exchange.post_reset(
                rows, self._scope.owner, [*seeds.values()], options, self.eager
            )
        return any_over or bool(restarts)

    def flush(self, turn: Turn) -> None:
        self._exchange.flush(turn, self._scope, self._scope.all)

    def reseat(self) -> None:
        self.advance(range(len(self.barriers)))

    def _hold(self, world: int, slots: Slots) -> None:
        for role_rows in self.role_rows:
            if rows := [
                role_rows.row(world, slot) for slot in slots if slot in role_rows.role.slots
            ]:
                role_rows.hold(rows)

    def _post_steps(self, worlds: list[int]) -> None:
        rows = self._scope.select(worlds)
        columns = [
            column for role_rows in self.role_rows for column in role_rows.actions(rows.numbers)
        ]
        arrays = [column for column in columns if column.dtype.kind != "O"]
        objects = None
        if pickled := [column for column in columns if column.dtype.kind == "O"]:
            remote = self.crew.backend.remote
            objects = [
                seal([*row], "an action", remote=remote) for row in zip(*pickled, strict=True)
            ]
        self._exchange.post_step(rows, self._scope.owner, (arrays, objects), False, self.eager)

    def gather(self, turn: Turn) -> None:
        """Bring in what the workers have finished."""
        ledger, recovery = self._exchange.ledger, self._exchange.recovery
        ready = ledger.ready(self._scope.all.index, self._scope.owner)
        if recovery.errors:
            ready[list(recovery.errors)] = False
        if len(worlds := ready.nonzero()[0]):
            rows = self._scope.unchecked(worlds)
            batch = self._exchange.harvester.take(turn, rows)
            if recovery.strikes:
                recovery.forgive(rows, batch.episode_lengths, batch.interrupted)
            self.arrivals[worlds] = self._exchange.board.answered_at[worlds]
            self._deliver(batch)
            self.advance(worlds.tolist())
        # An error waits a little for its fellows, to be raised together with them.
        if recovery.errors:
            is_alone = not ledger.unanswered(self._scope.all.index).any()
            if is_alone or recovery.is_overdue(self._scope.owner):
                self._deliver_errors()

    def _deliver(self, batch: Batch) -> None:
        if count_nonzero(batch.interrupted):
            for world in batch.ids[batch.interrupted].tolist():
                self.barriers[world].interrupt()
            batch = batch[~batch.interrupted]
            if not len(batch):
                return
        data, pickled = batch._columns[0], iter(batch._columns[1:])
        for role_rows in self.role_rows:
            role_rows.store(batch.ids, data, pickled, batch._infos)
        status = data.take(self._statuses, 1)
        for world, flags, over in zip(batch.ids.tolist(), status, batch.done.tolist(), strict=True):
            self.barriers[world].arrive(*_due_and_ended(flags.tobytes()), over)

    def _deliver_errors(self) -> None:
        errors = self._exchange.recovery.errors
        faults = {world: errors.pop(world) for world in list(errors)}
        self._exchange.ledger.take_errors(np.array(list(faults)))
        self.faults |= faults
        seated = self.seating.agents_of(self.seating.taken)
        heard = {fault for world, fault in faults.items() if self.barriers[world].fail() & seated}
        for fault in faults.values():
            if fault not in heard:
                self.warn_of_replaced(fault)
        self.advance(faults)

    def lost_with(self, faults: Iterable[Fault]) -> dict[int, Fault]:
        """The worlds that went with their worker in these faults, whatever they answered last."""
        causes = set(faults)
        return {world: f for world, f in self._exchange.recovery.lost.items() if f in causes}

    def warn_of_replaced(self, fault: Fault) -> None:
        self._exchange.recovery.warn_of_replaced(fault)


@lru_cache(maxsize=1024)
def _due_and_ended(status: bytes) -> tuple[frozenset[int], frozenset[int]]:
    def having(flag: int) -> frozenset[int]:
        return frozenset(slot for slot, flags in enumerate(status) if flags & flag)

    return having(int(Status.DUE)), having(int(Status.TERMINATED | Status.TRUNCATED))
