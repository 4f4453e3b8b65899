"""The workers of a pool: starting them, waiting for them, and noticing when one is lost."""

import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Protocol

from stepwell._backends import Backend
from stepwell._backends.base import Link, UnstartedLink
from stepwell._backends.ray.starvation import explain_stall
from stepwell._errors import Closed, StallWarning, UsageError, warn
from stepwell._pool.deadlines import Deadlines
from stepwell._pool.faults import Loss
from stepwell._pool.rows import Awaited, Blocks
from stepwell._pool.shutdown import dismiss
from stepwell._pool.switchboard import Switchboard
from stepwell._pool.turn import Turn
from stepwell._transport.alarm import Alarm
from stepwell._transport.messages import Notice, Reply, Request
from stepwell._transport.status import WHOLE_BLOCK, Doing

# A waiter looks up this often. It thereby finds late workers, dead ones whose pipes a child still
# holds open, and finished rows that a slow env has kept its worker from announcing.
_PATROL_INTERVAL = 0.02
_MOST_STACKS = 3


class Listener(Protocol):
    def introduction(self, worker: int) -> Sequence[Request]:
        """The first requests for a new worker."""

    def on_reply(self, worker: int, reply: Reply) -> None: ...

    def on_loss(self, loss: Loss) -> None: ...

    def on_close(self) -> None: ...

    def awaits(self, worker: int) -> bool: ...


