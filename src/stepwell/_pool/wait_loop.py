"""The loop in which every call waits, and which looks after the workers meanwhile."""

from collections.abc import Callable
from functools import partial

import numpy as np

from stepwell._errors import StallWarning, warn
from stepwell._pool.hot_path import Exchanging, HotPath
from stepwell._pool.notices import issue_catching
from stepwell._pool.rows import OWNERS, Rows, Scope
from stepwell._pool.stalls import Stalls
from stepwell._pool.waiting import NEVER_ENOUGH, NO_NEWS_SEEN, Wait
from stepwell._system import monotonic
from stepwell._values.spaces import count_nonzero

_LOOKS_PER_STALL = 50  # Envs are looked at so many times within `stall_after`.


class WaitLoop:
    """Serves all of a pool's threads. `hot_path` is the C where that is built."""

    def __init__(self, general_path: HotPath, hot_path: Exchanging, stall_after: float) -> None:
        self._general_path, self._hot_path = general_path, hot_path
        self._supervisor, self._ledger = general_path.supervisor, general_path.ledger
        self._dispatch = general_path.dispatch
        self._waiters, self._notices = self._supervisor.waiters, self._dispatch.notices
        self.stall_after, self.seconds_waited = stall_after, general_path.seconds_waited
        self._stalls = Stalls(self._supervisor.blocks.num_envs)
        self._looked_at = self._waited_by_then = 0.0  # The latest look for stalls.

    def run(self, wait: Wait) -> None:
        """Return when the wait is over, or an error of its owner's is due. It changes no row.

        The hot path sleeps, and comes back here whenever anything but rows needs a look.
        """
        supervisor, waited, counted = self._supervisor, self.seconds_waited, monotonic()
        if supervisor.backlogged:
            supervisor.flush()
        while not self._hot_path.wait(wait):
            now = monotonic()
            waited[0] += now - counted
            counted = now
            supervisor.attend(self._dispatch, waited[0])
            if self._dispatch.recovery:
                self._dispatch.recovery.keep_up()
            self._warn_of_stalls(wait, now)
            wait.news = self._waiters.news
            if self._is_over(wait):
                break
            supervisor.check_can_wait()
            if self._notices:
                self._notices.issue(wait.rows, wait.catch)
        if self._notices:
            self._notices.issue(wait.rows, wait.catch)
        waited[0] += monotonic() - counted

    def until(self, scope: Scope, condition: Callable[[], bool], rows: Rows | None = None) -> None:
        """Wait for a condition alone. Only the output of `rows` is issued."""
        wait = Wait(scope, rows or scope.all, next(OWNERS), NEVER_ENOUGH, NO_NEWS_SEEN)
        wait.until = condition
        self.run(wait)

    def _is_over(self, wait: Wait) -> bool:
        with self._supervisor.critical.lock:
            wait.scope.check_open()
            self._general_path.check_not_replaced(wait)
            if wait.errors_together:
                wait.wanted = 1 + self.errors_held_back(wait)
            has_rows = count_nonzero(self._ledger.ready(wait.rows.index, wait.owner)) >= wait.wanted
            if has_rows or self._ledger.is_overdue(wait.owner):
                return True
        if wait.until is not None and wait.until():
            return True
        return monotonic() >= wait.deadline and not self._supervisor.backlogged

    def _warn_of_stalls(self, wait: Wait, now: float) -> None:
        """Warn of any env of the wait's scope that stands still, be it needed now or not."""
        stalls, supervisor, stall_after = self._stalls, self._supervisor, self.stall_after
        looks = now - self._looked_at >= stall_after / _LOOKS_PER_STALL
        if not looks and stalls.longest < stall_after:
            return
        with supervisor.critical.lock:
            supervisor.check_open()
            owed = self._dispatch.owed()
            if looks and now > self._looked_at:
                passed, waited = now - self._looked_at, self.seconds_waited[0]
                more = min(waited - self._waited_by_then, passed)
                self._looked_at, self._waited_by_then = now, waited
                # For a worker that was held up by the caller, only the time of waits counts.
                stalls.look(owed, np.where(supervisor.take_held_up(), more, passed))
            due = stalls.due((wait.watched or wait.scope.all).numbers, owed, stall_after)
        if due:
            rows, scope = sorted(due), wait.scope
            told = supervisor.describe_stall(scope.names(rows), rows, scope.name, max(due.values()))
            issue_catching(rows, partial(warn, told, StallWarning), wait.catch)

    def errors_held_back(self, wait: Wait) -> int:
        """Count the errors that still wait for the other replies of their scope."""
        ledger = self._ledger
        if not (wait.errors_together and ledger.errors):
            return 0
        with self._supervisor.critical.lock:
            are_due = ledger.is_overdue(wait.owner) or not ledger.unanswered(wait.rows.index).any()
            return 0 if are_due else len(ledger.errors_of(wait.owner))
