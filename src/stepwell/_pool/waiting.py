"""What one call waits for, and how any number of threads wait with no reader thread."""

import itertools
import math
import threading
from collections.abc import Callable
from typing import Any

from stepwell._pool.notices import Catch
from stepwell._pool.rows import Rows, Scope
from stepwell._system import monotonic, pipes
from stepwell._transport.alarm import Bell

NEVER_ENOUGH = 2**40  # As `Wait.wanted`, for a wait that only its `until` ends.
NO_NEWS_SEEN = -1  # As `Wait.news`, for a wait that has to look at everything before it sleeps.


class Wait:
    """A wait for `wanted` replies to `owner` among `rows`.

    Attributes:
        news: `Waiters.news` when the waiter last looked at more than its rows.
        since: A number of the ledger's. Requests that are replaced after it no longer count.
        until: Ends the wait sooner. It is asked without the lock, whenever there is news.
        watched: The envs whose stalls it reports, if not all of its scope's.
        errors_together: Whether an error waits a little for the other replies.
        catch: Is given what a notice raises, which then does not end the wait.
    """

    __slots__ = (
        "catch", "deadline", "errors_together", "news", "owner", "rows", "scope", "since", "until",
        "wanted", "watched",
    )  # fmt: skip

    def __init__(
        self,
        scope: Scope,
        rows: Rows,
        owner: int,
        wanted: int,
        news: int,
        since: float = math.inf,
        timeout: float | None = None,
        until: Callable[[], bool] | None = None,
    ) -> None:
        self.scope, self.rows, self.owner, self.wanted = scope, rows, owner, wanted
        self.news, self.since, self.until = news, since, until
        self.deadline = math.inf if timeout is None else monotonic() + timeout
        self.errors_together = False
        self.watched: Rows | None = None
        self.catch: Catch | None = None


class Waiters:
    """One thread listens for all, to the alarm's bell and to the workers. The others sleep.

    When the listener wakes, so do they, and one of them takes its place.
    """

    __slots__ = (
        "bell", "epoll", "epoll_descriptor", "listener", "lock", "news", "numbers", "sleepers",
        "watched",
    )  # fmt: skip

    def __init__(self, bell: Bell, lock: threading.RLock) -> None:
        self.bell, self.lock = bell, lock
        self.news = 0  # Changes at each event, other than rows, that a waiter may have to look at.
        self.numbers = itertools.count(1)
        self.listener: int | None = None  # The listening thread's id.
        self.sleepers: list[threading.Lock] = []
        self.watched: list[tuple[int, int]] = []  # The workers' descriptors, with their events.
        self.epoll: Any = None  # Of those and the bell, once made, where the system has one.
        self.epoll_descriptor = -1

    def watch(self, watched: list[tuple[int, int]]) -> None:
        # A listener keeps the old epoll open for as long as it needs it.
        self.watched, self.epoll = watched, None
        self.announce()

    def announce(self) -> None:
        """Make every waiter look again at what it is waiting for."""
        with self.lock:
            self.news = next(self.numbers)
            if self.listener is not None:
                self.bell.ring()
            self.wake_sleepers()

    def nudge(self) -> None:
        """Do as `announce` does, without waiting for the lock.

        The bell keeps the ring for a listener that comes later, and a listener wakes the sleepers.
        """
        self.news = next(self.numbers)
        self.bell.ring()

    def wake_sleepers(self) -> None:
        with self.lock:
            while self.sleepers:
                self.sleepers.pop().release()

    def sleep(self, seconds: float, set_alarm: Callable[[], bool]) -> bool:
        """Sleep until woken. Return whether a worker's descriptor is what ended the sleep.

        `set_alarm` runs under the lock, and says whether there is still a reason to sleep.
        """
        me, sleeper, leads = threading.get_ident(), None, False
        try:
            with self.lock:
                if not set_alarm():
                    return False
                if leads := self.listener is None:
                    self.listener = me
                elif self.listener != me:  # Else this is a signal handler, in the listener's wait.
                    sleeper = threading.Lock()
                    sleeper.acquire()
                    self.sleepers.append(sleeper)
                if not sleeper and not self.epoll:
                    self._make_epoll()
            if sleeper:
                sleeper.acquire(timeout=seconds)
                return False
            return bool(self._listen(seconds) - {self.bell.read_descriptor})
        finally:
            if leads:
                self.listener = None
                self.wake_sleepers()

    def _make_epoll(self) -> None:
        if epoll := pipes.epoll(self.bell.read_descriptor, self.watched):
            self.epoll_descriptor, self.epoll = epoll.fileno(), epoll

    def _listen(self, seconds: float) -> set[int]:
        if epoll := self.epoll:
            return {descriptor for descriptor, _ in epoll.poll(seconds, 2)}
        found = pipes.poll([*self.watched, (self.bell.read_descriptor, pipes.READABLE)], seconds)
        if self.bell.read_descriptor in found:
            self.bell.silence()
        return found