class Crew:
    """But for `turn` and `close`, its methods are for the thread whose turn it is."""

    listener: Listener

    def __init__(
        self, backend: Backend, blocks: Blocks, deadlines: Deadlines, stall_after: float | None
    ) -> None:
        self.backend, self.blocks = backend, blocks
        self.stall_after = stall_after or math.inf
        # Warnings and envs' output, issued between moves: a filter or a handler may raise.
        self.notices: deque[Callable[[], None]] = deque()
        self.seconds_waited = 0.0
        self.alarm = Alarm.unshared()
        self.switchboard = Switchboard(self._hear)
        self._deadlines = deadlines
        self._links: list[Link | None] = [None] * len(blocks.ranges)
        self._lock = threading.RLock()  # Reentrant, so that a signal handler can close the pool.
        self._refusal: Callable[[], UsageError] | None = None
        self._next_patrol = 0.0
        _CREWS.add(self)

    def turn(self) -> Turn:
        return Turn(self._lock)

    def check_open(self) -> None:
        if self._refusal is not None:
            raise self._refusal()

    def post(self, worker: int, request: Request) -> None:
        """Send a request. A worker that is not running is started."""
        link = self._links[worker] or self.start(worker)
        if not link.post(request):
            self.switchboard.note_backlog(worker, link)

    def start(self, worker: int) -> Link:
        link: Link
        try:
            link = self.backend.start(worker)
        except Exception as error:
            link = UnstartedLink(error)
        self._links[worker] = link
        self.switchboard.connect(worker, link)
        for request in self.listener.introduction(worker):
            self.post(worker, request)
        return link

    def wait(
        self,
        turn: Turn,
        lacking: Callable[[], int],
        awaited: Awaited,
        deadline: float = math.inf,
        *,
        always_listens: bool = False,
    ) -> None:
        """Wait until nothing is `lacking()`, or until the deadline.

        It says how many more rows have to be answered at the least, or just True. It is asked
        again when they are, when a message comes, and at each patrol. A call that may take some
        rows and leave others `always_listens`, or quick envs would keep messages from being heard.
        """
        # The total comes first: a row may then count twice, which rings early, but none is missed.
        total, rows = self.alarm.total(), lacking()
        if not rows and not always_listens:
            return
        started = now = monotonic()
        stall_after = self.stall_after
        try:
            while True:
                may_sleep = rows and now < deadline and self.alarm.set(total + rows)
                seconds = min(_PATROL_INTERVAL, deadline - now) if may_sleep else 0.0
                self.switchboard.wait(turn, seconds)
                self.check_open()
                now = monotonic()
                if now >= self._next_patrol:
                    self._patrol(now)
                if self.notices:
                    self.issue_notices()
                total, rows = self.alarm.total(), lacking()
                if not rows or (now >= deadline and not self._has_inline_work()):
                    return
                if now - started >= stall_after:
                    warn(self._describe_stall(awaited, now - started), StallWarning)
                    stall_after *= 2
        finally:
            self.seconds_waited += now - started

    def _has_inline_work(self) -> bool:
        return any(link.write_descriptor is None for link in self.switchboard.backlogged.values())

    def issue_notices(self) -> None:
        while self.notices:
            self.notices.popleft()()

    def _hear(self, worker: int) -> None:
        link = self._links[worker]
        if link is None:
            return
        try:
            replies = link.receive()
        except EOFError:
            self._lose(worker, link)
            return
        self._deadlines.heard_from(worker)
        if replies:
            self._pass_on(worker, replies)

    def _pass_on(self, worker: int, replies: list[Reply]) -> None:
        for reply in replies:
            if type(reply) is Notice:
                self.notices.append(reply.issue)
            else:
                self.listener.on_reply(worker, reply)

    def _patrol(self, now: float) -> None:
        self._next_patrol = now + _PATROL_INTERVAL
        for worker, link in enumerate(self._links):
            if link is None:
                continue
            if not link.is_alive():
                self._lose(worker, link)
            elif self._deadlines.any:
                owes = self.listener.awaits(worker)
                if limit := self._deadlines.exceeded(worker, link.status.read(), now, owes=owes):
                    self._lose(worker, link, limit)

    def _lose(self, worker: int, link: Link, limit: str | None = None) -> None:
        late = (link.status.read(), link.stack()) if limit else None
        ending = link.kill()
        activity, stack = late or (link.status.read(), link.stack())
        try:  # What it said before its end still counts.
            while (replies := link.receive()) is not None:
                self._pass_on(worker, replies)
        except EOFError:
            pass
        self.switchboard.disconnect(worker, link)
        self._deadlines.heard_from(worker)
        self._links[worker] = None
        link.close()
        rows = self.blocks.ranges[worker]
        self.listener.on_loss(Loss(worker, rows, activity, ending, stack, limit))
        self.switchboard.wake_all()

    def _describe_stall(self, awaited: Awaited, seconds: float) -> str:
        what, rows, name = awaited()
        lines = [f"still waiting for {what} after {seconds:.3g} s."]
        for worker in sorted({self.blocks.worker_of[row] for row in rows})[:_MOST_STACKS]:
            if (link := self._links[worker]) is None:
                continue
            doing, row, since, _ = link.status.read()
            if doing in (Doing.STARTING, Doing.WAITING):
                lines.append(f"Worker {worker} is in none of its envs: starting, or stopped.")
            else:
                who = "its envs" if row == WHOLE_BLOCK else name(self.blocks.ranges[worker][row])
                lasted = monotonic() - since
                lines.append(
                    f"Worker {worker} has been in {doing.label} of {who} for {lasted:.3g} s."
                )
            lines.append(link.stack())
        lines.append(explain_stall("\n".join(lines)))
        return "\n".join(line for line in lines if line)

    def close(self) -> None:
        links: dict[int, Link] | None = None
        try:
            with self.turn():
                if self._refusal is not None:
                    return
                self._refusal = lambda: Closed("the pool is closed. Make a new one.")
                links = {worker: link for worker, link in enumerate(self._links) if link}
                self.switchboard.close()
                self.alarm = Alarm.unshared()
                self.listener.on_close()
            # No other thread touches the links from here on, so this wait needs no lock.
            self.notices += dismiss(links, self.blocks)
        finally:
            if links is not None:
                with self.turn():
                    for link in links.values():
                        link.kill()
                        link.close()
                    self._links.clear()
                    self.backend.close()
        self.issue_notices()

    def _disown(self) -> None:
        self._lock = threading.RLock()  # A thread that the fork left behind may hold the old one.
        if self._refusal is None:
            self._refusal = lambda: UsageError(
                "this pool belongs to the process that this one was forked from. "
                "Make a new pool in the child."
            )
            self.backend.disown()


_CREWS: "weakref.WeakSet[Crew]" = weakref.WeakSet()


def _disown_all() -> None:
    for crew in _CREWS:
        crew._disown()


os.register_at_fork(after_in_child=_disown_all)
