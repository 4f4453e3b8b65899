"""Starts, watches, stops and replaces the workers, and carries messages to and from them."""

import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

import numpy as np

from stepwell._backends import Backend
from stepwell._backends.base import Link, LocalLink, UnstartedLink
from stepwell._errors import Closed, UsageError
from stepwell._pool.deadlines import CallLimits, Deadlines, WorkerClock
from stepwell._pool.faults import Loss
from stepwell._pool.rows import Blocks
from stepwell._pool.shutdown import close_workers
from stepwell._pool.waiting import Waiters
from stepwell._seeding import derive_seed
from stepwell._system import monotonic, pipes, processes
from stepwell._system.clock import RunningClock
from stepwell._system.ray_starvation import explain_stall
from stepwell._system.signals import CriticalSection, DeferredSignals
from stepwell._transport.messages import Assignment, Reply, Request, Setter
from stepwell._transport.status import WHOLE_BLOCK, Doing
from stepwell._values.spaces import Array

# A waiting thread patrols this often: it looks for late workers, for dead ones whose pipes a child
# still holds open, and for finished rows that a slow env has kept its worker from announcing.
_PATROL_INTERVAL = 0.02
_RARER = 5  # Patrols are so many times rarer while the workers step all envs by themselves.
_MOST_STACKS = 3
_LONGEST_BORROWING = 15.0


class Listener(Protocol):
    """Is told of the workers' events, under the lock."""

    def on_reply(self, worker: int, reply: Reply) -> None: ...

    def on_loss(self, loss: Loss) -> None: ...

    def introduction(self) -> Request:
        """Return what a new worker is asked after its assignment."""

    def awaits(self, worker: int) -> bool:
        """Return whether the worker owes any reply."""


