"""Asks workers to close their envs and end, and waits for that within bounds."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial

from stepwell._backends.base import Link
from stepwell._errors import name_envs, warn
from stepwell._pool import deadlines
from stepwell._pool.deadlines import Deadlines, WorkerClock
from stepwell._pool.notices import MOST_WAITING
from stepwell._pool.rows import Blocks
from stepwell._system import monotonic, pipes
from stepwell._system.clock import RunningClock
from stepwell._transport.messages import Close, EnvsClosed, Notice
from stepwell._transport.status import STOP, Doing


class _ClosingWorker:
    """A worker that has been asked to end."""

    def __init__(self, link: Link, rows: range, clock: RunningClock) -> None:
        self.link, self._rows = link, rows
        self.notices: deque[Callable[[], None]] = deque()
        self._clock = WorkerClock(Deadlines(), clock.since)
        self._envs_closed = False
        link.status.cells[STOP] = 1
        link.post(Close())

    def is_over(self) -> bool:
        """Return whether the worker has ended or its time is up."""
        self.link.flush_for_close()
        alive = self.link.is_alive()
        try:
            # A living worker gets one read per look, since it may never stop printing.
            while self._read_replies() and not alive:
                pass
        except EOFError:
            return True
        now, activity = monotonic(), self.link.status.read()
        if self._envs_closed:  # A status from another machine may be behind.
            activity = activity._replace(doing=Doing.WAITING)
        late = self._clock.is_late_to_close(now, activity)
        if late and activity.doing is Doing.CLOSING:
            row, *rest = self._rows[max(activity.row, 0) :]
            unclosed = f" That leaves {name_envs(rest)} unclosed." if rest else ""
            seconds = deadlines.CLOSE_GRACE
            self._complain(f"gave up on env {row}'s close() after {seconds:g} s.{unclosed}")
        return late or not alive

    def _read_replies(self) -> bool:
        """Read from the worker once, and return whether there may be more."""
        replies = self.link.receive()
        for reply in replies or ():
            if type(reply) is Notice:
                self.notices.append(reply.issue)
            elif type(reply) is EnvsClosed:
                self._envs_closed = True
                self._clock.on_envs_closed(monotonic())
                for row, failure in reply.failures.items():
                    self._complain(f"env {self._rows[row]} failed in close():\n{failure.traceback}")
        # Notices wait for the end, since a filter may raise. But they must not fill the memory.
        while len(self.notices) > MOST_WAITING:
            self.notices.popleft()()
        return replies is not None

    def _complain(self, message: str) -> None:
        self.notices.append(partial(warn, message))


def close_workers(links: Mapping[int, Link], blocks: Blocks) -> list[Callable[[], None]]:
    """Ask the workers to end, and return their last notices. The caller kills any that stay."""
    clock = RunningClock(ticks_itself=False)
    everyone = [
        _ClosingWorker(link, blocks.ranges[worker], clock) for worker, link in links.items()
    ]
    remaining = everyone
    while remaining := [closing for closing in remaining if not closing.is_over()]:
        descriptors = (closing.link.read_descriptor for closing in remaining)
        pipes.poll([(each, pipes.READABLE) for each in descriptors if each is not None], 0.01)
    return [notice for closing in everyone for notice in closing.notices]
