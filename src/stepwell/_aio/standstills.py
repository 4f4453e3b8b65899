"""Finds a coroutine that waits for envs whose holders do nothing with them.

A long wait in line is usual. It is a stall only if the envs stand still meanwhile, as they do when
their holders wait in the same line.
"""

from collections.abc import Iterable

import numpy as np

from stepwell._aio.leases import Lease
from stepwell._errors import name_envs
from stepwell._pool.driver import Driver
from stepwell._system import monotonic


class Standstills:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._tickets = driver.states.tickets.copy()  # They also show what `acollect` sends.
        self._used_at = np.zeros(len(self._tickets))

    def note_use(self, row: int) -> None:
        """Note a use that changes no ticket, such as a call."""
        self._used_at[row] = monotonic()

    def find(self, waiting: Iterable[Lease], busy: Iterable[int]) -> list[tuple[Lease, str]]:
        """Return the leases that are due a warning, each with its text."""
        states, now = self._driver.states, monotonic()
        earlier, self._tickets = self._tickets, states.tickets.copy()
        # A request that hangs has a warning of its own.
        self._used_at[(earlier != self._tickets) | states.unanswered(slice(None))] = now
        self._used_at[list(busy)] = now
        due = []
        for lease in waiting:
            seconds = now - max(lease.asked_at, self._used_at[lease.scope.all.index].max())
            if lease.timer.is_due(seconds, self._driver.stall_after):
                due.append((lease, _describe(name_envs(lease.scope.all.ids), seconds)))
        return due


def _describe(envs: str, seconds: float) -> str:
    return (
        f"still waiting for a free env after {seconds:.3g} s, in which no holder has used {envs}, "
        "or given one back. If a holder itself awaits acquire() or acollect() on these envs, that "
        "never ends: leave its block first."
    )
