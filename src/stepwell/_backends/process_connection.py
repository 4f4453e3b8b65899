"""A worker process's end of its link: requests in, replies out."""

import os
import threading
from collections.abc import Callable, Sequence

from stepwell._backends.lingering import Lingerer
from stepwell._backends.worker import Worker
from stepwell._engines.base import RowWriter
from stepwell._transport.channel import Channel
from stepwell._transport.memory import SharedMemory
from stepwell._transport.messages import Assignment, EnvsClosed, Notice, Reply, Request
from stepwell._transport.status import STATUS_BYTES, WorkerStatus


class Connection:
    def __init__(self, descriptors: Sequence[int]) -> None:
        requests, replies, status_memory, memory = descriptors
        self._channel = channel = _WorkerChannel(requests, replies)
        status = WorkerStatus(SharedMemory(status_memory).map(STATUS_BYTES))
        self.writer = RowWriter(status, channel.send, channel.ring)
        self._worker = Worker(self.writer, SharedMemory(memory).map, remote=True)

    def forward(self, issue: Callable[[], None]) -> bool:
        """Have the caller run `issue`. Return whether that could be sent."""
        return self._channel.forward(self.writer, issue)

    def serve(self) -> None:
        """Carry out requests until the pool closes or the caller is gone."""
        _serve(self._channel, self._worker)


class _WorkerChannel(Channel):
    """An env may print from any thread, from a forked child, or from a finalizer during a send."""

    def __init__(self, read_descriptor: int, write_descriptor: int) -> None:
        super().__init__(read_descriptor, write_descriptor)
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._envs_closed = False

    def send(self, message: Request | Reply) -> bool:
        with self._lock:
            self._envs_closed |= type(message) is EnvsClosed
            return super().send(message)

    def ring(self) -> None:
        with self._lock:
            super().ring()

    def forward(self, writer: RowWriter, issue: Callable[[], None]) -> bool:
        if os.getpid() != self._pid:
            return False
        with self._lock:
            if self.backlog or self._envs_closed:
                return False
            in_the_envs_thread = threading.current_thread() is threading.main_thread()
            (writer.send_aside if in_the_envs_thread else self.send)(Notice(issue))
        return True


def _serve(channel: Channel, worker: Worker) -> None:
    lingerer = Lingerer(channel.read_descriptor)
    try:
        while not worker.closed:
            lingerer.wait()
            for request in channel.receive() or ():
                if type(request) is Assignment:
                    lingerer.note_assignment(request)
                worker.take_up(request)
                worker.writer.report()
            if worker.writer.unfinished:
                worker.writer.unfinished(channel.read_descriptor)
    except (EOFError, BrokenPipeError):
        pass  # The caller is gone, and the warden is on its way.
