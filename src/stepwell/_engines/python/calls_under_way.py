"""The calls that wait in a worker's event loop: their clocks, their time limits, and the status.

The status shows the env that is running, which a crash would be blamed on. While all wait, it
shows the one that has waited longest.

A call that passes its limit is cancelled here. The caller kills the worker of any call that the
status shows as late, so the status always leaves it `_GRACE`, unless it was cancelled that long
ago. A stuck event loop cannot renew that.
"""

import traceback
from asyncio import AbstractEventLoop
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import contextmanager
from contextvars import Context
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import Any

from stepwell._system import monotonic
from stepwell._system.clock import RunningClock
from stepwell._transport.messages import Overdue
from stepwell._transport.row_writer import RowWriter
from stepwell._transport.status import DOING, ROW, SINCE, TICKET, Doing, Limit

_GRACE = 1.0
_PATROL_INTERVAL = 0.02
_LONG_STRETCH = 0.1  # An env that holds the event loop for longer stops the other envs' clocks.


@dataclass
class RunningCall:
    """One row's share of a request."""

    row: int
    ticket: int
    doing: Doing
    since: float = field(default_factory=monotonic)
    held_up: float = 0.0  # The part of `writer.seconds_held_up` that is not credited to it.
    awaiting: tuple[Any, Coroutine[Any, Any, Any]] | None = None  # A task, and the env's in it.
    overdue: Overdue | None = None
    cancelled_after: float = inf


class CallsUnderWay:
    def __init__(
        self, writer: RowWriter, loop: AbstractEventLoop, limits: Mapping[Doing, Limit]
    ) -> None:
        self.by_row: dict[int, RunningCall] = {}  # With the oldest clock first.
        self._cancelled: dict[int, RunningCall] = {}
        self._writer, self._loop, self._limits = writer, loop, limits
        self._patrol_is_due = False
        self._left_loop = monotonic(), 0.0  # When, and the writer's total then.

    def add(self, call: RunningCall) -> None:
        self._note_absence()
        self.by_row[call.row], call.held_up = call, self._writer.seconds_held_up
        self._writer.waits = lambda: _where(self._oldest())
        self._plan_patrol()

    def begin(self, call: RunningCall, doing: Doing) -> None:
        call.doing, call.since = doing, monotonic()
        call.held_up = self._writer.seconds_held_up
        self.by_row[call.row] = self.by_row.pop(call.row)
        self.show(call)

    def remove(self, call: RunningCall) -> None:
        del self.by_row[call.row]
        self._cancelled.pop(call.row, None)
        self._show_oldest()

    # The status

    def show(self, call: RunningCall) -> None:
        status, since = self._writer.status, self._start_of(call)
        if limit := self._limits.get(call.doing):
            last_renewed = min(monotonic(), since + call.cancelled_after)
            since = max(since, last_renewed + _GRACE - limit.seconds)
        self._writer.rest()  # The caller must not see one env with another's clock.
        status[TICKET] = call.ticket
        status[ROW] = call.row
        status[SINCE] = since
        status[DOING] = call.doing

    def _oldest(self) -> RunningCall | None:
        return next(iter((self._cancelled or self.by_row).values()), None)

    def _show_oldest(self) -> None:
        if call := self._oldest():
            self.show(call)
        else:
            self._writer.rest()

    # The clocks stop while the worker is busy with something else.

    def _start_of(self, call: RunningCall) -> float:
        return call.since + (self._writer.seconds_held_up - call.held_up)

    @contextmanager
    def running(self, row: int) -> Iterator[None]:
        """Time a stretch in which an env holds the event loop, within a call or not."""
        writer = self._writer
        if call := self.by_row.get(row):
            self.show(call)
        started = monotonic() - writer.seconds_held_up
        try:
            yield
        finally:
            if (seconds := monotonic() - writer.seconds_held_up - started) > _LONG_STRETCH:
                writer.seconds_held_up += seconds
                if call:
                    call.held_up += seconds
            self._show_oldest()

    @contextmanager
    def in_loop(self) -> Iterator[None]:
        self._note_absence()
        self._show_oldest()
        try:
            yield
        finally:
            self._left_loop = monotonic(), self._writer.seconds_held_up

    def _note_absence(self) -> None:
        now, (left, held_up) = monotonic(), self._left_loop
        self._writer.seconds_held_up = held_up + (now - left)
        self._left_loop = now, self._writer.seconds_held_up

    # Time limits

    @cached_property
    def _clock(self) -> RunningClock:
        return RunningClock()

    def _plan_patrol(self) -> None:
        if self._limits and self.by_row and not self._patrol_is_due:
            self._patrol_is_due = True
            self._loop.call_later(_PATROL_INTERVAL, self._patrol, self._clock, context=Context())

    def _patrol(self, clock: RunningClock) -> None:
        for call in self.by_row.values():
            limit, start = self._limits.get(call.doing), self._start_of(call)
            if limit and not call.overdue and clock.since(start) > limit.seconds:
                call.overdue = Overdue(str(limit), _where(call))
                call.cancelled_after, self._cancelled[call.row] = monotonic() - start, call
                if call.awaiting:
                    call.awaiting[0].cancel()
        self._show_oldest()
        self._patrol_is_due = False
        self._plan_patrol()


def _where(call: RunningCall | None) -> str:
    """Return the stack of the coroutines that a call awaits, which its thread's does not show."""
    link: Any = call and call.awaiting and call.awaiting[1]
    frames = []
    while getattr(link, "cr_frame", None) is not None:
        frames.append((link.cr_frame, link.cr_frame.f_lineno))
        link = link.cr_await
    return "".join(traceback.StackSummary.extract(frames).format())
