"""Stands in for the caller on a Ray node: requests to the worker there, and its rows back."""

import os
from time import monotonic

import numpy as np

from stepwell._backends.base import Shared
from stepwell._backends.process_link import ProcessLink
from stepwell._backends.ray import wire
from stepwell._backends.ray.wire import Forward, Message, News, Shipment
from stepwell._system import pipes
from stepwell._system.fence import fence
from stepwell._transport.alarm import Alarm, Bell
from stepwell._transport.board import Board
from stepwell._transport.messages import (
    Answered,
    Assignment,
    Close,
    Failed,
    Op,
    Open,
    Reply,
    Work,
)
from stepwell._transport.status import STOP, WHOLE_BLOCK, Activity, Doing
from stepwell._values.spaces import Array, Layout

_LOOK_INTERVAL = 0.02  # For finished rows that a slow env keeps its worker from announcing.
_HEARTBEAT = 0.1
_REPORT_EVERY = 0.01  # Each report of rows costs an actor call.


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
        self._has_ended = self._latest_was_work = False
        self._told, self._news_told = link.status.read(), 0
        self._raylet = os.getppid()
        self._expect(0)

    def _expect(self, count: int) -> None:
        self._owed = np.zeros(count, np.bool_)
        self._stepping = np.zeros(count, np.bool_)
        self._tickets = np.zeros(count, np.int64)  # Of each row's latest request.

    def handle(self, message: Message) -> None:
        if self._has_ended:
            return
        if isinstance(message, Forward):
            self._forward(message)
        else:
            self._has_ended = message.kill
            self._stack = self._link.stack() if message.stack and self._link.is_alive() else ""

    def wait_for_news(self) -> News:
        """Return once there is something to tell, or `another_call` rings."""
        next_heartbeat = monotonic() + _HEARTBEAT
        must_tell = not self._news_told or self._stack is not None
        while not (must_tell or self._has_ended):
            ready = self._wait()
            if self._shared.bell.read_descriptor in ready:
                self._shared.bell.silence()
                if self._owed.any():  # Else the worker is stepping envs by itself.
                    self._alarm.set(0)  # So that every report rings.
            if self._link.read_descriptor in ready:
                self._hear()
            self._ship_answers()
            must_tell = self._another_call.read_descriptor in ready
            if monotonic() >= next_heartbeat:
                next_heartbeat = monotonic() + _HEARTBEAT
                # Ray lets an actor whose node is dead finish its call, and this one might never.
                self._has_ended |= not self._link.is_alive() or os.getppid() != self._raylet
                must_tell |= not self._is_idle()
            must_tell |= bool(self._shipments or self._replies)
        if self._has_ended and self._ending is None:
            self._end()
        return self._news()

    def _wait(self) -> set[int]:
        sources = self._link, self._shared.bell, self._another_call
        watched = [(each.read_descriptor, pipes.READABLE) for each in sources]
        if not self._link.flush():
            watched.append((self._link.write_descriptor, pipes.WRITABLE))
        return pipes.poll(watched, _LOOK_INTERVAL if self._owed.any() else _HEARTBEAT)

    def _is_idle(self) -> bool:
        activity = self._link.status.read()
        return activity == self._told and activity.doing in (Doing.STARTING, Doing.WAITING)

    def _forward(self, message: Forward) -> None:
        request = message.request
        self._latest_was_work = type(request) is Work
        if type(request) is Work:
            rows = slice(None) if request.rows is None else np.array(request.rows)
            self._owed[rows], self._tickets[rows] = True, request.ticket
            self._alarm.set(0)
            self._stepping[rows] = request.op is not Op.RESET
            if message.rows:
                count = len(request.rows or self._owed)
                wire.load_rows(self.board.actions, rows, count, message.rows)
        elif type(request) is Assignment:
            self._assignment = request = request._replace(
                place=(0, 1), envs_on_machine=len(request.rows), report_every=_REPORT_EVERY
            )
        elif type(request) is Open:
            self._open(request, message.rows)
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
        wire.load_rows(
            wire.carried_over(self.board), slice(None), len(assignment.rows), carried_over
        )
        self._alarm = Alarm(self.board.alarm_cells, 1)
        self._expect(len(assignment.rows))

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

    def _news(self) -> News:
        self._told, now = self._link.status.read(), monotonic()
        if self._told.doing is Doing.AUTORESETTING:
            self._ship_steps(self._autoresetting(self._told))
        doing, row, since, ticket, held, _ = self._told
        news = News(
            self._news_told,
            self._shipments,
            self._replies,
            (int(doing), row, now - since, ticket, held),
            now,
            self._stack,
            self._ending,
            expects_more=not self._latest_was_work or bool(self._owed.any()),
        )
        self._shipments, self._replies, self._stack = [], [], None
        self._news_told += 1
        return news

    def _ship_answers(self) -> None:
        if self._owed.any():
            rows = (self._owed & (self.board.answered == self._tickets)).nonzero()[0]
            if len(rows):
                fence()
                self._owed[rows] = False
                self._ship_steps(rows)
                self._shipments.append(wire.ship(self.board, wire.ANSWER, rows))

    def _ship_steps(self, rows: Array) -> None:
        rows = rows[self._stepping[rows]]
        if len(rows):
            self._shipments.append(wire.ship(self.board, wire.OUTCOME, rows))
            done = rows[self.board.terminated[rows] | self.board.truncated[rows]]
            if len(done):
                self._shipments.append(wire.ship(self.board, wire.FINAL, done))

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
