"""Turns the ledger's effects into requests to workers, and their replies into its events.

All of it runs in the critical section.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from stepwell._pool.calls import Function, PendingCall, PendingCalls
from stepwell._pool.faults import NAN_IS_TOLD_ONCE, Fault, Loss
from stepwell._pool.ledger import Cut, Effect, Ledger, Send, Warn
from stepwell._pool.notices import Notices
from stepwell._pool.rows import Rows, Scope
from stepwell._pool.supervisor import Supervisor
from stepwell._transport.board import Board, BoardRow, Frame
from stepwell._transport.history import History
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
    Query,
    Reply,
    Request,
    Spilled,
    Work,
)
from stepwell._transport.results import Results
from stepwell._values.pickling import Sealed
from stepwell._values.spaces import Array, count_nonzero

Objects = Mapping[int, Sealed[Any]]  # The pickled leaves of each row's action.


class RecoveryHooks(Protocol):
    """What a pool with a journal adds. The core can be read as if there were none."""

    replays: bool  # Without it, the journal is only kept.
    aside: dict[int, int]  # The envs that are being replayed, whose rows are on `spare` meanwhile.
    spare: Board

    def on_send(self, send: Send, objects: Objects) -> Send:
        """Enter a request in the journal. Return the part of it that can be sent now."""

    def holds(self, worker: int, query: Query) -> bool:
        """Return whether a query has to wait for a replay, after which it is sent."""

    def on_reply(self, worker: int, reply: Reply) -> Reply | None:
        """Return what is left of a reply for the dispatch to handle."""

    def on_loss(self, loss: Loss) -> None:
        """Handle a lost worker in the dispatch's place."""

    def forget(self, rows: Sequence[int]) -> None:
        """Note that the journal cannot tell what has become of these envs."""

    def start_from(self, rows: Sequence[int], states: Sequence[bytes]) -> None:
        """Note that these envs, which the journal had to forget, now stand in these states."""

    def keep_up(self) -> None:
        """Ask for the checkpoints that are due. Every wait calls it, without the lock."""

    def recipes(self, rows: list[int]) -> list[History]:
        """Return the histories that lead to where these idle or ended envs stand."""


