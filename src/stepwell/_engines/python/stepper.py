"""Steps a worker's Python envs, row by row: the general path, which can take any result.

`_stepper.c` does the usual case faster, and calls back to here for each odd value and exception.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from stepwell._engines.python.recording import Recorder
from stepwell._engines.python.roster import Roster
from stepwell._native import is_built
from stepwell._system import monotonic
from stepwell._transport.board import cells
from stepwell._transport.inbox import Inbox, TakeUp
from stepwell._transport.messages import Work
from stepwell._transport.parts import WriterParts
from stepwell._transport.row_writer import RowWriter
from stepwell._transport.status import Doing
from stepwell._values.records import record_format

_STEPPING = Doing.STEPPING  # Looking a member up on its enum costs as much as a call.


class Stepping(Protocol):
    def serve(self, inbox: Inbox, take_up: TakeUp, /) -> bytes | None:
        """Wait for requests, and return the bytes of those that are left to do, if any.

        Usual work may be carried out meanwhile, its resets by `take_up`.
        """

    def step(self, rows: Sequence[int], work: Work, /) -> None:
        """Step each row's env, and answer the row."""


class Stepper:
    def __init__(self, writer: RowWriter, roster: Roster) -> None:
        self.writer, self.roster = writer, roster
        self.recorder = Recorder(writer)
        self._step_seconds = cells(writer.board.step_seconds)
        self._reset_seconds = cells(writer.board.reset_seconds)
        actions = writer.board.actions
        # Taking a number out of an array copies it.
        is_one_number = writer.board.action_layout.is_one_array and actions[0].ndim == 1
        self._numbers = actions[0] if is_one_number else None

    def accelerated(self) -> Stepping:
        """Return the C where it is built, and otherwise this general path."""
        if not is_built("stepwell._engines.python._stepper"):
            return self
        from stepwell._engines.python import _stepper

        return _stepper.Stepper(_Parts(self))

    def serve(self, inbox: Inbox, take_up: TakeUp) -> bytes | None:
        return inbox.read()

    def step(self, rows: Sequence[int], work: Work) -> None:
        writer, members, autoreset = self.writer, self.roster.members, work.autoreset
        numbers = self._numbers
        for row in rows:
            try:
                started = writer.begin(_STEPPING, row)
                action = self.action(row, work) if numbers is None else numbers[row]
                result = members[row].step(action)
                if self.record_step(row, result, autoreset, started):
                    started = writer.begin(Doing.AUTORESETTING, row)
                    self.record_reset(row, members[row].reset(), started)
            except BaseException as error:
                self.fail(row, error)
            else:
                writer.answer(row)

    def action(self, row: int, work: Work) -> Any:
        """Copy a row's action, since the env may keep it and the board will change."""
        board = self.writer.board
        layout = board.action_layout
        if layout.is_one_array:
            return board.actions[0][row].copy()
        fixed = (column[row].copy() for column in board.actions)
        objects = iter(self._unpickled(row, work) if layout.has_pickled else ())
        return layout.join([next(objects if leaf.pickled else fixed) for leaf in layout.leaves])

    def _unpickled(self, row: int, work: Work) -> Any:
        """Load an action's pickled leaves. Their imports do not count against the step's limit."""
        self.writer.begin(Doing.UNPICKLING, row)
        objects = work.attached[row].open()
        self.writer.begin(_STEPPING, row)
        return objects

    def record_step(self, row: int, result: Any, autoreset: bool, started: float) -> bool:
        """Return whether the env is now to be reset."""
        if self.writer.is_fork[0]:
            self.writer.exit_if_fork()
        needs_reset = self.recorder.record_step(row, result, autoreset)
        self._step_seconds[row] += monotonic() - started
        return needs_reset

    def record_reset(self, row: int, result: Any, started: float) -> None:
        self.writer.exit_if_fork()
        self.recorder.record_reset(row, result)
        self._reset_seconds[row] += monotonic() - started

    def fail(self, row: int, error: BaseException) -> None:
        self.roster.mark_failed(row)
        self.writer.fail([row], error)


class _Parts(WriterParts):
    def __init__(self, general: Stepper) -> None:
        super().__init__(writer := general.writer)
        self.members, self.report_every = general.roster.members, writer.report_every
        self.general_step, self.fail, self.answer = general.step, general.fail, writer.answer
        self.record_step, self.record_reset = general.record_step, general.record_reset
        self.write_info, self.is_fork = general.recorder.write_info, writer.is_fork

    @staticmethod
    def record_format(*keys_and_types: Any) -> tuple[bytes, bytes] | None:
        found = record_format(*keys_and_types)
        return None if found is None else (found.header, found.sizes)
