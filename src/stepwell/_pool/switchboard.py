"""Lets any number of threads wait for the workers, with no reader thread.

One waiter listens to every link and passes on what it hears. The others sleep, and when the
listener has heard something or leaves, they look again and one of them takes its place.
"""

import select
import threading
from collections.abc import Callable

from stepwell._backends.base import Link
from stepwell._errors import UsageError
from stepwell._pool.turn import Turn
from stepwell._transport.bell import Bell


class Switchboard:
    def __init__(self, hear: Callable[[int], object]) -> None:
        self.backlogged: dict[int, Link] = {}  # The workers whose requests are not all passed on.
        self.closed = False
        self._hear = hear
        self._workers: dict[int, int] = {}  # By descriptor.
        self._bell = Bell()
        self._poll = select.poll()  # Not select, which fails from descriptor 1024 on.
        self._poll.register(self._bell.descriptor, select.POLLIN)
        self._listener: int | None = None  # The thread that listens.
        self._polling = False
        self._sleepers: list[threading.Lock] = []

    def connect(self, worker: int, link: Link) -> None:
        self._watch(worker, link.read_descriptor, select.POLLIN)

    def disconnect(self, worker: int, link: Link) -> None:
        self.backlogged.pop(worker, None)
        self._unwatch(link.read_descriptor)
        self._unwatch(link.write_descriptor)

    def note_backlog(self, worker: int, link: Link) -> None:
        self.backlogged[worker] = link
        self._watch(worker, link.write_descriptor, select.POLLOUT)

    def _watch(self, worker: int, descriptor: int | None, event: int) -> None:
        if descriptor is not None:
            self._workers[descriptor] = worker
            self._poll.register(descriptor, event)
        self.wake_all()

    def _unwatch(self, descriptor: int | None) -> None:
        if descriptor is not None and self._workers.pop(descriptor, None) is not None:
            self._poll.unregister(descriptor)

    def wake_all(self) -> None:
        """Make every waiter look again at what it is waiting for."""
        if self._listener is not None:
            self._bell.ring()
        while self._sleepers:
            self._sleepers.pop().release()

    def wait(self, turn: Turn, timeout: float) -> None:
        """Return when something may have changed, and after `timeout` at the latest."""
        if self._listener is not None:
            if self._listener == threading.get_ident():
                self._stand_in(turn, timeout)
            else:
                self._sleep(turn, timeout)
            return
        self._listener = threading.get_ident()
        try:
            if not (self.backlogged and self._run_inline(turn)):
                self._listen(turn, self._poll, timeout)
        finally:
            self._listener = None
            if self._sleepers:
                self.wake_all()

    def _sleep(self, turn: Turn, timeout: float) -> None:
        sleeper = threading.Lock()
        sleeper.acquire()
        self._sleepers.append(sleeper)
        try:
            turn.outside(sleeper.acquire, True, timeout)
        finally:
            if sleeper in self._sleepers:
                self._sleepers.remove(sleeper)

    def _stand_in(self, turn: Turn, timeout: float) -> None:
        """Listen from a signal handler: the listener that it interrupted cannot go on meanwhile."""
        if not self._polling:
            raise UsageError(
                "cannot wait here: this call comes from a signal handler or an inline env, in the "
                "middle of the pool's own work. Its request stays queued. "
                "Set a flag here, and use the pool once the outer call has returned."
            )
        poll = select.poll()  # The listener's own is in use.
        writing = {link.write_descriptor for link in self.backlogged.values()}
        for descriptor in self._workers:
            poll.register(descriptor, select.POLLOUT if descriptor in writing else select.POLLIN)
        try:
            self._listen(turn, poll, timeout)
        finally:
            self._polling = True
            self.wake_all()

    def _listen(self, turn: Turn, poll: "select.poll", timeout: float) -> None:
        self._polling = True
        try:
            events = turn.outside(poll.poll, timeout * 1000)
        finally:
            self._polling = False
        if self.closed:
            return
        for descriptor, _ in events:
            worker = self._workers.get(descriptor)  # The link may have gone meanwhile.
            if worker is None:
                self._bell.silence()
                continue
            link = self.backlogged.get(worker)
            if link is not None and descriptor == link.write_descriptor and link.flush():
                del self.backlogged[worker]
                self._unwatch(descriptor)
            self._hear(worker)

    def _run_inline(self, turn: Turn) -> bool:
        """Do the work of a link that has no worker of its own. Return whether there was one."""
        for worker, link in self.backlogged.items():
            if link.write_descriptor is None:
                del self.backlogged[worker]
                try:
                    turn.outside(link.flush)
                except BaseException:
                    self.backlogged[worker] = link
                    raise
                if not self.closed:
                    self._hear(worker)
                return True
        return False

    def close(self) -> None:
        self.closed = True
        self.wake_all()
        self._bell.close()
