"""Warnings and envs' output, on their way to the program.

They are issued outside the lock, since a handler may be slow and a filter may raise; and by a call
on the envs that they concern, so that no other view pays for them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from stepwell._errors import warn
from stepwell._pool.rows import Rows
from stepwell._system.signals import CriticalSection

MOST_WAITING = 1000  # Beyond this any call issues them, lest an env that nobody uses fill memory.

_Waiting: TypeAlias = tuple[Sequence[int], Callable[[], None]]  # Its rows, and what issues it.
Catch: TypeAlias = Callable[[Sequence[int], Exception], None]


class Notices(list[_Waiting]):
    """The notices that wait to be issued. It is a list, so checking for any is cheap."""

    def __init__(self, critical: CriticalSection) -> None:
        self._critical = critical

    def add(self, rows: Sequence[int], issue: Callable[[], None]) -> None:
        self.append((rows, issue))

    def warn(self, rows: Sequence[int], message: str) -> None:
        self.add(rows, partial(warn, message))

    def issue(self, rows: Rows | None, catch: Catch | None = None) -> None:
        """Issue those that are about `rows`, or all."""
        own = None if rows is None else set(rows.numbers.tolist())
        while notice := self._pop(own):
            issue_catching(*notice, catch)

    def _pop(self, own: set[int] | None) -> _Waiting | None:
        with self._critical.lock:
            for place, (rows, _) in enumerate(self):
                if own is None or len(self) > MOST_WAITING or not own.isdisjoint(rows):
                    return self.pop(place)
        return None


def issue_catching(rows: Sequence[int], issue: Callable[[], None], catch: Catch | None) -> None:
    try:
        issue()
    except Exception as error:
        if catch is None:
            raise
        catch(rows, error)
