"""Wakes the caller once, when enough rows are answered, however many workers answer them.

Each worker counts its answers in a cell of its own. A waiter sets the total that it needs, and the
worker that reaches it turns the alarm off and rings. A ring that comes too soon costs only time.
"""

import threading

_OFF = 2**63 - 1


class Alarm:
    """`cells` are int64: the setting, and then a count per worker."""

    def __init__(self, cells: memoryview, workers: int) -> None:
        self._cells, self._counts = cells, cells[1 : 1 + workers]
        # Each side writes its cell and then reads the others. Unless a lock is passed between the
        # two, a processor may swap them, and then both sides miss each other.
        self._fence = threading.RLock()

    @classmethod
    def unshared(cls) -> "Alarm":
        """For while there is no board, and only messages wake the caller."""
        return cls(memoryview(bytearray(8)).cast("q"), 0)

    def total(self) -> int:
        return sum(self._counts)

    def set(self, total: int) -> bool:
        """Ask for a ring at `total` or sooner. Return False if that has been reached already."""
        with self._fence:
            if total < self._cells[0]:
                self._cells[0] = total
        with self._fence:
            return sum(self._counts) < total

    def count(self, worker: int, rows: int) -> bool:
        """Add rows that are on the board. Return whether the worker has to ring."""
        with self._fence:
            self._counts[worker] += rows
        with self._fence:
            if sum(self._counts) < self._cells[0]:
                return False
        self._cells[0] = _OFF
        return True
