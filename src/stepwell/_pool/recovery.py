"""The dispatch of a pool with a journal: it enters each request, and brings lost envs back.

A replay writes all over an env's row of the board. So meanwhile the row is set aside on a spare
board, and the env's requests are only entered. When the env is back, so is the row, and they are
sent. The ledger hears of a fault only if the env is given up.
"""

import math
import mmap
import secrets
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from operator import attrgetter
from time import monotonic
from typing import Any

import numpy as np

from stepwell._engines.rewinder import Rewinder
from stepwell._errors import EnvError, name_envs
from stepwell._pool.calls import Function, PendingCall
from stepwell._pool.dispatch import Dispatch
from stepwell._pool.faults import Fault, Loss, Scene
from stepwell._pool.journal import Journal
from stepwell._pool.ledger import Ledger, Send, State, Warn
from stepwell._pool.replay_rules import Schedule, Tries
from stepwell._pool.rows import Rows
from stepwell._pool.snapshots import Codec
from stepwell._pool.supervisor import Supervisor
from stepwell._seeding import derive_seed
from stepwell._transport.board import Board, BoardRow
from stepwell._transport.history import (
    Extra,
    History,
    Kind,
    Saved,
    action_columns,
    checksum,
    ending,
    entry_dtype,
)
from stepwell._transport.messages import (
    Call,
    Called,
    Description,
    Failure,
    Op,
    Replay,
    Replayed,
    Reply,
    Work,
)
from stepwell._transport.pickling import Sealed
from stepwell._transport.spaces import Array, count_nonzero

_LOOK_INTERVAL = 0.02
_CHECKPOINT: Function = Sealed(Rewinder.checkpoint, remote=False)


