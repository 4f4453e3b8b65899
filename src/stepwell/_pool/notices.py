"""Warnings and envs' output, on their way to the program.

They are issued outside the lock, since a handler may be slow and a filter may raise; and by a call
on the envs that they concern, so that no other view pays for them.
"""

from collections.abc import Callable, Sequence

from stepwell._pool.rows import Rows
from stepwell._signals import CriticalSection

_MOST_WAITING = 1000  # Beyond this any call issues them, lest an env that nobody uses fill memory.


class Notices(list[tuple[Sequence[int], Callable[[], None]]]):
    """A list, so that asking whether there are any costs no call."""

    def __init__(self, critical: CriticalSection) -> None:
        self._critical = critical

    def add(self, rows: Sequence[int], issue: Callable[[], None]) -> None:
        self.append((rows, issue))

    def issue(self, rows: Rows | None) -> None:
        """Those about `rows`, or all."""
        own = None if rows is None else set(rows.numbers.tolist())
        while issue := self._pop(own):
            issue()

    def _pop(self, own: set[int] | None) -> Callable[[], None] | None:
        with self._critical.lock:
            for place, (rows, _) in enumerate(self):
                if own is None or len(self) > _MOST_WAITING or not own.isdisjoint(rows):
                    return self.pop(place)[1]
        return None
