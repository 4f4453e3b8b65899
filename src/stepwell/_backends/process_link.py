"""The caller's end of a worker process: two pipes, and the worker's status in shared memory."""

import mmap
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Protocol

from stepwell._backends.base import Link, Shared
from stepwell._system import mappings, monotonic, pipes
from stepwell._transport.channel import Channel
from stepwell._transport.inbox import PIPE_WRITTEN
from stepwell._transport.messages import Reply, Request
from stepwell._transport.status import STATUS_BYTES, Activity, Doing, WorkerStatus

_PROBE_INTERVAL = 0.5


class Process(Protocol):
    """A worker's process. Its methods mean what those of `Link` do."""

    def is_alive(self) -> bool: ...
    def is_stopped(self) -> bool: ...
    def stack(self) -> str: ...
    def kill(self) -> str: ...
    def close(self) -> None: ...


class _ProcessStatus(WorkerStatus):
    """A policy has no time limit, so a process that is stopped in one is shown as waiting."""

    is_stopped: Callable[[], bool]

    def __init__(self, memory: mmap.mmap) -> None:
        super().__init__(memory)
        self._probed_at = 0.0
        self._stopped_in: Activity | None = None

    def read(self) -> Activity:
        activity = super().read()
        if activity.doing is not Doing.PLAYING:
            return activity
        if (now := monotonic()) > max(activity.since, self._probed_at) + _PROBE_INTERVAL:
            self._probed_at, self._stopped_in = now, activity if self.is_stopped() else None
        return activity._replace(doing=Doing.WAITING) if activity == self._stopped_in else activity


class ProcessLink(Link):
    """`start` is given the pipes and the memory that the worker's `Connection` needs."""

    __slots__ = ("pipe", "slot")  # The C reads these.

    read_descriptor: int
    write_descriptor: int

    def __init__(
        self, start: Callable[[Sequence[int | mappings.SharedMemory]], Process], shared: Shared
    ) -> None:
        with ExitStack() as ours, ExitStack() as theirs:
            requests, self.write_descriptor = pipes.pipe()
            # A write to a pipe with no reader raises SIGPIPE, which the program may not ignore.
            ours.callback(pipes.close, requests)
            ours.callback(pipes.close, self.write_descriptor)
            self.read_descriptor, replies = pipes.pipe()
            theirs.callback(pipes.close, replies)
            ours.callback(pipes.close, self.read_descriptor)
            status_memory = mappings.SharedMemory()
            theirs.callback(status_memory.stop_sharing)
            ours.callback(status_memory.close)
            self.status = status = _ProcessStatus(status_memory.map(STATUS_BYTES))
            ours.callback(self.status.detach)
            of_the_pool = shared.memory, shared.bell.write_descriptor
            self._process = start((requests, replies, status_memory, *of_the_pool))
            ours.callback(self._process.close)
            status.is_stopped = self._process.is_stopped
            self._resources = ours.pop_all()
        pipes.set_blocking(self.read_descriptor, False)
        pipes.set_blocking(self.write_descriptor, False)
        self._channel = Channel(self.read_descriptor, self.write_descriptor)
        self.outbox, self.pipe = self._channel.backlog, self.write_descriptor
        self.slot = self.status.slot

    def post(self, request: Request) -> None:
        self._channel.send(request)
        self.slot[PIPE_WRITTEN] = True

    def flush(self) -> bool:
        if self.outbox:
            self._channel.flush()
            self.slot[PIPE_WRITTEN] = True
        return not self.outbox

    def receive(self) -> list[Reply] | None:
        return self._channel.receive()

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def stack(self) -> str:
        return self._process.stack()

    def kill(self) -> str:
        return self._process.kill()

    def close(self) -> None:
        self._resources.close()