class Supervisor:
    """Call `post`, `start` and `setters` within `critical`. The others enter it themselves."""

    __slots__ = ("__dict__", "__weakref__", "next_patrol", "refusal")  # The C reads the last two.

    def __init__(
        self, backend: Backend, blocks: Blocks, assignments: list[Assignment], deadlines: Deadlines
    ) -> None:
        self.backend, self.blocks = backend, blocks
        self.critical = CriticalSection()
        self.waiters = Waiters(backend.shared.bell, self.critical.lock)
        self.links: list[Link | None] = [None] * len(assignments)
        self.backlogged: set[int] = set()  # Workers whose requests wait for `flush`.
        self.blocked: set[int] = set()  # Workers whose pipes are too full for their requests.
        self.next_patrol, self.patrols_rarely = 0.0, False
        self._assignments, self._deadlines = assignments, deadlines
        self._running_clock = RunningClock(ticks_itself=bool(deadlines.limits))
        self.call_limits = CallLimits()
        self.kills = np.zeros(blocks.num_envs, np.int64)  # By row: of its worker, for being late.
        self._clocks: dict[int, WorkerClock] = {}
        self._held_up = np.zeros(len(assignments), np.bool_)
        self._borrowed: dict[int, threading.Lock] = {}
        self.refusal: Callable[[], UsageError] | None = None
        _SUPERVISORS.add(self)

    def check_open(self) -> None:
        if self.refusal is not None:
            raise self.refusal()

    def check_can_wait(self) -> None:
        for link in filter(None, self.links):
            link.check_can_wait()

    # Requests

    def post(self, worker: int, request: Request, listener: Listener) -> None:
        """Send a request, starting the worker if need be. One in this process needs `flush`."""
        link = self.links[worker] or self.start(worker, listener)
        link.post(request)
        if isinstance(link, LocalLink):
            self.backlogged.add(worker)
        else:
            self._write(worker)

    def start(self, worker: int, listener: Listener) -> Link:
        link: Link
        try:
            link = self.backend.start(worker)
        except Exception as error:
            link = UnstartedLink(error)
        self.links[worker], assignment = link, self._assignments[worker]
        self._clocks[worker] = WorkerClock(self._deadlines, self._running_clock.since)
        self._watch()
        setters = {row: dict(named) for row, named in assignment.setters.items()}
        for request in (assignment._replace(setters=setters), listener.introduction()):
            self.post(worker, request, listener)
        if assignment.seed is not None:  # Or a successor would draw the same global numbers again.
            seed = derive_seed(assignment.seed, "successor")
            self._assignments[worker] = assignment._replace(seed=seed)
        return link

    def setters(self, row: int) -> dict[str, Setter]:
        """Return what `set_attr` gave an env, to read or change. Its next worker gets these."""
        worker, own_row = self.blocks.locate(row)
        return self._assignments[worker].setters.setdefault(own_row, {})

    def flush(self) -> None:
        """Pass on the queued requests. Workers in this process may carry them out in this call."""
        for worker in sorted(self.backlogged):
            link = self.links[worker]
            if not isinstance(link, LocalLink):
                with self.critical:
                    self.check_open()
                    self._write(worker)
                continue
            try:
                self.backlogged.discard(worker)
                link.flush()
            except BaseException:
                self.backlogged.add(worker)
                raise
            if link.read_descriptor is None:  # Nothing else tells of its rows and replies.
                if link.needs_attention():
                    self.next_patrol = 0.0
                if self.waiters.listener is not None:
                    self.waiters.announce()

    def _write(self, worker: int) -> None:
        self.backlogged.discard(worker)
        link = self._available(worker)
        if link is not None and link.flush() == (worker in self.blocked):
            self.blocked ^= {worker}
            self._watch()

    def _available(self, worker: int) -> Link | None:
        return None if self.refusal or worker in self._borrowed else self.links[worker]

    def _watch(self) -> None:
        watched = []
        for worker, link in enumerate(self.links):
            if link is not None and worker not in self._borrowed:
                if link.read_descriptor is not None:
                    watched.append((link.read_descriptor, pipes.READABLE))
                if link.write_descriptor is not None and worker in self.blocked:
                    watched.append((link.write_descriptor, pipes.WRITABLE))
        self.waiters.watch([] if self.refusal else watched)

    # Events

    def attend(self, listener: Listener, waited: float) -> None:
        """Do what there is to do for the workers, without waiting for any.

        `waited` has the seconds that the caller has spent waiting for them, in all.
        """
        self.flush()
        with self.critical.lock:
            self.check_open()
            ready, now = pipes.poll(self.waiters.watched, 0.0), monotonic()
            if patrols := now >= self.next_patrol:
                self.next_patrol = now + _PATROL_INTERVAL * (_RARER if self.patrols_rarely else 1)
            links = {w: link for w in range(len(self.links)) if (link := self._available(w))}
            heard = {w for w, link in links.items() if not ready.isdisjoint(_descriptors(link))}
            for worker in heard:
                self._clocks[worker].heard_from()
            for worker in links if patrols else heard:
                links[worker].status.show_waited(waited)
            if patrols:
                heard.update(w for w, link in links.items() if link.needs_attention())
        for worker in sorted(heard):
            if not self._hear(worker, links[worker], listener):
                self._end_worker(worker, links[worker], None, listener)
        if patrols and (self._deadlines.limits or self.call_limits.by_row):
            for worker, link in links.items():
                if limit := self._overrun(worker, link, listener, waited):
                    self.kills[self.blocks.ranges[worker]] += 1
                    self._end_worker(worker, link, limit, listener)

    def _overrun(self, worker: int, link: Link, listener: Listener, waited: float) -> str | None:
        with self.critical.lock:
            if link is not self._available(worker):
                return None
            clock, now, owes = self._clocks[worker], monotonic(), listener.awaits(worker)
            activity = link.status.read()
            own = self.call_limits.of(self.blocks.ranges[worker], activity)
            return clock.overrun(now, waited, activity, owes=owes, also=own)

    def take_held_up(self) -> Array:
        """Return a mask of the envs whose workers have been held up by the caller of late."""
        mask, self._held_up = self._held_up, np.zeros_like(self._held_up)
        return np.repeat(mask, np.diff(self.blocks.edges))

    def _hear(self, worker: int, link: Link, listener: Listener) -> bool:
        """Read from a worker once, and return whether it lives."""
        with self.critical:
            if link is not self._available(worker):
                return True
            activity = link.status.read()
            try:
                replies = link.receive()
            except EOFError:
                return False
            if replies is not None or worker in self.blocked:
                self._held_up[worker] |= (
                    activity.doing is Doing.WAITING or activity.held == math.inf
                )
            if worker in self.blocked:
                self._write(worker)
            if replies is not None:
                self._clocks[worker].heard_from()
                for reply in replies:
                    listener.on_reply(worker, reply)
                self.waiters.announce()
            return link.is_alive()

    @contextmanager
    def _borrowing(self, worker: int, link: Link) -> Iterator[bool]:
        """Keep other threads off a link during slow work. Yield False if another has it already."""
        returned = threading.Lock()
        with self.critical:
            if is_ours := link is self._available(worker):
                returned.acquire()
                self._borrowed[worker] = returned
                self._watch()
        try:
            yield is_ours
        finally:
            if is_ours:
                with self.critical:
                    del self._borrowed[worker]
                    self.backlogged.add(worker)
                    self._watch()
                returned.release()

    def kill(self, worker: int, listener: Listener) -> None:
        if link := self.links[worker]:
            self._end_worker(worker, link, None, listener)

    def _end_worker(self, worker: int, link: Link, limit: str | None, listener: Listener) -> None:
        """End a worker that is dead, or past `limit`."""
        with DeferredSignals(), self._borrowing(worker, link) as is_ours:
            if not is_ours:
                return
            late, stack = (link.status.read(), link.stack()) if limit else (None, "")
            ending = link.kill()
            activity, stack = late or link.status.read(), stack or link.stack()
            with self.critical:
                if self.refusal is not None:
                    return
                with suppress(EOFError):  # What it said before its end still counts.
                    while (replies := link.receive()) is not None:
                        for reply in replies:
                            listener.on_reply(worker, reply)
                self.links[worker] = None
                self.blocked.discard(worker)
                link.close()
                rows = self.blocks.ranges[worker]
                listener.on_loss(Loss(worker, rows, activity, ending, stack, limit))

    def describe_stall(
        self, what: str, rows: Sequence[int], name: Callable[[int], str], seconds: float
    ) -> str:
        """Say where the workers of `rows` stand. `name` gives the caller's name for a row."""
        lines = [f"still waiting for {what} after {seconds:.3g} s."]
        for worker in sorted({self.blocks.worker_of[row] for row in rows})[:_MOST_STACKS]:
            if (link := self.links[worker]) is None:
                continue
            with DeferredSignals(), self._borrowing(worker, link) as is_ours:
                if is_ours:
                    lines += [self._describe_activity(worker, link, name), link.stack()]
        lines.append(explain_stall("\n".join(lines)))
        return "\n".join(line for line in lines if line)

    def _describe_activity(self, worker: int, link: Link, name: Callable[[int], str]) -> str:
        doing, row, since, *_ = link.status.read()
        if doing in (Doing.STARTING, Doing.WAITING):
            return f"Worker {worker} is in none of its envs: starting, or stopped."
        seconds = max(monotonic() - since, 0.0)
        if doing is Doing.INITIALIZING:
            return f"Worker {worker} has been in {doing.label} for {seconds:.3g} s."
        who = "its envs" if row == WHOLE_BLOCK else name(self.blocks.ranges[worker][row])
        return f"Worker {worker} has been in {doing.label} of {who} for {seconds:.3g} s."

    # The end

    def close(self, let_go: Callable[[], None]) -> Sequence[Callable[[], None]] | None:
        """End the workers. Return their last notices, or None if the pool was closed already.

        `let_go` releases the shared memory, and is called under the lock.
        """
        with DeferredSignals() as signals:
            with self.critical:
                if self.refusal is not None:
                    return None
                self.refusal = lambda: Closed("the pool is closed. Make a new one.")
                self._watch()
                let_go()
                borrowings = list(self._borrowed.values())
            for returned in borrowings:
                # A signal handler may close the pool while its thread holds the lock, for which a
                # borrower would then wait in vain.
                returned.acquire(timeout=_LONGEST_BORROWING)
            # No other thread touches the links from here on.
            links = {worker: link for worker, link in enumerate(self.links) if link}
            try:
                return signals.allowing(close_workers, links, self.blocks)
            finally:
                for link in links.values():
                    link.kill()
                    link.close()
                self.links[:] = [None] * len(self.links)
                self._clocks.clear()
                self._running_clock = RunningClock(ticks_itself=False)  # Its thread ends.
                self.backend.close()

    def disown(self) -> None:
        """Refuse all use from now on. This process is a fork of the pool's owner."""
        if self.refusal is None:
            self.refusal = lambda: UsageError(
                "this pool belongs to the process that this one was forked from. "
                "Make a new pool in the child."
            )


def _descriptors(link: Link) -> tuple[int | None, int | None]:
    return link.read_descriptor, link.write_descriptor


_SUPERVISORS: "weakref.WeakSet[Supervisor]" = weakref.WeakSet()


def _disown_all() -> None:
    for supervisor in _SUPERVISORS:
        supervisor.disown()


processes.after_fork(_disown_all)