class Dispatch:
    def __init__(
        self,
        supervisor: Supervisor,
        board: Board,
        ledger: Ledger,
        description: Sealed[Description],
        keeps_last_good: bool,
    ) -> None:
        self.supervisor, self.board, self.ledger = supervisor, board, ledger
        self.recovery: RecoveryHooks | None = None
        self.notices = Notices(supervisor.critical)
        # A worker can die half-way through writing a row, so the board is no safe place for these.
        self.last_good: Frame | None = None
        if keeps_last_good:
            count = supervisor.blocks.num_envs
            self.last_good = Frame(
                lambda shape, dtype: np.zeros((count, *shape), dtype),
                board.observation_layout,
                "last good",
            )
        self._blocks, self._description = supervisor.blocks, description
        self.calls = PendingCalls(supervisor.blocks)
        self._has_warned_of_nan = False

    # Steps, resets and restores

    def write_actions(self, rows: Rows, columns: Sequence[Array]) -> None:
        if self.recovery and self.recovery.aside:
            for place, row in enumerate(rows.numbers.tolist()):
                for target, column in zip(self.board_of(row).actions, columns, strict=True):
                    target[row] = column[place]
        else:
            for target, column in zip(self.board.actions, columns, strict=True):
                target[rows.index] = column

    def carry_out(
        self, effects: list[Effect], eager: bool = False, objects: Objects | None = None
    ) -> None:
        for effect in effects:
            if isinstance(effect, Send):
                self._send(effect, eager, objects or {})
            elif isinstance(effect, Cut):
                assert self.last_good is not None
                frame = self.board.final if effect.autoreset else self.board.now
                frame.copy_observations_from(self.last_good, np.array([effect.row]))
                frame.infos.sizes[effect.row] = 0
            else:
                self.notices.warn(*effect)

    def _send(self, send: Send, eager: bool, objects: Objects) -> None:
        if send.op is Op.RESTORE:
            for row in np.arange(self._blocks.num_envs)[send.rows].tolist():
                self.ledger.options[row].open().hand_over_setters(self.supervisor.setters(row))
        if self.recovery:
            send = self.recovery.on_send(send, objects)
        is_reset = not send.op.is_step
        attachments = self.ledger.options if is_reset else objects
        for worker, rows in self._blocks.split(send.rows):
            block = self._blocks.ranges[worker]
            own = rows or range(len(block))
            seeds, attached = {}, {}
            if is_reset:
                given = self.ledger.seeds[block.start : block.stop]
                seeds = {row: given[row] for row in own if given[row] is not None}
            if attachments:
                attached = {r: attachments[block[r]] for r in own if block[r] in attachments}
            self.post(worker, Work(send.ticket, send.op, eager, rows, seeds, attached))

    def post(self, worker: int, request: Request) -> None:
        self.supervisor.post(worker, request, self)

    def board_of(self, row: int) -> Board:
        recovery = self.recovery
        return recovery.spare if recovery and row in recovery.aside else self.board

    def last_row(self, row: int) -> tuple[BoardRow, Results, dict[str, Function]]:
        """Return what an env that is idle or ended last gave, and what `set_attr` gave it."""
        board = self.board_of(row)
        ends = bool(board.terminated[row]), bool(board.truncated[row])
        results = self.ledger.last_reply(row, board.rewards[row].copy(), *ends)
        final = board.final.read_row(row) if results.done and results.first else None
        last = BoardRow(board.now.read_row(row), final, *results[:3])
        return last, results, dict(self.supervisor.setters(row))

    def on_unreadable(self, row: int, fault: Fault) -> None:
        """Fail a row whose observation cannot be unpickled."""
        if self.recovery:
            self.recovery.forget([row])
        self.carry_out(self.ledger.on_unreadable(row, fault))

    def warn_of_nan(self, scope: Scope, rows: Rows, rewards: Array) -> bool:
        """Warn of the pool's first reward that is NaN. Return whether that is among these."""
        if self._has_warned_of_nan or not count_nonzero(is_nan := np.isnan(rewards)):
            return False
        self._has_warned_of_nan = True
        row = int(rows.numbers[is_nan.nonzero()[0][0]])
        message = f"{scope.name(row)} returned a reward that is NaN. {NAN_IS_TOLD_ONCE}"
        self.carry_out([Warn([row], message)])
        return True

    # Queries

    def new_call(self, rows: Rows) -> PendingCall:
        """Return a call to post, or one that has failed already if any of the envs was lost."""
        lost = self.ledger.lost
        return PendingCall(faults={row: lost[row] for row in rows.numbers.tolist() if row in lost})

    def post_query(
        self, call: PendingCall, rows: list[int], kind: Callable[[int, list[int]], Query]
    ) -> None:
        """Send each worker the query that `kind` makes of the ticket and that worker's rows."""
        ticket = next(self.ledger.numbers)
        shares = self._blocks.by_worker(rows)
        self.post_queries(call, {worker: kind(ticket, own) for worker, own in shares.items()})

    def post_queries(self, call: PendingCall, by_worker: dict[int, Query]) -> None:
        self.calls.add(call, by_worker)
        for worker, query in by_worker.items():
            if not (self.recovery and self.recovery.holds(worker, query)):
                self.post(worker, query)

    def _on_called(self, worker: int, reply: Called) -> None:
        query, block = self.calls.query(worker, reply.ticket), self._blocks.ranges[worker]
        if type(query) is Call and query.sets:
            for row, result in reply.results.items():
                if not isinstance(result, Failure):
                    self.supervisor.setters(block[row])[query.sets] = query.functions[row]
        self.calls.answer(worker, reply)

    # What is owed

    def awaits(self, worker: int) -> bool:
        block = self._blocks.ranges[worker]
        owes_rows = count_nonzero(self.ledger.unanswered(slice(block.start, block.stop)))
        return bool(owes_rows) or bool(self.calls.queries_to(worker))

    def owed(self) -> Array:
        """Return for each env the oldest ticket that it has yet to answer, or 0."""
        owed: Array = self.ledger.tickets * self.ledger.unanswered(slice(None))
        replayed = self.recovery.aside.items() if self.recovery else ()
        for rows, ticket in (*self.calls.unanswered(), *replayed):
            owed[rows] = np.where(owed[rows] == 0, ticket, np.minimum(owed[rows], ticket))
        return owed

    # The supervisor's events

    def introduction(self) -> Request:
        return Open(self._description, build=False)

    def on_reply(self, worker: int, reply: Reply | None) -> None:
        if self.recovery and reply is not None:
            reply = self.recovery.on_reply(worker, reply)
        block = self._blocks.ranges[worker]
        if type(reply) is Spilled:
            self.board.blob_column(reply.column).spilled[block[reply.row]] = reply.blob
        elif type(reply) is Answered:
            self.ledger.on_answered(block[reply.row], reply.ticket)
        elif type(reply) is Failed:
            rows = [block[row] for row in reply.rows]
            self.carry_out(self.ledger.on_failed(rows, reply.ticket, reply.failure))
        elif type(reply) is Called:
            self._on_called(worker, reply)
        elif type(reply) is Notice:
            self.notices.add(block if reply.row is None else [block[reply.row]], reply.issue)

    def on_loss(self, loss: Loss) -> None:
        if self.recovery:
            self.recovery.on_loss(loss)
            return
        fault = loss.fault()
        for query in self.calls.queries_to(loss.worker):
            self.calls.fail(loss.worker, query, fault)
        self.carry_out(self.ledger.on_loss(loss, fault))
