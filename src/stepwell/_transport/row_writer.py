"""A worker's end of the board and of its status, through which an engine answers requests."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CoroutineType
from typing import Any

from stepwell._seeding import derive_seed
from stepwell._system import machine, monotonic
from stepwell._system.fence import fence
from stepwell._system.signals import DeferredSignals, pass_on_if_from_handler
from stepwell._transport.alarm import Alarm, ring
from stepwell._transport.board import BlobColumn, Board, cells
from stepwell._transport.messages import (
    Answered,
    Assignment,
    Failed,
    Failure,
    Notice,
    Reply,
    Spilled,
)
from stepwell._transport.status import (
    DOING,
    HELD,
    HELD_IN,
    ROW,
    SINCE,
    STOP,
    TICKET,
    WAITED,
    WHOLE_BLOCK,
    Doing,
    WorkerStatus,
)

_NEVER = float("inf")


class Abandoned(BaseException):
    """The pool is closing, so the rest of the request is skipped."""


class RowWriter:
    """An engine uses this to show what is running, and to answer each row exactly once.

    `bell` is the descriptor on which the alarm rings, if anybody can be waiting for it.
    """

    board: Board
    alarm: Alarm

    def __init__(
        self,
        status: WorkerStatus,
        send: Callable[[Reply], object],
        bell: int | None,
        *,
        hears_signals: bool = False,
    ) -> None:
        self.status, self.bell = status.cells, bell
        # Rows that must not show on the board before the caller has read an earlier message.
        self.answer_by_message: set[int] = set()
        # Set while envs await something. It carries them on until they are done, or until the
        # descriptor that it is given is readable.
        self.unfinished: Callable[[int | None], None] | None = None
        self.waits: Callable[[], str] = str  # Says where they stand.
        self.wait_for: Callable[[Any], Any] | None = None  # Runs a coroutine beside them.
        self.idle: Callable[[int], None] | None = None  # Runs their loop until that is readable.
        self.seconds_held_up = 0.0  # In all, while envs that await something could not go on.
        self.is_fork = bytearray(1)  # Set in the forks of a worker process.
        self._send = send
        self._hears_signals = hears_signals
        self._pid = os.getpid()
        self._unreported, self._next_report = 0, _NEVER

    def attach(self, board: Board, assignment: Assignment) -> None:
        self.index, workers = assignment.place
        self.board, self.alarm = board, Alarm(board.alarm_cells, workers)
        self.report_every = assignment.report_every
        self._answered, self._answered_at = cells(board.answered), cells(board.answered_at)

    @property
    def ticket(self) -> int:
        return int(self.status[TICKET])

    def awaited(self, result: Any) -> Any:
        """Return the result of an env's method, which may be `async def`."""
        if isinstance(result, CoroutineType):
            import asyncio

            result = (self.wait_for or asyncio.run)(result)
        self.exit_if_fork()
        return result

    def exit_if_fork(self) -> None:
        """End a child that an env has forked, and that has returned from the env's call too."""
        if self.is_fork[0]:
            os._exit(0)

    def detach(self) -> None:
        if hasattr(self, "board"):
            self.board.release()
            del self._answered, self._answered_at, self.alarm
            self._unreported = 0

    def take_up(self, ticket: int, eager: bool) -> None:
        self.status[TICKET] = ticket
        self._next_report = monotonic() + self.report_every if eager else _NEVER

    def begin(self, doing: Doing, row: int) -> float:
        """Start the clock of one env's call, and return the time."""
        status = self.status
        status[SINCE] = now = monotonic()
        status[ROW] = row
        status[DOING] = doing
        if status[STOP] and doing is not Doing.CLOSING:
            raise Abandoned
        return now

    def rest(self) -> None:
        self.status[DOING] = Doing.WAITING

    def send(self, message: Reply) -> None:
        # A full pipe is the caller's doing, and must not count against an env's time limit.
        doing = self.status[DOING]
        self.rest()
        started = monotonic()
        self._send(message)
        self.status[SINCE] = now = monotonic()
        self.seconds_held_up += now - started
        self.status[DOING] = doing

    def send_output(self, notice: Notice) -> None:
        """Send from any thread, and show how long the env that is running was held up by that."""
        status, started, waited = self.status, monotonic(), self.status[WAITED]
        earlier, status[HELD] = status[HELD], _NEVER
        try:
            self._send(notice)
        finally:
            seconds, since = monotonic() - started, status[SINCE]
            # An env that floods a waiting caller has only itself to blame.
            self.seconds_held_up += max(seconds - max(status[WAITED] - waited, 0.0), 0.0)
            total = seconds + (earlier if status[HELD_IN] == since else 0.0)
            status[HELD_IN] = since
            status[HELD] = total

    @contextmanager
    def diverted(self, hear: Callable[[Reply], None]) -> Iterator[None]:
        """Within this block, pass replies to `hear`, and send only notices to the caller."""
        send = self._send
        try:
            self._send = lambda reply: (send if type(reply) is Notice else hear)(reply)
            yield
        finally:
            self._send = send

    def send_notice(self, issue: Callable[[], None]) -> None:
        """Send output of the main thread, which the caller issues before that env's row."""
        is_in_one_env = self.status[DOING] > Doing.WAITING and self.status[ROW] != WHOLE_BLOCK
        row = int(self.status[ROW]) if is_in_one_env else None
        self.send_output(Notice(issue, row))
        if row is not None:
            self.answer_by_message.add(row)

    def put(self, column: BlobColumn, row: int, blob: bytes) -> None:
        if not column.put(row, blob):
            self.send(Spilled(row, column.name, blob))
            self.answer_by_message.add(row)

    def answer(self, row: int) -> None:
        """Hand a finished row to the caller."""
        self._answered_at[row] = now = monotonic()
        if row in self.answer_by_message:
            self.answer_by_message.remove(row)
            self.send(Answered(self.ticket, row))
        else:
            if machine.REORDERS_WRITES:
                fence()
            self._answered[row] = int(self.status[TICKET])
            self._unreported += 1
        if now >= self._next_report:
            self._next_report = now + self.report_every
            self.report()

    def answer_block(self, rows: Sequence[int], index: Any, now: float) -> None:
        """Hand over many rows, which `index` selects from an array."""
        if self.answer_by_message:
            for row in rows:
                self.answer(row)
        else:
            self.board.answered_at[index] = now
            fence()
            self.board.answered[index] = self.ticket
            self._unreported += len(rows)

    def report(self) -> None:
        """Wake the caller, if the rows answered since the last report are what it waits for."""
        rows, self._unreported = self._unreported, 0
        if rows and self.bell is not None and self.alarm.count(self.index, rows):
            ring(self.bell)

    def failure(self, error: BaseException) -> Failure:
        """Describe an env's exception. One that is not the env's to answer for is raised again."""
        if os.getpid() != self._pid:  # A child that the env forked has fallen through to here.
            code = error.code if isinstance(error, SystemExit) else 1
            os._exit(code if isinstance(code, int) else int(code is not None))
        if isinstance(error, Abandoned):
            raise error
        if self._hears_signals:
            if isinstance(error, KeyboardInterrupt):
                raise error
            pass_on_if_from_handler(error)
        with DeferredSignals():  # Describing an exception swallows any other.
            return Failure.of(error, Doing(int(self.status[DOING])))

    def fail(self, rows: Sequence[int], error: BaseException) -> None:
        """Answer rows with an env's exception."""
        self.send(Failed(self.ticket, list(rows), self.failure(error)))
        # If a reset has replaced this request, the caller must hear of the failure before its row.
        self.answer_by_message.update(rows)

    def seed_for(self, row: int, asked: int | None, *, newly_built: bool) -> int | None:
        """Return a reset's seed. A rebuilt env gets a new one, or it would repeat its episodes."""
        seeds = self.board.seeds
        if asked is None and newly_built and seeds[row]:
            asked = derive_seed(int(seeds[row]) - 1, "restart")
        if asked is not None:
            seeds[row] = asked % 2**62 + 1
        return asked