class Recovery(Dispatch):
    """With `replays` it brings envs back by itself. Else the journal serves only for snapshots."""

    journal: Journal

    def __init__(
        self,
        supervisor: Supervisor,
        board: Board,
        ledger: Ledger,
        description: Sealed[Description],
        codec: Codec,
        *,
        replays: bool,
    ) -> None:
        super().__init__(supervisor, board, ledger, description, keeps_last_good=True)
        count = self._blocks.num_envs
        self.journal = Journal(count, entry_dtype(board))
        self._schedule, self._tries = Schedule(self.journal, self._blocks), Tries(ledger)
        self._codec, self._replays = codec, replays
        layouts = board.observation_layout, board.action_layout
        self._spare = Board(*layouts, board.reward_shape, count, range(count), _private_memory)
        self._held: set[tuple[int, int]] = set()  # Calls that wait for a replay: ticket and worker.
        self._numbers, self._next_look = np.arange(count), 0.0

    def _board_of(self, row: int) -> Board:
        return self._spare if row in self.aside else self._board

    def _by_board(self, rows: Array) -> Iterator[tuple[Board, Any]]:
        """Each board that has any of the rows, and their places."""
        if not self.aside:
            yield self._board, slice(None)
            return
        is_aside = np.isin(rows, list(self.aside))
        for board, mask in ((self._board, ~is_aside), (self._spare, is_aside)):
            if count_nonzero(mask):
                yield board, mask

    # Requests

    def write_actions(self, rows: Rows, columns: Sequence[Array]) -> None:
        for board, places in self._by_board(rows.numbers):
            for target, column in zip(board.actions, columns, strict=True):
                target[rows.numbers[places]] = column[places]

    def _send(self, send: Send, eager: bool, objects: dict[int, Sealed[Any]]) -> None:
        rows = self._numbers[send.rows]
        for board, places in self._by_board(rows) if len(rows) else ():
            self._enter(board, send._replace(rows=rows[places]), objects)
            if board is self._board:
                super()._send(send._replace(rows=rows[places]), eager, objects)

    def _enter(self, board: Board, send: Send, objects: dict[int, Sealed[Any]]) -> None:
        ledger, rows = self._ledger, self._numbers[send.rows]
        entries = self._entries(board, rows, send.ticket, send.op)
        entries["seen"][ledger.replaced_since(rows, send.ticket - 1) | (send.op is Op.RESTORE)] = 0
        extras = (
            {row: Extra(objects[row]) for row in rows.tolist() if row in objects} if objects else {}
        )
        if send.op.is_step:
            for target, column in zip(action_columns(entries), board.actions, strict=True):
                target[:] = column[rows]
        for place, row in () if send.op.is_step else enumerate(rows.tolist()):
            if ledger.seeds[row] is None and send.op is Op.RESET and row in self.journal.unseeded:
                ledger.seeds[row] = self._new_seed(row)
            seed = ledger.seeds[row]
            if seed is not None and not seed >> 63:
                entries["seed"][place], seed = seed, None
            if seed is not None or row in ledger.options:
                extras[row] = Extra(ledger.options.get(row), seed)
        self.journal.add(rows, entries, extras)

    def _entries(self, board: Board, rows: Array, ticket: int, kind: int) -> Array:
        entries = self.journal.new_entries(len(rows), ticket, kind)
        entries["seen"] = [checksum(board, row) for row in rows.tolist()]
        entries["reward"], entries["ended"] = board.rewards[rows], ending(board, rows)
        return entries

    def _new_seed(self, row: int) -> int:
        """The one that the worker would choose, but that it would leave to chance."""
        latest = int(self._board.seeds[row])
        return derive_seed(latest - 1, "restart") if latest else secrets.randbelow(2**31)

    def _post_call(self, worker: int, request: Call) -> None:
        start = self._blocks.ranges[worker].start
        if any(start + row in self.aside for row in request.functions):
            self._held.add((request.ticket, worker))
        else:
            self._held.discard((request.ticket, worker))
            super()._post_call(worker, request)

    def lend(self, rows: Rows) -> None:
        super().lend(rows)
        for row in rows.numbers.tolist():
            self.journal.forget(row, next(self._ledger.numbers), is_rebuilt=False)

    # Checkpoints

    def keep_up(self) -> None:
        if (now := monotonic()) < self._next_look:
            return
        with self._supervisor.critical:
            self._supervisor.check_open()
            self._next_look, board = now + _LOOK_INTERVAL, self._board
            is_running = self._ledger.states != int(State.NEW)
            for worker, due in self._schedule.due(board.step_seconds + board.reset_seconds).items():
                rows = [row for row in due if is_running[row] and row not in self.aside]
                if rows and self._supervisor.links[worker]:
                    self.post_call(PendingCall(), rows, [_CHECKPOINT] * len(rows), None, saves=True)

    def _on_called(self, worker: int, reply: Called) -> None:
        request, block = self._calls[reply.ticket].requests[worker], self._blocks.ranges[worker]
        super()._on_called(worker, reply)
        if _is_checkpoint(request):
            saved = {
                block[r]: got.open() for r, got in reply.results.items() if isinstance(got, Sealed)
            }
            for row, (checkpoint, _) in saved.items():
                if checkpoint is not None:
                    self.journal.on_checkpoint(row, checkpoint)
            self._schedule.on_saved(worker, saved, sum(seconds for _, seconds in saved.values()))
        elif not (request.only_reads or request.on_worker):
            rows = np.add(list(request.functions), block.start)
            extras = {block[row]: Extra(function) for row, function in request.functions.items()}
            self.journal.add(
                rows, self.journal.new_entries(len(rows), reply.ticket, Kind.CALL), extras
            )

    # Histories

    def recipes(self, rows: list[int]) -> list[History] | None:
        return [self._history(row, math.inf) for row in rows]

    def _history(self, row: int, before: float) -> History:
        """It ends with a check of the row that the caller saw before that ticket, or else last."""
        board, history = self._board_of(row), self.journal.history(row, before)
        if before == math.inf:
            check, frame = self._entries(board, np.array([row]), 0, Kind.CHECK), board.now
        else:
            assert self.last_good is not None
            check, frame = self.journal.requests(row, int(before))[0][0], self.last_good
            check["kind"] = Kind.CHECK
        objects = frame.objects and Sealed(frame.objects.get(row), remote=False)
        return history.then(check, {0: Extra(objects)} if objects else {})

    def _scene(self, row: int, ticket: int, *, has_raised: bool) -> Scene | None:
        """If the env has failed in a step."""
        if not (self.journal.knows(row) and self._ledger.awaits(row, ticket)):
            return None
        (entry, extra), *_ = self.journal.requests(row, ticket)
        if entry["kind"] < Kind.RESET and self.last_good is not None:
            results = self._ledger.no_step(row)
            # An exception leaves the info before it whole. A death may not.
            info = self._board.now.infos.get(row) if has_raised else b""
            last = BoardRow(self.last_good.read_row(row)._replace(info=info), None, *results[:3])
            saved = Saved(self._history(row, ticket), last, results)
            return partial(self._codec.scene, row, saved, entry, extra.attached)
        return None

    # Faults

    def on_reply(self, worker: int, reply: Reply) -> None:
        if type(reply) is Replayed:
            self._on_replayed(worker, reply)
        else:
            super().on_reply(worker, reply)

    def _on_failed(self, worker: int, rows: list[int], ticket: int, failure: Failure) -> None:
        ledger, again = self._ledger, []
        for row in rows if self._replays else ():
            is_restore = ledger.ops[row] == int(Op.RESTORE)
            if self.journal.knows(row) and ledger.awaits(row, ticket) and not is_restore:
                again += [row] * self._tries.has_another(row, ticket)
        self._bring_back(worker, again, Fault.raised(rows[0], failure))
        if rest := [row for row in rows if row not in again]:
            scene = self._scene(rest[0], ticket, has_raised=True)
            for row in rest:
                self.journal.forget(row, ticket + 1)
            self.carry_out(ledger.on_failed(rest, ticket, failure, scene), False, {})

    def on_unreadable(self, row: int, fault: Fault) -> None:
        self.journal.forget(row, next(self._ledger.numbers))
        super().on_unreadable(row, fault)

    def on_loss(self, loss: Loss) -> None:
        fault, worker = loss.fault(), loss.worker
        self._schedule.on_loss(loss)
        hopeless = set(self._tries.to_give_up(loss) if self._replays else loss.rows)
        again = [row for row in loss.rows if self.journal.knows(row) and row not in hopeless]
        given_up = sorted(set(loss.rows) - set(again))
        if loss.culprit is not None and loss.culprit in given_up:
            fault.scene = self._scene(loss.culprit, loss.activity.ticket, has_raised=False)
        for ticket, request in self._calls_to(worker):
            is_of_use = again and not (request.on_worker or _is_checkpoint(request))
            if is_of_use and self._tries.call_has_another(loss, ticket):
                self._held.add((ticket, worker))
            else:
                self._fail_call(worker, ticket, fault)
        self._bring_back(worker, again, fault)
        if given_up:
            fault.reported = bool(again) and not hopeless  # Those had been lost before.
            self._give_up(worker, given_up, fault)
            self.carry_out(self._ledger.on_loss(loss, fault, given_up), False, {})
        self._release_calls(worker)

    def _bring_back(self, worker: int, rows: list[int], fault: Fault) -> None:
        if not rows:
            return
        ledger, start = self._ledger, self._blocks.ranges[worker].start
        moved = np.array([row for row in rows if row not in self.aside], np.int64)
        self._spare.copy_rows_from(self._board, moved)
        self._board.answered[moved] = 0
        histories = {}
        for row in rows:
            ticket = int(ledger.tickets[row])
            is_owed = ledger.states[row] == int(State.BUSY) and self._spare.answered[row] != ticket
            self.aside[row] = ticket if is_owed else next(ledger.numbers)
            histories[row - start] = self._history(row, ticket if is_owed else math.inf)
            self.journal.distrust(row, next(ledger.numbers))
        ledger.restarts[rows] += 1
        self._supervisor.post(worker, Replay(histories), self)
        message = f"{fault.tell()}\nReplaying {name_envs(rows)}.\n\n{fault.detail}".rstrip()
        self.carry_out([Warn(rows, message)], False, {})

    def _on_replayed(self, worker: int, reply: Replayed) -> None:
        block = self._blocks.ranges[worker]
        self._tries.on_replayed(worker)
        back = [block[row] for row in reply.rows if row not in reply.failures]
        works = [
            _work_of(row - block.start, entry, extra)
            for row, since in self._take_back(back).items()
            for entry, extra in self.journal.requests(row, since)
        ]
        for work in sorted(works, key=attrgetter("ticket")):
            self._release_calls(worker, before=work.ticket)
            self._supervisor.post(worker, work, self)
        for local, failure in reply.failures.items():
            row, fault = block[local], _not_back(block[local], failure)
            self._give_up(worker, [row], fault)
            self.carry_out(self._ledger.on_not_brought_back(row, fault), False, {})
        self._release_calls(worker)

    def _take_back(self, rows: Collection[int]) -> dict[int, int]:
        """Return the first ticket of the requests that each has yet to be sent."""
        since = {row: self.aside.pop(row) for row in rows if row in self.aside}
        self._board.copy_rows_from(self._spare, np.array(list(since), np.int64))
        return since

    def _give_up(self, worker: int, rows: list[int], fault: Fault) -> None:
        self._take_back(rows)
        for row in rows:
            self.journal.forget(row, next(self._ledger.numbers))
        block = self._blocks.ranges[worker]
        for ticket, request in self._calls_to(worker):
            if request.saves and any(block[row] in rows for row in request.functions):
                if (ticket, worker) in self._held:  # It would save a new env for the old one.
                    self._fail_call(worker, ticket, fault)

    def _release_calls(self, worker: int, before: float = math.inf) -> None:
        for ticket, request in self._calls_to(worker):
            if ticket < before and (ticket, worker) in self._held:
                self._post_call(worker, request)

    def _fail_call(self, worker: int, ticket: int, fault: Fault) -> None:
        self._held.discard((ticket, worker))
        super()._fail_call(worker, ticket, fault)


def _private_memory(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size)


def _is_checkpoint(request: Call) -> bool:
    return _CHECKPOINT in request.functions.values()


def _work_of(row: int, entry: Array, extra: Extra) -> Work:
    seed = History(None, entry, {0: extra}).seed(0)
    seeds = {} if seed is None else {row: seed}
    attached = {row: extra.attached} if extra.attached else {}
    return Work(entry["ticket"].item(), Op(entry["kind"].item()), True, [row], seeds, attached)


def _not_back(row: int, failure: Failure) -> Fault:
    headline = f"{{env}} could not be played again: {failure.summary}"
    return Fault(EnvError, headline, row, f"In the worker:\n{failure.traceback}", failure)
