"""Requests out and replies in, for a pool and all its views.

Every method here runs within a `Turn`.
"""

import math
from collections.abc import Sequence
from itertools import repeat
from time import monotonic
from typing import Any, TypeAlias

import numpy as np

from stepwell._batch import Batch
from stepwell._errors import UsageError, name_envs
from stepwell._pool.calls import Calls
from stepwell._pool.crew import Crew
from stepwell._pool.faults import Loss
from stepwell._pool.harvest import Harvester, Kind
from stepwell._pool.ledger import Ledger
from stepwell._pool.recovery import Recovery
from stepwell._pool.rows import Part, Rows, Scope
from stepwell._pool.turn import Turn
from stepwell._seeding import derive_seed
from stepwell._transport.board import Board
from stepwell._transport.messages import (
    Answered,
    Assignment,
    Called,
    Description,
    Failed,
    Open,
    Reply,
    Request,
    Reset,
    Spilled,
    Step,
)
from stepwell._transport.pickling import Sealed
from stepwell._transport.spaces import Array, count_nonzero

# The fixed-size columns, and the other leaves row by row.
Actions: TypeAlias = tuple[Sequence[Array], Sequence[Sealed[list[Any]]] | None]


class Exchange:
    def __init__(
        self,
        crew: Crew,
        board: Board,
        assignments: Sequence[Assignment],
        description: Sealed[Description],
        first_seeds: Sequence[int | None],
        *,
        restart: bool,
    ) -> None:
        crew.listener = self
        self.crew, self.board = crew, board
        self.ledger = Ledger(board.answered)
        self.harvester = Harvester(board, self.ledger, keeps_last_good=restart)
        self.recovery = Recovery(crew, board, self.ledger, self.harvester, restart=restart)
        self.calls = Calls(crew, self.recovery)
        self._assignments, self._description = list(assignments), description
        self._first_seeds = {row: seed for row, seed in enumerate(first_seeds) if seed is not None}

    # Requests

    def post_step(
        self, rows: Rows, owner: int, actions: Actions, autoreset: bool, eager: bool
    ) -> None:
        ticket = self.ledger.post_step(rows.index, rows.ids, owner)
        self.harvester.kinds[rows.index] = not autoreset
        self._send_steps(rows, rows, actions, ticket, eager, autoreset, {})

    def post_steps_and_resets(
        self,
        rows: Rows,
        owner: int,
        acting: Rows,
        actions: Actions,
        resetting: Array,
        seeds: Sequence[int] | None,
        eager: bool,
    ) -> None:
        """Step `rows` with no autoreset, but reset those of the mask `resetting`.

        Those are idle or ended. `actions` are for `acting`, which may leave them out.
        """
        ticket = self.ledger.post_step(rows.index, rows.ids, owner, resetting)
        self.harvester.kinds[rows.index] = Kind.STEP
        numbers, recovery = rows.numbers[resetting], self.recovery
        self.harvester.expect_reset(numbers)
        unseeded = Reset(ticket, None, eager, {}, None)
        resets: dict[int, dict[int, int | None]] = {}
        for row, seed in zip(numbers.tolist(), seeds or repeat(None), strict=False):
            worker, local = self.crew.blocks.locate(row)
            recovery.latest_resets[row] = (
                unseeded if seed is None else Reset(ticket, None, eager, {local: seed}, None)
            )
            if row not in recovery.lost:  # Recovery answers for those.
                resets.setdefault(worker, {})[local] = seed
        self._send_steps(rows, acting, actions, ticket, eager, False, resets)

    def _send_steps(
        self,
        rows: Rows,
        acting: Rows,
        actions: Actions,
        ticket: int,
        eager: bool,
        autoreset: bool,
        resets: dict[int, dict[int, int | None]],
    ) -> None:
        (arrays, objects), parts = actions, rows.parts
        for place, target in enumerate(self.board.actions):
            target[acting.index] = arrays[place]
        if self.recovery.lost:
            parts = self._without(rows, self.recovery.intercept_steps(rows))
        by_worker = {} if objects is None else self._by_worker(acting, objects)
        for worker, local in parts:
            step = Step(ticket, local, eager, autoreset, by_worker.get(worker), resets.get(worker))
            self.crew.post(worker, step)

    def post_reset(
        self,
        rows: Rows,
        owner: int,
        seeds: Sequence[int | None],
        options: Sealed[dict[str, Any]] | None,
        eager: bool,
    ) -> None:
        ledger, recovery, parts = self.ledger, self.recovery, rows.parts
        replacements, earlier_states = ledger.replacements, ledger.states[rows.index].copy()
        ticket = ledger.post_reset(rows.index, owner)
        self.harvester.expect_reset(rows.index)
        if recovery.has_victims(earlier_states):
            parts = self._without(rows, recovery.intercept_resets(rows, earlier_states))
        if self._first_seeds:
            firsts = [self._first_seeds.pop(row, None) for row in rows.numbers.tolist()]
            seeds = [a if a is not None else b for a, b in zip(seeds, firsts, strict=True)]
        by_worker = self._by_worker(rows, seeds)
        for worker, local in parts:
            request = Reset(ticket, local, eager, by_worker.get(worker, {}), options)
            block = self.crew.blocks.ranges[worker]
            for row in local or range(len(block)):
                recovery.latest_resets[block[row]] = request
            self.crew.post(worker, request)
        if ledger.replacements != replacements:
            self.crew.switchboard.wake_all()

    def _without(self, rows: Rows, answered: set[int]) -> list[Part]:
        return self.crew.blocks.split([r for r in rows.numbers.tolist() if r not in answered])

    def _by_worker(self, rows: Rows, values: Sequence[Any]) -> dict[int, dict[int, Any]]:
        """Values by worker and by its own row, leaving out None."""
        shares: dict[int, dict[int, Any]] = {}
        for row, value in zip(rows.numbers.tolist(), values, strict=True):
            if value is not None:
                worker, local = self.crew.blocks.locate(row)
                shares.setdefault(worker, {})[local] = value
        return shares

    def flush(self, turn: Turn, scope: Scope, rows: Rows) -> None:
        """Wait until the workers of `rows` have been given all their requests."""
        backlogged = self.crew.switchboard.backlogged
        if backlogged:

            def unfinished() -> bool:
                scope.check_open()
                return any(worker in backlogged for worker, _ in rows.parts)

            self.crew.wait(turn, unfinished, scope.awaiting(rows.numbers.tolist))
        if self.crew.notices:
            self.crew.issue_notices()

    # Replies

    def await_rows(self, turn: Turn, scope: Scope, rows: Rows, owner: int) -> Batch:
        """Wait for the rows that one call has posted as `owner`, and take them."""
        ledger, recovery, index = self.ledger, self.recovery, rows.index
        replacements = ledger.replacements

        def lacking() -> int:
            if scope.closed or ledger.replacements != replacements:
                scope.check_open()
                _check_not_replaced(rows.ids[~ledger.in_flight(index, owner)])
            if recovery.errors and recovery.is_overdue(owner):
                return 0
            return count_nonzero(ledger.unanswered(index))

        def missing() -> Any:
            return rows.numbers[ledger.unanswered(index)].tolist()

        try:
            self.crew.wait(turn, lacking, scope.awaiting(missing))
            return self._take(turn, scope, rows, owner)
        except BaseException:
            ledger.hand_over(owner, scope.owner)
            raise

    def receive(self, turn: Turn, scope: Scope, most: int | None, timeout: float | None) -> Batch:
        ledger, recovery, index, owner = self.ledger, self.recovery, scope.all.index, scope.owner
        if scope.receiving:
            raise UsageError("another thread is in recv() already. Give each thread its own view.")
        mine = ledger.in_flight(index, owner)
        in_flight, replacements = count_nonzero(mine), ledger.replacements
        if not in_flight and timeout is None:
            raise UsageError(
                "recv() could never return: nothing is in flight. "
                "Call send() or async_reset() first."
            )
        wanted = in_flight if most is None else min(most, in_flight)
        ready = mine

        def lacking() -> int:
            nonlocal ready
            if scope.closed or ledger.replacements != replacements:
                scope.check_open()
                if count_nonzero(still_mine := ledger.in_flight(index, owner)) < wanted:
                    _check_not_replaced(np.flatnonzero(mine & ~still_mine))
            ready = ledger.ready(index, owner)
            if recovery.errors and recovery.is_overdue(owner):
                return 0
            return max(wanted - count_nonzero(ready), 0)

        def missing() -> Any:
            waiting = ledger.in_flight(index, owner) & ledger.unanswered(index)
            return scope.all.numbers[waiting].tolist()

        scope.receiving = True
        try:
            deadline = math.inf if timeout is None else monotonic() + timeout
            self.crew.wait(turn, lacking, scope.awaiting(missing), deadline, always_listens=True)
        finally:
            scope.receiving = False
        ids = ready.nonzero()[0]
        if len(ids) > wanted:
            ages = self.board.answered_at[scope.all.numbers[ids]]
            ids = ids[ages.argsort(kind="stable")[:wanted]]
            ids.sort()
        return self._take(turn, scope, scope.unchecked(ids), owner)

    def _take(self, turn: Turn, scope: Scope, rows: Rows, owner: int) -> Batch:
        recovery = self.recovery
        if self.crew.notices:
            self.crew.issue_notices()
        if recovery.errors and (error := recovery.take_error(owner, scope)):
            raise error
        batch = self.harvester.take(turn, rows)
        if recovery.strikes:
            recovery.forgive(rows, batch.episode_lengths, batch.interrupted)
        return batch

    # As the crew's listener

    def introduction(self, worker: int) -> Sequence[Request]:
        setters = {row: dict(named) for row, named in self.calls.setters[worker].items()}
        seed = self._assignments[worker].seed
        # With its predecessor's seed, it would draw the same global numbers again.
        seed = None if seed is None else derive_seed(seed, "successor")
        self._assignments[worker] = assignment = self._assignments[worker]._replace(
            seed=seed, setters=setters
        )
        return [assignment, Open(self._description, build=False)]

    def on_reply(self, worker: int, reply: Reply) -> None:
        block = self.crew.blocks.ranges[worker]
        if type(reply) is Spilled:
            parcels = next(each for each in self.board.parcels if each.name == reply.parcels)
            parcels.spilled[block[reply.row]] = reply.blob
        elif type(reply) is Answered:
            self.ledger.answer(block[reply.row], reply.ticket)
        elif type(reply) is Failed:
            self.recovery.on_failed(worker, reply)
        elif type(reply) is Called:
            self.calls.on_called(worker, reply)

    def on_loss(self, loss: Loss) -> None:
        fault = loss.fault()
        self.calls.on_loss(loss, fault)
        self.recovery.on_loss(loss, fault)

    def on_close(self) -> None:
        self.ledger.answered = self.ledger.answered.copy()
        self.board.release()

    def awaits(self, worker: int) -> bool:
        block = self.crew.blocks.ranges[worker]
        unanswered = self.ledger.unanswered(slice(block.start, block.stop))
        return bool(count_nonzero(unanswered)) or self.calls.awaits(worker)


def _check_not_replaced(ids: Array) -> None:
    if len(ids):
        raise UsageError(
            f"another thread reset {name_envs(ids)} while this one waited for the reply. "
            "The other rows of this call can be had from recv()."
        )
