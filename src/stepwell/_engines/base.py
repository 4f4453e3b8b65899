"""The interface of an engine, and of the writer through which it answers requests."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import monotonic
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from stepwell._seeding import derive_seed
from stepwell._transport.alarm import Alarm
from stepwell._transport.board import BlobColumn, Board, cells
from stepwell._transport.messages import (
    Answered,
    Description,
    Failed,
    Failure,
    Reply,
    Reset,
    Setter,
    Spilled,
    Step,
)
from stepwell._transport.status import (
    DOING,
    ROW,
    SINCE,
    STOP,
    TICKET,
    WHOLE_BLOCK,
    Doing,
    WorkerStatus,
)

if TYPE_CHECKING:
    import asyncio

# In async use a worker reports this often during a request, so that the caller can feed it again.
# With no alarm every report is a ring, which costs far more.
_TIME_SLICE, _TIME_SLICE_WITH_NO_ALARM = 50e-6, 1e-3
_NEVER = float("inf")
_STEPPING = Doing.STEPPING  # Looking a member up on its enum costs as much as a call.


class Abandoned(BaseException):
    """The pool is closing, so the rest of the request is skipped."""


class RowWriter:
    """An engine's side of the bargain: say what is running, and answer each row exactly once."""

    board: Board

    def __init__(
        self,
        status: WorkerStatus,
        send: Callable[[Reply], object],
        ring: Callable[[], None],
        *,
        hears_ctrl_c: bool = False,
    ) -> None:
        self.status = status.cells
        self.ticket = 0
        # Set while envs await something. It carries them on until they are done, or until the
        # descriptor that it is given is readable.
        self.unfinished: Callable[[int | None], None] | None = None
        self.waits: Callable[[], str] = str  # Says where they stand.
        self._runner: asyncio.Runner | None = None
        self._send, self._ring = send, ring
        self._hears_ctrl_c = hears_ctrl_c
        self._pid = os.getpid()
        self._alarm: Alarm | None = None
        self._unreported, self._next_report = 0, _NEVER
        self._answer_by_message: set[int] = set()

    def attach(self, board: Board, place: tuple[int, int] | None) -> None:
        self.board = board
        self._time_slice = _TIME_SLICE_WITH_NO_ALARM
        if place is not None:
            self._index, workers = place
            self._alarm, self._time_slice = Alarm(board.alarm_cells, workers), _TIME_SLICE
        self._answered, self._answered_at = cells(board.answered), cells(board.answered_at)
        self._step_seconds = cells(board.step_seconds)

    @property
    def event_loop(self) -> "asyncio.AbstractEventLoop":
        if self._runner is None:
            import asyncio

            self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        return self._runner.get_loop()

    def awaited(self, result: Any) -> Any:
        """The result of an env's method, which may be `async def`."""
        if isinstance(result, CoroutineType):
            return self.event_loop.run_until_complete(result)
        return result

    def detach(self) -> None:
        if self._runner is not None:
            self._runner.close()
        if hasattr(self, "board"):
            self.board.release()
            del self._answered, self._answered_at, self._step_seconds
            self._alarm, self._unreported = None, 0

    def take_up(self, ticket: int, eager: bool) -> None:
        self.ticket = ticket
        self.status[TICKET] = ticket
        self._next_report = monotonic() + self._time_slice if eager else _NEVER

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
        self._send(message)
        self.status[SINCE] = monotonic()
        self.status[DOING] = doing

    def send_aside(self, message: Reply) -> None:
        """Send from within an env's call, whose clock stops meanwhile and then runs on."""
        since, started = self.status[SINCE], monotonic()
        self.send(message)
        self.status[SINCE] = since + (monotonic() - started)
        if self.status[ROW] != WHOLE_BLOCK:
            self._answer_by_message.add(int(self.status[ROW]))

    def put(self, parcels: BlobColumn, row: int, blob: bytes) -> None:
        if not parcels.put(row, blob):
            self.send(Spilled(row, parcels.name, blob))
            self._answer_by_message.add(row)

    def answer(self, row: int, now: float) -> None:
        """Hand a finished row to the caller."""
        self._answered_at[row] = now
        if row in self._answer_by_message:
            self._answer_by_message.remove(row)
            self.send(Answered(self.ticket, row))
        else:
            self._answered[row] = self.ticket
            self._unreported += 1
        if now > self._next_report:
            self._next_report = now + self._time_slice
            self.report()

    def step_each(
        self,
        actions: Iterable[tuple[int, Any]],
        step: Callable[[int, Any], bool],
        autoreset: Callable[[int], float],
        fail: Callable[[int, BaseException], None],
    ) -> None:
        """Begin, time and answer each row's step. `step` returns whether to `autoreset`.

        From one ordinary step to the next, `answer` and `begin` are written out, and share one
        reading of the clock. With `recording.stepper`, that saves about 1 µs a step.
        """
        status, ticket, seconds = self.status, self.ticket, self._step_seconds
        answered, answered_at = self._answered, self._answered_at
        now, was_ordinary = 0.0, False
        for row, action in actions:
            try:
                if was_ordinary and not status[STOP]:
                    status[SINCE] = started = now
                    status[ROW] = row
                else:
                    started = self.begin(_STEPPING, row)
                has_ended = step(row, action)
                now = monotonic()
                seconds[row] += now - started
                if has_ended:
                    now = autoreset(row)
            except BaseException as error:
                was_ordinary = False
                fail(row, error)
                continue
            was_ordinary = not (has_ended or self._answer_by_message or now > self._next_report)
            if was_ordinary:
                answered_at[row] = now
                answered[row] = ticket
                self._unreported += 1
            else:
                self.answer(row, now)

    def answer_block(self, rows: Sequence[int], index: Any, now: float) -> None:
        """Hand over many rows, which `index` selects from an array."""
        if self._answer_by_message:
            for row in rows:
                self.answer(row, now)
        else:
            self.board.answered_at[index] = now
            self.board.answered[index] = self.ticket
            self._unreported += len(rows)

    def report(self) -> None:
        """Wake the caller, if the rows answered since the last report are what it waits for."""
        rows, self._unreported = self._unreported, 0
        if rows and (self._alarm is None or self._alarm.count(self._index, rows)):
            self.rest()  # The pipe may be full, which is no env's fault.
            self._ring()

    def failure(self, error: BaseException) -> Failure:
        """Describe an env's exception. One that is not the env's to answer for is raised again."""
        if os.getpid() != self._pid:  # A child that the env forked has fallen through to here.
            code = error.code if isinstance(error, SystemExit) else 1
            os._exit(code if isinstance(code, int) else int(code is not None))
        if isinstance(error, Abandoned) or (
            self._hears_ctrl_c and isinstance(error, KeyboardInterrupt)
        ):
            raise error
        return Failure.of(error, Doing(int(self.status[DOING])))

    def fail(self, rows: Sequence[int], error: BaseException) -> None:
        """Answer rows with an env's exception."""
        self.send(Failed(self.ticket, list(rows), self.failure(error)))
        # If a reset has replaced this request, the caller must hear of the failure before its row.
        self._answer_by_message.update(rows)

    def seed_for(self, row: int, asked: int | None, *, newly_built: bool) -> int | None:
        """The seed of a reset. A rebuilt env gets a new one: the old would repeat its episodes."""
        seeds = self.board.seeds
        if asked is None and newly_built and seeds[row]:
            asked = derive_seed(int(seeds[row]) - 1, "restart")
        if asked is not None:
            seeds[row] = asked % 2**62 + 1
        return asked


class Engine(ABC):
    """Steps the rows of one block. All methods of one engine are called by one thread at a time.

    `reset` and `step` answer every row through the writer. The other methods just raise.
    """

    def __init__(self, writer: RowWriter, setters: Mapping[int, Mapping[str, Setter]]) -> None:
        self.writer = writer
        self.setters = setters  # To apply to an env that is built again.

    @abstractmethod
    def describe(self) -> Description:
        """Build no more than is needed to know the spaces."""

    @abstractmethod
    def open(self, num_envs: int, *, build: bool) -> None:
        """`writer.board` is there now. Without `build`, an env may be built at its first use."""

    @abstractmethod
    def reset(self, rows: Sequence[int], request: Reset) -> None: ...

    @abstractmethod
    def step(self, rows: Sequence[int], request: Step) -> None: ...

    @abstractmethod
    def env(self, row: int) -> Any:
        """What `call`, `get_attr`, `set_attr` and `render` act on."""

    def as_call_of(self, row: int, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`function`, made to run under the same conditions as that env's steps."""
        return function

    @abstractmethod
    def close(self) -> dict[int, Failure]:
        """Close every env, and return what went wrong."""
