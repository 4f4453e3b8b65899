"""Between the ledger and the workers: its outcomes become requests, and their replies its events.

All of it runs in the critical section.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from stepwell._errors import warn
from stepwell._pool.calls import Function, PendingCall
from stepwell._pool.faults import Loss
from stepwell._pool.ledger import Cut, Ledger, Outcome, Send
from stepwell._pool.notices import Notices
from stepwell._pool.supervisor import Supervisor
from stepwell._transport.board import Board, Frame
from stepwell._transport.messages import (
    Answered,
    Call,
    Called,
    Description,
    Failed,
    Failure,
    Notice,
    Op,
    Open,
    Reply,
    Request,
    Spilled,
    Work,
)
from stepwell._transport.pickling import Sealed
from stepwell._transport.spaces import count_nonzero


class Dispatch:
    def __init__(
        self,
        supervisor: Supervisor,
        board: Board,
        ledger: Ledger,
        description: Sealed[Description],
        *,
        restart: bool,
    ) -> None:
        self.notices = Notices(supervisor.critical)
        # A worker can die half-way through writing a row, so the board is no safe place for these.
        self.last_good: Frame | None = None
        if restart:
            count = supervisor.blocks.num_envs
            self.last_good = Frame(
                lambda shape, dtype: np.zeros((count, *shape), dtype),
                board.observation_layout,
                "last good",
            )
        self._supervisor, self._blocks = supervisor, supervisor.blocks
        self._board, self._ledger, self._description = board, ledger, description
        self._calls: dict[int, PendingCall] = {}  # By ticket.

    # To the workers

    def carry_out(
        self, outcomes: list[Outcome], eager: bool, objects: dict[int, Sealed[Any]]
    ) -> None:
        for outcome in outcomes:
            if isinstance(outcome, Send):
                self._send(outcome, eager, objects)
            elif isinstance(outcome, Cut):
                assert self.last_good is not None
                frame = self._board.final if outcome.autoreset else self._board.now
                frame.copy_observations_from(self.last_good, np.array([outcome.row]))
                frame.infos.sizes[outcome.row] = 0
            else:
                self.notices.add(outcome.rows, partial(warn, outcome.message))

    def _send(self, send: Send, eager: bool, objects: dict[int, Sealed[Any]]) -> None:
        is_reset = send.op is Op.RESET
        attachments = self._ledger.options if is_reset else objects
        for worker, rows in self._blocks.split(send.rows):
            block = self._blocks.ranges[worker]
            own = rows or range(len(block))
            seeds, attached = {}, {}
            if is_reset:
                given = self._ledger.seeds[block.start : block.stop]
                seeds = {row: given[row] for row in own if given[row] is not None}
            if attachments:
                attached = {r: attachments[block[r]] for r in own if block[r] in attachments}
            work = Work(send.ticket, send.op, eager, rows, seeds, attached)
            self._supervisor.post(worker, work, self)

    def post_call(
        self,
        call: PendingCall,
        rows: list[int],
        functions: Sequence[Function],
        sets: str | None,
        on_worker: bool = False,
    ) -> None:
        ticket = next(self._ledger.numbers)
        for row, function in zip(rows, functions, strict=True):
            worker, local = self._blocks.locate(row)
            request = call.requests.setdefault(worker, Call(ticket, {}, sets, on_worker))
            request.functions[local] = function
        for worker, request in call.requests.items():
            # It stays pending if its wait is left, so that a `set_attr` is still remembered.
            self._calls[ticket] = call
            self._supervisor.post(worker, request, self)

    # From them, as the supervisor's listener

    def introduction(self) -> Request:
        return Open(self._description, build=False)

    def awaits(self, worker: int) -> bool:
        block = self._blocks.ranges[worker]
        owes_rows = count_nonzero(self._ledger.unanswered(slice(block.start, block.stop)))
        return bool(owes_rows) or any(worker in call.requests for call in self._calls.values())

    def on_reply(self, worker: int, reply: Reply) -> None:
        block = self._blocks.ranges[worker]
        if type(reply) is Spilled:
            self._board.blob_column(reply.column).spilled[block[reply.row]] = reply.blob
        elif type(reply) is Answered:
            self._ledger.on_answered(block[reply.row], reply.ticket)
        elif type(reply) is Failed:
            rows = [block[row] for row in reply.rows]
            self.carry_out(self._ledger.on_failed(rows, reply.ticket, reply.failure), False, {})
        elif type(reply) is Called:
            self._on_called(worker, reply)
        elif type(reply) is Notice:
            self.notices.add(block if reply.row is None else [block[reply.row]], reply.issue)

    def on_loss(self, loss: Loss) -> None:
        fault = loss.fault()
        for ticket, call in list(self._calls.items()):
            if loss.worker in call.requests:
                rows = call.requests[loss.worker].functions
                call.faults |= {loss.rows[row]: fault for row in rows}
                self._strike_off(ticket, loss.worker)
        self.carry_out(self._ledger.on_loss(loss, fault), False, {})

    def _on_called(self, worker: int, reply: Called) -> None:
        call = self._calls[reply.ticket]
        request = call.requests[worker]
        for row, result in reply.results.items():
            call.results[self._blocks.ranges[worker][row]] = result
            if request.sets is not None and not isinstance(result, Failure):
                self._supervisor.remember(worker, row, request.sets, request.functions[row])
        self._strike_off(reply.ticket, worker)

    def _strike_off(self, ticket: int, worker: int) -> None:
        requests = self._calls[ticket].requests
        del requests[worker]
        if not requests:
            del self._calls[ticket]
