"""What a journal adds to the dispatch: under `on_error="replay"` it brings envs back.

A replay writes all over an env's row of the board. So meanwhile the row is set aside on a spare
board, and the env's requests are only entered. When the env is back, so is the row, and they are
sent. The ledger hears of a fault only if the env is given up.
"""

import math
import mmap
from collections.abc import Collection, Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np

from stepwell._errors import EnvError, name_envs
from stepwell._pool.dispatch import Dispatch, Objects
from stepwell._pool.faults import Fault, Loss
from stepwell._pool.ledger import Send, State, Warn
from stepwell._pool.replay.journaling import Journaling
from stepwell._pool.replay.rules import Tries
from stepwell._pool.snapshots import Codec
from stepwell._transport.board import Board
from stepwell._transport.history import Extra, History
from stepwell._transport.messages import (
    Call,
    Called,
    Failed,
    Failure,
    Op,
    Play,
    Query,
    Replay,
    Replayed,
    Reply,
    TakeCheckpoint,
    Work,
)
from stepwell._values.spaces import Array


class Recovery:
    """Implements the dispatch's `RecoveryHooks`."""

    def __init__(self, dispatch: Dispatch, codec: Codec, *, replays: bool) -> None:
        self._dispatch, self._board, self._ledger = dispatch, dispatch.board, dispatch.ledger
        self._blocks, self._journaling = dispatch.supervisor.blocks, Journaling(dispatch, codec)
        self.journal = self._journaling.journal
        self.aside: dict[int, int] = {}  # With the first ticket that each replay does not cover.
        board, count = self._board, self._blocks.num_envs
        layouts = board.observation_layout, board.action_layout
        self.spare = Board(*layouts, board.reward_shape, count, range(count), _private_memory)
        self.replays, self._tries = replays, Tries(self._ledger)
        self._held: set[tuple[int, int]] = set()  # Queries that wait: their tickets and workers.
        self._under_way: dict[int, set[int]] = {}  # The tickets of each worker's replays.

    def keep_up(self) -> None:
        self._journaling.keep_up(self.aside)

    def recipes(self, rows: list[int]) -> list[History]:
        return [*map(self._journaling.history, rows)]

    def forget(self, rows: Sequence[int]) -> None:
        for row in rows:
            self.journal.forget(row, next(self._ledger.numbers))

    def start_from(self, rows: Sequence[int], states: Sequence[bytes]) -> None:
        for row, state in zip(rows, states, strict=True):
            self.journal.start_from(row, state, next(self._ledger.numbers))

    # Requests

    def on_send(self, send: Send, objects: Objects) -> Send:
        if self.aside:
            rows = np.arange(self._blocks.num_envs)[send.rows]
            is_aside = np.isin(rows, list(self.aside))
            self._journaling.enter(self.spare, send._replace(rows=rows[is_aside]), objects)
            send = send._replace(rows=rows[~is_aside])
        self._journaling.enter(self._board, send, objects)
        return send

    def holds(self, worker: int, query: Query) -> bool:
        start = self._blocks.ranges[worker].start
        if any(start + row in self.aside for row in query.rows):
            self._held.add((query.ticket, worker))
            return True
        self._held.discard((query.ticket, worker))
        return False

    def _release_queries(self, worker: int, before: float = math.inf) -> None:
        for query in self._dispatch.calls.queries_to(worker):
            is_due = query.ticket < before and (query.ticket, worker) in self._held
            if is_due and not self.holds(worker, query):
                self._dispatch.post(worker, query)

    def _fail_query(self, worker: int, query: Query, fault: Fault) -> None:
        self._held.discard((query.ticket, worker))
        self._dispatch.calls.fail(worker, query, fault)

    # Replies and faults

    def on_reply(self, worker: int, reply: Reply) -> Reply | None:
        if type(reply) is Called:
            return self._on_called(worker, reply)
        if type(reply) is Failed:
            self._on_failed(worker, reply)
        elif type(reply) is Replayed:
            self._on_replayed(worker, reply)
        else:
            return reply
        return None

    def _on_called(self, worker: int, reply: Called) -> Called:
        """Drop the results that came from envs which had just failed, to ask for them again."""
        start, query = (
            self._blocks.ranges[worker].start,
            self._dispatch.calls.query(worker, reply.ticket),
        )
        results = {row: got for row, got in reply.results.items() if start + row not in self.aside}
        if len(results) < len(reply.results) and type(query) is not TakeCheckpoint:
            self._held.add((reply.ticket, worker))
            reply = reply._replace(results=results)
        self._journaling.on_called(worker, query, reply)
        return reply

    def _on_failed(self, worker: int, reply: Failed) -> None:
        ledger, ticket = self._ledger, reply.ticket
        rows = [self._blocks.ranges[worker][row] for row in reply.rows]
        again = [
            row
            for row in rows
            if self._can_replay(row)
            and ledger.awaits(row, ticket)
            and ledger.ops[row] != int(Op.RESTORE)
            and self._tries.has_another(row, ticket)
        ]
        self._bring_back(worker, again, Fault.raised(rows[0], reply.failure))
        if rest := sorted(set(rows) - set(again)):
            scene = self._journaling.scene(rest[0], ticket, has_raised=True)
            for row in rest:
                self.journal.forget(row, ticket + 1)
            self._dispatch.carry_out(ledger.on_failed(rest, ticket, reply.failure, scene))

    def on_loss(self, loss: Loss) -> None:
        if loss.activity.ticket in self._under_way.pop(loss.worker, ()):
            # A worker that is lost in a replay counts as one that never got to work.
            loss = replace(loss, activity=loss.activity._replace(ticket=None))
        self._journaling.on_loss(loss)
        fault, worker, hopeless = loss.fault(), loss.worker, set(self._tries.to_give_up(loss))
        again = [row for row in loss.rows if self._can_replay(row) and row not in hopeless]
        for query in self._dispatch.calls.queries_to(worker):
            is_of_use = again and not isinstance(query, Play | TakeCheckpoint)
            if is_of_use and self._tries.call_has_another(loss, query.ticket):
                self._held.add((query.ticket, worker))
            else:
                self._fail_query(worker, query, fault)
        self._bring_back(worker, again, fault)
        if given_up := sorted(set(loss.rows) - set(again)):
            fault.reported = bool(again) and not hopeless  # Those had been lost before.
            self._give_up(worker, given_up, fault)
            if loss.culprit is not None and loss.culprit in given_up and loss.activity.ticket:
                ticket = loss.activity.ticket
                fault.scene = self._journaling.scene(loss.culprit, ticket, has_raised=False)
            self.forget(given_up)
            self._dispatch.carry_out(self._ledger.on_loss(loss, fault, given_up))
        self._release_queries(worker)

    def _can_replay(self, row: int) -> bool:
        return self.replays and self.journal.knows(row)

    # Replays

    def _bring_back(self, worker: int, rows: list[int], fault: Fault) -> None:
        if not rows:
            return
        ledger, start = self._ledger, self._blocks.ranges[worker].start
        moved = np.array([row for row in rows if row not in self.aside], np.int64)
        self.spare.copy_rows_from(self._board, moved)
        self._board.answered[moved] = 0
        replay, histories = next(ledger.numbers), {}
        for row in rows:
            ticket = int(ledger.tickets[row])
            is_owed = ledger.states[row] == int(State.BUSY) and self.spare.answered[row] != ticket
            self.aside[row] = ticket if is_owed else next(ledger.numbers)
            histories[row - start] = self._journaling.history(row, ticket if is_owed else math.inf)
            self.journal.distrust(row, next(ledger.numbers))
        ledger.restarts[rows] += 1
        self._under_way.setdefault(worker, set()).add(replay)
        self._dispatch.post(worker, Replay(replay, histories))
        message = f"{fault.tell()}\nReplaying {name_envs(rows)}.\n\n{fault.detail}".rstrip()
        self._dispatch.carry_out([Warn(rows, message)])

    def _on_replayed(self, worker: int, reply: Replayed) -> None:
        block = self._blocks.ranges[worker]
        self._under_way[worker].discard(reply.ticket)
        self._tries.on_replayed(worker, reply.ticket)
        back = [block[row] for row in reply.rows if row not in reply.failures]
        works = [
            _work_of(row - block.start, entry, extra)
            for row, since in self._take_back(back).items()
            for entry, extra in self.journal.requests(row, since)
        ]
        for work in sorted(works, key=attrgetter("ticket")):
            self._release_queries(worker, before=work.ticket)
            self._dispatch.post(worker, work)
        for local, failure in reply.failures.items():
            row, fault = block[local], _not_back(block[local], failure)
            self._give_up(worker, [row], fault)
            self.forget([row])
            self._dispatch.carry_out(self._ledger.on_not_brought_back(row, fault))
        self._release_queries(worker)

    def _take_back(self, rows: Collection[int]) -> dict[int, int]:
        """Put rows back on the board. Return for each the first ticket that is yet to be sent."""
        since = {row: self.aside.pop(row) for row in rows if row in self.aside}
        self._board.copy_rows_from(self.spare, np.array(list(since), np.int64))
        return since

    def _give_up(self, worker: int, rows: list[int], fault: Fault) -> None:
        self._take_back(rows)
        own = {row - self._blocks.ranges[worker].start for row in rows}
        for query in self._dispatch.calls.queries_to(worker):
            # Such a query would save a new env in place of the old one.
            is_held = (query.ticket, worker) in self._held
            if is_held and type(query) is not Call and own.intersection(query.rows):
                self._fail_query(worker, query, fault)


def _private_memory(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size)


def _work_of(row: int, entry: Array, extra: Extra) -> Work:
    seed = History(None, entry, {0: extra}).seed(0)
    seeds = {} if seed is None else {row: seed}
    attached = {row: extra.attached} if extra.attached else {}
    return Work(entry["ticket"].item(), Op(entry["kind"].item()), True, [row], seeds, attached)


def _not_back(row: int, failure: Failure) -> Fault:
    headline = f"{{env}} could not be played again: {failure.summary}"
    return Fault(EnvError, headline, row, f"In the worker:\n{failure.traceback}", failure)
