"""Requests out and replies in, for a pool and all its views.

Every method here runs within a `Turn`.
"""

import math
from collections.abc import Sequence
from time import monotonic
from typing import Any

import numpy as np

from stepwell._batch import Batch
from stepwell._errors import UsageError, name_envs
from stepwell._pool.calls import Calls
from stepwell._pool.crew import Crew
from stepwell._pool.faults import Loss
from stepwell._pool.harvest import Harvester
from stepwell._pool.ledger import Ledger
from stepwell._pool.recovery import Recovery
from stepwell._pool.rows import Part, Rows, Scope
from stepwell._pool.turn import Turn
from stepwell._seeding import derive_seed
from stepwell._transport.board import Board
from stepwell._transport.messages import (
    Answered,
    Called,
    Description,
    Failed,
    Hire,
    Open,
    Reply,
    Request,
    Reset,
    Spilled,
    Step,
)
from stepwell._transport.pickling import Sealed
from stepwell._transport.spaces import Array


class Exchange:
    def __init__(
        self,
        crew: Crew,
        board: Board,
        hires: Sequence[Hire],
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
        self._hires, self._description = list(hires), description
        self._first_seeds = {row: seed for row, seed in enumerate(first_seeds) if seed is not None}

    # Requests

    def post_step(
        self,
        rows: Rows,
        owner: int,
        arrays: Sequence[Array],
        objects: Sequence[Sealed[list[Any]]] | None,
        autoreset: bool,
        eager: bool,
        resets_ended: bool = False,
    ) -> None:
        """`arrays` are the actions' fixed-size columns, and `objects` the rest, row by row.

        With `resets_ended`, an env that has ended is reset, in the same message as the steps.
        """
        index, parts = rows.index, rows.parts
        ended = self.ledger.ended(index) if resets_ended else None
        ticket = self.ledger.post_step(index, rows.ids, owner, ended)
        for target, column in zip(self.board.actions, arrays, strict=False):
            target[index] = column
        self.harvester.kinds[index] = not autoreset
        resets = {} if ended is None else self._expect_resets(rows.numbers[ended], ticket)
        if self.recovery.lost:
            parts = self._without(rows, self.recovery.intercept_steps(rows))
        by_worker = None if objects is None else self._by_worker(rows, objects)
        for worker, local in parts:
            own_objects = None if by_worker is None else by_worker[worker]
            step = Step(ticket, local, eager, autoreset, own_objects, resets.get(worker, ()))
            self.crew.post(worker, step)

    def _expect_resets(self, numbers: Array, ticket: int) -> dict[int, list[int]]:
        """Note that these rows of a step are resets, and return each worker's own.

        Lost envs are left out: recovery answers for those.
        """
        shares: dict[int, list[int]] = {}
        if len(numbers):
            self.harvester.expect_reset(numbers)
            request = Reset(ticket, None, False, {}, None)
            for row in sorted(numbers.tolist()):
                self.recovery.latest_resets[row] = request
                if row not in self.recovery.lost:
                    worker, local = self.crew.blocks.locate(row)
                    shares.setdefault(worker, []).append(local)
        return shares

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

            def done() -> bool:
                scope.check_open()
                return not any(worker in backlogged for worker, _ in rows.parts)

            if not done():
                self.crew.wait(turn, done, scope.awaiting(rows.numbers.tolist))
        if self.crew.notices:
            self.crew.issue_notices()

    # Replies

    def await_rows(self, turn: Turn, scope: Scope, rows: Rows, owner: int) -> Batch:
        """Wait for the rows that one call has posted as `owner`, and take them."""
        ledger, recovery, index = self.ledger, self.recovery, rows.index
        replacements = ledger.replacements

        def done() -> bool:
            if scope.closed or ledger.replacements != replacements:
                scope.check_open()
                _check_not_replaced(rows.ids[~ledger.in_flight(index, owner)])
            if not np.count_nonzero(ledger.unanswered(index)):
                return True
            return bool(recovery.errors) and recovery.is_overdue(owner)

        def missing() -> Any:
            return rows.numbers[ledger.unanswered(index)].tolist()

        try:
            if not done():
                self.crew.wait(turn, done, scope.awaiting(missing))
            return self._take(turn, scope, rows, owner)
        except BaseException:
            ledger.hand_over(owner, scope.owner)
            raise

    def receive(self, turn: Turn, scope: Scope, most: int | None, timeout: float | None) -> Batch:
        ledger, recovery, index, owner = self.ledger, self.recovery, scope.all.index, scope.owner
        if scope.receiving:
            raise UsageError("another thread is in recv() already. Give each thread its own view.")
        mine = ledger.in_flight(index, owner)
        in_flight, replacements = int(np.count_nonzero(mine)), ledger.replacements
        if not in_flight and timeout is None:
            raise UsageError(
                "recv() could never return: nothing is in flight. "
                "Call send() or async_reset() first."
            )
        wanted = in_flight if most is None else min(most, in_flight)

        def done() -> bool:
            if scope.closed or ledger.replacements != replacements:
                scope.check_open()
                if np.count_nonzero(still_mine := ledger.in_flight(index, owner)) < wanted:
                    _check_not_replaced(np.flatnonzero(mine & ~still_mine))
            if np.count_nonzero(ledger.ready(index, owner)) >= wanted:
                return True
            return bool(recovery.errors) and recovery.is_overdue(owner)

        def missing() -> Any:
            waiting = ledger.in_flight(index, owner) & ledger.unanswered(index)
            return scope.all.numbers[waiting].tolist()

        scope.receiving = True
        try:
            # Listen even if enough is ready, or quick envs would keep a fault from being heard.
            deadline = math.inf if timeout is None else monotonic() + timeout
            self.crew.wait(turn, done, scope.awaiting(missing), deadline, 0 if done() else 0.002)
        finally:
            scope.receiving = False
        ids = ledger.ready(index, owner).nonzero()[0]
        if len(ids) > wanted:
            ages = self.board.answered_at[scope.all.numbers[ids]]
            ids = ids[ages.argsort(kind="stable")[:wanted]]
            ids.sort()
        return self._take(turn, scope, scope.to_take(ids), owner)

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
        seed = self._hires[worker].seed
        # With its predecessor's seed, it would draw the same global numbers again.
        seed = None if seed is None else derive_seed(seed, "successor")
        self._hires[worker] = hire = self._hires[worker]._replace(seed=seed, setters=setters)
        return [hire, Open(self._description, build=False)]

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
        return bool(np.count_nonzero(unanswered)) or self.calls.awaits(worker)


def _check_not_replaced(ids: Array) -> None:
    if len(ids):
        raise UsageError(
            f"another thread reset {name_envs(ids)} while this one waited for the reply. "
            "The other rows of this call can be had from recv()."
        )
