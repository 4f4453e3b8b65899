"""Wakes the caller once, when enough rows are answered, however many workers answer them.

Each worker counts its answers in a cell of its own. A waiter sets the total that it needs, and the
worker that reaches it turns the alarm off and rings. A ring that comes too soon costs only time.
"""

import contextlib
import threading

import numpy as np

from stepwell._system import pipes
from stepwell._system.fence import fence
from stepwell._values.spaces import Array

OFF = 2**63 - 1
_RING = (1).to_bytes(8, "little")
_LINE = 8  # The cells in a cache line.
_FEW_WORKERS = 4  # For so few, it is quicker to add up all counts than to keep quotas.


def alarm_bytes(workers: int) -> int:
    return 8 * (_LINE * (1 + workers) + workers)


class Alarm:
    """Each side writes its cells and then reads the other's, with a fence between the two.

    Without that fence a processor may swap them, and then both sides miss each other.

    Attributes:
        setting: One cell, with the total at which to ring.
        counts: The rows that each worker has answered, each in a cache line of its own.
        quotas: The count that each worker must reach before any wait can end. A worker that finds
            another short of its quota reads no further, so a report does not read every count.
    """

    def __init__(self, cells: memoryview, workers: int) -> None:
        self.workers = workers
        self._lay_out(cells[: alarm_bytes(workers) // 8])

    def _lay_out(self, cells: memoryview) -> None:
        end = _LINE * (1 + self.workers)
        self.cells, self.setting, self.counts = cells, cells[:1], cells[_LINE:end:_LINE]
        self.quotas = cells[end:] if self.workers > _FEW_WORKERS else cells[:0]

    def set(self, total: int, quotas: Array | int = 0) -> bool:
        """Ask for a ring at `total` or sooner. Return False if that has been reached already."""
        if self.quotas:
            shared = np.asarray(self.quotas)
            shared[:] = quotas if self.setting[0] == OFF else np.minimum(shared, quotas)
            fence()
        if total < self.setting[0]:
            self.setting[0] = total
        fence()
        return sum(self.counts) < total

    def count(self, worker: int, rows: int) -> bool:
        """Add rows that are on the board. Return whether the worker has to ring."""
        counts, quotas = self.counts, self.quotas
        fence()
        counts[worker] += rows
        fence()
        if (setting := self.setting[0]) == OFF:
            return False
        for other in range(worker - len(quotas), worker) if quotas else ():
            if counts[other] < quotas[other]:
                return False
        if sum(counts) < setting:
            return False
        self.setting[0] = OFF
        return True

    def detach(self) -> None:
        """Let go of the shared memory."""
        self._lay_out(memoryview(bytearray(self.cells)).cast("q"))


def ring(descriptor: int) -> None:
    """Ring the bell that has this `write_descriptor`."""
    with contextlib.suppress(BlockingIOError, ConnectionError):  # It is ringing, or closed.
        pipes.write(descriptor, _RING)


class Bell:
    """Wakes a thread that polls `read_descriptor`. Once closed, it does nothing."""

    def __init__(self) -> None:
        self.read_descriptor, self.write_descriptor = pipes.bell_pipe()
        # A thread that outlives its pool must not use a number that is another file's by now.
        self._lock = threading.RLock()
        self._closed = False

    def ring(self) -> None:
        with self._lock:
            if not self._closed:
                ring(self.write_descriptor)

    def silence(self) -> bool:
        """Stop the ringing, and return whether there was any."""
        with self._lock:
            try:
                return not self._closed and bool(pipes.read(self.read_descriptor, 4096))
            except BlockingIOError:
                return False

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for descriptor in {self.read_descriptor, self.write_descriptor}:
                pipes.close(descriptor)
