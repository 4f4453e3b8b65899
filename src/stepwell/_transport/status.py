"""What a worker is doing, where the caller can see it even if the worker is stuck or dead."""

import math
import mmap
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple


class Doing(IntEnum):
    STARTING = 0  # The interpreter, before any of the user's code.
    WAITING = 1
    BUILDING = 2
    RESETTING = 3
    STEPPING = 4
    AUTORESETTING = 5  # The step's own results are on the board.
    CALLING = 6
    CLOSING = 7
    INITIALIZING = 8
    PLAYING = 9  # Between the steps of envs that it plays by itself.
    SAVING = 10
    RESTORING = 11
    IMPORTING = 12  # It loads the function of a call, and whatever that imports.
    UNPICKLING = 13  # The same for an action.

    @property
    def label(self) -> str:
        return _LABELS[self]


_LABELS = {
    Doing.STARTING: "start-up",
    Doing.WAITING: "no call",
    Doing.BUILDING: "its constructor",
    Doing.RESETTING: "reset()",
    Doing.STEPPING: "step()",
    Doing.AUTORESETTING: "reset()",
    Doing.CALLING: "a call",
    Doing.CLOSING: "close()",
    Doing.INITIALIZING: "the initializer",
    Doing.PLAYING: "the policy",
    Doing.SAVING: "snapshot()",
    Doing.RESTORING: "restore()",
    Doing.IMPORTING: "the imports of a call",
    Doing.UNPICKLING: "the unpickling of its action",
}


class Limit(NamedTuple):
    option: str  # The pool's.
    seconds: float

    def __str__(self) -> str:
        return f"{self.option}={self.seconds:g}"


# The cells of a status. The caller writes STOP, which calls the work off, and WAITED, the seconds
# that it has spent waiting in all. The worker writes the others.
# HELD counts only while HELD_IN equals SINCE, which spares every call from clearing it.
DOING, ROW, SINCE, TICKET, STOP, HELD, HELD_IN, WAITED = range(8)
_CELL_BYTES = 8 * 8
STATUS_BYTES = 4096  # The rest of the page is the slot that inbox.py describes.
_SLOT_START = 64
WHOLE_BLOCK = -1  # In ROW: the engine is working on many envs at once.


class Activity(NamedTuple):
    doing: Doing
    row: int
    since: float  # By `monotonic`, which all processes of a machine share.
    ticket: int | None  # Of the latest request that the worker has taken up, if any.
    held: float = 0.0  # The seconds of this call that went on sending output; inf during a send.
    is_stale: bool = False  # It is the last word from a host that was lost by no act of an env's.


class WorkerStatus:
    """One worker's status. The worker writes `cells` directly, to save a call per env."""

    def __init__(self, memory: mmap.mmap | None = None) -> None:
        page = memoryview(bytearray(STATUS_BYTES) if memory is None else memory)[:STATUS_BYTES]
        self.cells, self.slot = page[:_CELL_BYTES].cast("d"), page[_SLOT_START:].cast("q")

    def read(self) -> Activity:
        cells: Sequence[float] = self.cells.tolist()
        doing, row, since, ticket, _, held, held_in, _ = cells
        held = held if held_in == since or held == math.inf else 0.0
        return Activity(Doing(int(doing)), int(row), since, int(ticket) or None, held)

    def show_waited(self, seconds: float) -> None:
        self.cells[WAITED] = seconds

    def detach(self) -> None:
        """Keep the last reading, and let go of the shared memory."""
        shared, self.cells = self.cells, memoryview(bytearray(self.cells)).cast("d")
        shared.release()
        self.slot.release()
