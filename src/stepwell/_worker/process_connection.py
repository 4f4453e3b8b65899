"""A worker process's end of its link: requests in, replies out."""

import gc
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from stepwell._transport.channel import Channel
from stepwell._transport.inbox import Inbox
from stepwell._transport.messages import Assignment, EnvsClosed, Notice, Reply
from stepwell._transport.row_writer import RowWriter
from stepwell._transport.status import STATUS_BYTES, WorkerStatus
from stepwell._worker.worker import Worker


class _NoFinalizers:
    """Pauses the garbage collector during a send.

    A finalizer that logs would wait for its handler's lock, which a thread may hold while it
    waits for its own turn to send.
    """

    def __enter__(self) -> None:
        self._was_enabled = gc.isenabled()
        gc.disable()

    def __exit__(self, *exception: object) -> None:
        if self._was_enabled:
            gc.enable()


class Connection:
    def __init__(self, shared: Sequence[Any], settle_in: Callable[[], None]) -> None:
        requests, replies, status_memory, memory, bell = shared
        status = WorkerStatus(status_memory.map(STATUS_BYTES))
        self._channel, self._inbox = Channel(requests, replies), Inbox(requests, status.slot)
        self.writer = RowWriter(status, self._send, bell)
        self._worker = Worker(self.writer, memory.map, remote=True, settle_in=settle_in)
        # An env may print from any thread, from a forked child, or from a signal handler.
        self._sending = threading.RLock()
        self._pid = os.getpid()
        self._envs_closed = False

    def serve(self) -> None:
        """Carry out requests until the pool closes or the caller is gone."""
        worker, channel, inbox = self._worker, self._channel, self._inbox
        while not worker.closed:
            data = inbox.read() if channel.unread else worker.serve(inbox)
            if data == b"":
                return  # The caller is gone, and the warden is on its way.
            for request in () if data is None else channel.decode(data):
                if type(request) is Assignment:
                    inbox.note_assignment(request)
                worker.take_up(request)
            if self.writer.unfinished:
                self.writer.unfinished(inbox.descriptor)

    def forward(self, issue: Callable[[], None]) -> bool:
        """Have the caller run `issue`. Return whether that could be sent."""
        if os.getpid() != self._pid:
            return False
        with self._sending, _NoFinalizers():
            if self._channel.backlog or self._envs_closed:
                return False
            if threading.current_thread() is threading.main_thread():
                self.writer.send_notice(issue)
            else:
                self.writer.send_output(Notice(issue))
        return True

    def _send(self, reply: Reply) -> None:
        with self._sending, _NoFinalizers():
            self._envs_closed |= type(reply) is EnvsClosed
            self._channel.send(reply)
