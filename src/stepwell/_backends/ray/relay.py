"""Stands in for the caller on a Ray node: requests to the worker there, and its rows back."""

import os

import numpy as np

from stepwell._backends.base import Shared
from stepwell._backends.process_link import ProcessLink
from stepwell._backends.ray import wire
from stepwell._backends.ray.wire import Ask, Message, News, Shipment
from stepwell._system import monotonic, pipes
from stepwell._system.fence import fence
from stepwell._transport.alarm import Alarm, Bell
from stepwell._transport.board import Board, Index
from stepwell._transport.messages import (
    Answered,
    Assignment,
    Close,
    Failed,
    Op,
    Open,
    Reply,
    Request,
    Work,
)
from stepwell._transport.status import STOP, WHOLE_BLOCK, Activity, Doing
from stepwell._values.spaces import Array, Layout, count_nonzero

# Each `News` costs an actor call. So the rows of a request travel together, unless that takes long,
# and a worker whose calls are quick is reported less often than one that may be stuck.
_LOOK_INTERVAL = 0.02
_HEARTBEAT = 0.1
_HEARTBEAT_IF_QUICK = 0.5


class Relay:
    """One thread at a time uses it. While none does, the worker goes on by itself."""

    board: Board
    _alarm: Alarm

    def __init__(self, link: ProcessLink, shared: Shared, another_call: Bell) -> None:
        self._link, self._shared, self._another_call = link, shared, another_call
        self._replies: list[Reply] = []
        self._shipments: list[Shipment] = []
        self._stack: str | None = None
        self._ending: str | None = None
        self._has_ended = False
        self._told, self._news_told = link.status.read(), 0
        self._told_at = self._next_look = self._next_heartbeat = monotonic()
        self._raylet = os.getppid()
        self._expect(0)

    def _expect(self, count: int) -> None:
        self._all_rows = range(count)
        self._owed = np.zeros(count, np.bool_)
        self._stepping = np.zeros(count, np.bool_)
        self._tickets = np.zeros(count, np.int64)  # Of each row's latest request.

    def handle(self, message: Message) -> None:
        if self._has_ended:
            return
        if isinstance(message, Ask):
            self._has_ended = message.kill
            self._stack = self._link.stack() if message.stack and self._link.is_alive() else ""
        else:
            self._forward(*message)

    def wait_for_news(self) -> bool:
        """Return True once there is something to tell, or False if `another_call` rings first."""
        while self._news_told and self._stack is None and not self._has_ended:
            ready = self._wait()
            if has_rung := self._shared.bell.read_descriptor in ready:
                self._shared.bell.silence()
                if count_nonzero(self._owed):  # Else the worker is stepping envs by itself.
                    self._alarm.set(0)  # So that every report rings.
            if has_spoken := self._link.read_descriptor in ready:
                self._hear()
            now = monotonic()
            if now >= self._next_look or self._replies:
                self._ship_answers()
            elif has_rung or has_spoken:
                self._ship_answers(of_finished_requests=True)
            if self._shipments or self._replies or self._is_heartbeat_due(now):
                break
            if self._another_call.read_descriptor in ready:
                return False
        return True

    def _wait(self) -> set[int]:
        sources = self._link, self._shared.bell, self._another_call
        watched = [(each.read_descriptor, pipes.READABLE) for each in sources]
        if not self._link.flush():
            watched.append((self._link.write_descriptor, pipes.WRITABLE))
        return pipes.poll(watched, _LOOK_INTERVAL if count_nonzero(self._owed) else _HEARTBEAT)

    def _is_heartbeat_due(self, now: float) -> bool:
        if now < self._next_heartbeat:
            return False
        self._next_heartbeat = now + _HEARTBEAT
        # Ray lets an actor whose node is dead finish its call, and this one might never.
        if not self._link.is_alive() or os.getppid() != self._raylet:
            self._has_ended = True
            return True
        activity = self._link.status.read()
        if activity.doing in (Doing.STARTING, Doing.WAITING):
            return activity != self._told
        return now - activity.since > _LOOK_INTERVAL or now - self._told_at > _HEARTBEAT_IF_QUICK

    def _forward(self, request: Request | bytes, columns: list[bytes]) -> None:
        if isinstance(request, bytes):
            request = Work.unpack(request)
        if type(request) is Work:
            if not count_nonzero(self._owed):
                self._next_look = monotonic() + _LOOK_INTERVAL
            rows = wire.locate(request.rows, self._all_rows)
            self._owed[rows], self._tickets[rows] = True, request.ticket
            self._alarm.set(0)
            self._stepping[rows] = request.op is not Op.RESET
            if columns:
                inputs = [*self.board.actions, self.board.next_tasks]
                wire.load_rows(inputs[: len(columns)], rows, columns)
        elif type(request) is Assignment:
            self._assignment = request = request._replace(
                place=(0, 1), envs_on_machine=len(request.rows), report_every=_LOOK_INTERVAL
            )
        elif type(request) is Open:
            self._open(request, columns)
        elif type(request) is Close:
            self._link.status.cells[STOP] = 1
        self._link.post(request)

    def _open(self, request: Open, carried_over: list[bytes]) -> None:
        description, assignment = request.description.open(), self._assignment
        layouts = Layout(description.observation_space), Layout(description.action_space)
        # The other workers' rows are never written, so they take no memory.
        self.board = Board(
            *layouts,
            assignment.reward_shape,
            assignment.num_envs,
            assignment.rows,
            self._shared.memory.map,
        )
        self._expect(len(assignment.rows))
        every_row = wire.locate(None, self._all_rows)
        wire.load_rows(wire.carried_over(self.board), every_row, carried_over)
        self._alarm = Alarm(self.board.alarm_cells, 1)

    def _hear(self) -> bool:
        """Read from the worker once, and return whether there may be more."""
        try:
            replies = self._link.receive()
        except EOFError:
            self._has_ended = True
            return False
        for reply in replies or ():
            if type(reply) is Answered:  # What had to come before it is among the replies by now.
                if self._tickets[reply.row] == reply.ticket:
                    self.board.answered[reply.row] = reply.ticket
                continue
            if type(reply) is Failed:
                rows = np.array(reply.rows)
                rows = rows[self._tickets[rows] == reply.ticket]
                if reply.failure.doing is Doing.AUTORESETTING:
                    self._ship_steps(rows)
                self._owed[rows] = False
            self._replies.append(reply)
        return replies is not None

    def take_news(self) -> News:
        if self._has_ended and self._ending is None:
            self._end()
        self._told, now = self._link.status.read(), monotonic()
        self._told_at, self._next_heartbeat = now, now + _HEARTBEAT
        if self._told.doing is Doing.AUTORESETTING:
            self._ship_steps(self._autoresetting(self._told))
        doing, row, since, ticket, held, _ = self._told
        activity = int(doing), row, now - since, ticket, held
        news = News(
            self._news_told, self._shipments, self._replies, activity, self._stack, self._ending
        )
        self._shipments, self._replies, self._stack = [], [], None
        self._news_told += 1
        return news

    def _ship_answers(self, *, of_finished_requests: bool = False) -> None:
        if not (owed := count_nonzero(self._owed)):
            return
        ready = self._owed & (self.board.answered == self._tickets)
        if of_finished_requests and count_nonzero(ready) < owed:
            ready &= self._tickets != self._tickets[self._owed & ~ready].min()
        if len(rows := ready.nonzero()[0]):
            fence()
            self._owed ^= ready
            self._ship_steps(rows)
            self._ship(wire.ANSWER, rows)
            self._next_look = monotonic() + _LOOK_INTERVAL

    def _ship_steps(self, rows: Array) -> None:
        rows = rows[self._stepping[rows]]
        self._ship(wire.OUTCOME, rows)
        self._ship(wire.FINAL, rows[(self.board.terminated | self.board.truncated)[rows]])

    def _ship(self, part: str, rows: Array) -> None:
        if len(rows):
            index: Index = slice(None) if len(rows) == len(self._all_rows) else rows
            self._shipments.append(wire.ship(self.board, part, index))

    def _autoresetting(self, activity: Activity) -> Array:
        """Return the rows whose steps are complete, if this activity shows their autoreset."""
        rows = np.flatnonzero(self._owed & (self._tickets == activity.ticket))
        return rows if activity.row == WHOLE_BLOCK else np.intersect1d(rows, activity.row)

    def _end(self) -> None:
        self._ending = self._link.kill()
        while self._hear():
            pass
        self._ship_answers()
        self._stack = self._link.stack()
