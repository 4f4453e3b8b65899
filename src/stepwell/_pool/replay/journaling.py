"""Enters a pool's requests in its journal, asks for checkpoints, and reads histories back."""

import math
import secrets
from collections.abc import Collection
from functools import partial

import numpy as np

from stepwell._pool.calls import PendingCall
from stepwell._pool.dispatch import Dispatch, Objects
from stepwell._pool.faults import Loss, Scene
from stepwell._pool.ledger import Send, State
from stepwell._pool.replay.journal import Journal
from stepwell._pool.replay.rules import CheckpointSchedule
from stepwell._pool.snapshots import Codec
from stepwell._seeding import derive_seed
from stepwell._system import monotonic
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
from stepwell._transport.messages import Call, Called, Op, Query, TakeCheckpoint
from stepwell._values.pickling import Sealed
from stepwell._values.spaces import Array

_LOOK_INTERVAL = 0.02


class Journaling:
    """Call its methods in the critical section, except `keep_up`, which enters that itself."""

    def __init__(self, dispatch: Dispatch, codec: Codec) -> None:
        self._dispatch, self._board, self._ledger = dispatch, dispatch.board, dispatch.ledger
        self._supervisor, self._blocks = dispatch.supervisor, dispatch.supervisor.blocks
        self.journal = Journal(
            self._blocks.num_envs, entry_dtype(self._board), self._supervisor.setters
        )
        self._schedule, self._codec = CheckpointSchedule(self.journal, self._blocks), codec
        self._numbers, self._next_look = np.arange(self._blocks.num_envs), 0.0

    # Requests

    def enter(self, board: Board, send: Send, objects: Objects) -> None:
        """Enter a request, with its actions and what its envs last showed on `board`."""
        ledger, rows = self._ledger, self._numbers[send.rows]
        if not len(rows):
            return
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
        """Choose a new env's seed here, so that the journal has it, as its worker would."""
        latest = int(self._board.seeds[row])
        return derive_seed(latest - 1, "restart") if latest else secrets.randbelow(2**31)

    # Checkpoints and calls

    def keep_up(self, replaying: Collection[int]) -> None:
        """Ask for the checkpoints that are due."""
        if (now := monotonic()) < self._next_look:
            return
        with self._supervisor.critical:
            self._supervisor.check_open()
            self._next_look, board = now + _LOOK_INTERVAL, self._board
            is_running = self._ledger.states != int(State.NEW)
            env_seconds = board.step_seconds + board.reset_seconds
            for worker, due in self._schedule.due(env_seconds, replaying).items():
                rows = [row for row in due if is_running[row] and row not in replaying]
                if rows and self._supervisor.links[worker]:
                    self._dispatch.post_query(PendingCall(), rows, TakeCheckpoint)

    def on_loss(self, loss: Loss) -> None:
        self._schedule.on_loss(loss)

    def on_called(self, worker: int, request: Query, reply: Called) -> None:
        """Keep a checkpoint, or enter a call that may have changed its envs."""
        block = self._blocks.ranges[worker]
        if type(request) is TakeCheckpoint:
            saved = {
                block[r]: got.open() for r, got in reply.results.items() if isinstance(got, Sealed)
            }
            for row, (checkpoint, _) in saved.items():
                if checkpoint is not None:
                    self.journal.on_checkpoint(row, checkpoint)
                else:
                    self.journal.trim(row, reply.ticket)
            self._schedule.on_saved(worker, saved, sum(seconds for _, seconds in saved.values()))
        elif type(request) is Call and reply.results and not request.only_reads:
            rows = np.add(list(reply.results), block.start)
            extras = {block[row]: Extra(request.functions[row]) for row in reply.results}
            self.journal.add(
                rows, self.journal.new_entries(len(rows), reply.ticket, Kind.CALL), extras
            )

    # Histories

    def history(self, row: int, before: float = math.inf) -> History:
        """Return the env's history up to a ticket, ending with a check of its last row by then."""
        board, history = self._dispatch.board_of(row), self.journal.history(row, before)
        if before == math.inf:
            check, frame = self._entries(board, np.array([row]), 0, Kind.CHECK), board.now
        else:
            assert self._dispatch.last_good is not None
            check = self.journal.requests(row, int(before))[0][0]
            frame = self._dispatch.last_good
            check["kind"] = Kind.CHECK
        objects = frame.objects and Sealed(frame.objects.get(row), remote=False)
        return history.then(check, {0: Extra(objects)} if objects else {})

    def scene(self, row: int, ticket: int, *, has_raised: bool) -> Scene | None:
        """Return what makes an error's `snapshot` and `action`, if the env failed in a step."""
        if not (self.journal.knows(row) and self._ledger.awaits(row, ticket)):
            return None
        (entry, extra), *_ = self.journal.requests(row, ticket)
        if entry["kind"] < Kind.RESET and (last_good := self._dispatch.last_good) is not None:
            results = self._ledger.no_step(row)
            # An exception leaves the info before it whole. A death may not.
            info = self._board.now.infos.get(row) if has_raised else b""
            last = BoardRow(last_good.read_row(row)._replace(info=info), None, *results[:3])
            saved = Saved(
                self.history(row, ticket), last, results, dict(self._supervisor.setters(row))
            )
            return partial(self._codec.scene, row, saved, entry, extra.attached)
        return None
