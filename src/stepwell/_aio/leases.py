"""Who holds which env, and who is next. No I/O or locks."""

import itertools
from collections import deque
from collections.abc import Iterable

from stepwell._pool.rows import Scope
from stepwell._pool.stalls import StallTimer
from stepwell._system import monotonic

NO_ROW = -1


class Lease:
    """A claim to any one env of a scope. Once that is granted, `row` is the env.

    Its coroutine sets `is_over` before it posts the release. `ticket` is that of its latest step,
    reset or restore that was answered, or 0.
    """

    __slots__ = ("asked_at", "is_over", "row", "scope", "ticket", "timer")

    def __init__(self, scope: Scope) -> None:
        self.scope, self.row, self.is_over = scope, NO_ROW, False
        self.asked_at, self.timer, self.ticket = monotonic(), StallTimer(), 0


class Leases:
    """Hands out all of a pool's envs, by the pool's own numbers, since views may overlap."""

    def __init__(self, rows: Iterable[int]) -> None:
        self._free = dict.fromkeys(rows)  # In the order in which they are given out.
        self._count = len(self._free)
        # Views of the same envs share a line, so that many such views cost no more than one.
        self._lines: dict[frozenset[int], deque[tuple[int, Lease]]] = {}
        self._numbers = itertools.count()

    def any_held(self) -> bool:
        """Return whether any env is held. If none is, nobody is waiting either."""
        return len(self._free) < self._count

    def ask(self, lease: Lease) -> bool:
        """Grant a lease and return True, or else put it in line."""
        if (rows := lease.scope.row_set) not in self._lines:
            lease.row = next(filter(rows.__contains__, self._free), NO_ROW)
        if lease.row == NO_ROW:
            self._lines.setdefault(rows, deque()).append((next(self._numbers), lease))
            return False
        del self._free[lease.row]
        return True

    def first_in_line(self) -> list[Lease]:
        """Return the lease that has waited longest in each line."""
        waiting = (
            (lease for _, lease in line if not lease.is_over) for line in self._lines.values()
        )
        return [first for line in waiting if (first := next(line, None))]

    def give_back(self, row: int) -> Lease | None:
        """Return the lease that the env goes to, if anybody waits for it."""
        while lines := [rows for rows in self._lines if row in rows]:
            rows = min(lines, key=lambda rows: self._lines[rows][0])
            _, lease = self._lines[rows].popleft()
            if not self._lines[rows]:
                del self._lines[rows]
            if not lease.is_over:
                lease.row = row
                return lease
        self._free[row] = None
        return None
