"""A thread per worker, for engines that release the GIL."""

import math
import os
import sys
import threading
import traceback
from collections import deque
from queue import SimpleQueue

from stepwell._backends.base import Backend, BackendOptions, Link, LocalLink, Shared
from stepwell._backends.debugger import THREAD_PREFIX, refuse_breakpoints
from stepwell._backends.worker import Worker
from stepwell._engines.base import RowWriter
from stepwell._platform import usable_cores
from stepwell._signals import DeferredSignals
from stepwell._transport.alarm import Bell
from stepwell._transport.messages import Close, Op, Reply, Request, Work

# Work shorter than this is over before another thread would have woken up and reported back.
_WORTH_A_THREAD = 60e-6
# A further thread also has its own share of Python to run, and a core that may be slow to wake.
_WORTH_ANOTHER_THREAD = 150e-6
# The caller's own work puts off Ctrl-C, so it has to be brief.
_LONGEST_IN_CALLER = 20e-3
_RESET_SECONDS = 15e-6  # At the least, where a generator has to be seeded.


class _Dispatcher:
    """Decides which requests the calling thread carries out itself."""

    def __init__(self, workers: int, step_seconds: float | None) -> None:
        self._workers = workers
        self._step_seconds = step_seconds or math.inf
        self._ticket = self._whole_blocks = 0
        self.keeps_any = step_seconds is not None

    def keeps(self, request: Request, worker: Worker) -> bool:
        if type(request) is not Work:
            return False
        if request.op is Op.RESET:
            seconds = max(self._step_seconds, _RESET_SECONDS)
            return len(request.rows or worker.all_rows) * seconds < 2 * _WORTH_A_THREAD
        seconds = len(request.rows or worker.all_rows) * self._step_seconds
        if seconds < _WORTH_A_THREAD:
            return True
        if request.eager or request.rows is not None:
            return False
        # In a lockstep call on all envs, the caller would only wait and no other thread has
        # anything in flight. So it takes the last share, and saves two wake-ups.
        self._whole_blocks = self._whole_blocks + 1 if request.ticket == self._ticket else 1
        self._ticket = request.ticket
        return self._whole_blocks == self._workers and seconds < _LONGEST_IN_CALLER


class ThreadLink(LocalLink):
    def __init__(self, index: int, shared: Shared, dispatcher: _Dispatcher) -> None:
        super().__init__()
        self._bell = Bell()  # For replies.
        self.read_descriptor = self._bell.read_descriptor
        self._replies: deque[Reply] = deque()
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._working = threading.Lock()  # Held by the thread that carries out requests.
        self._ended = False
        self._dispatcher = dispatcher
        # Its own, because a stuck thread outlives its pool.
        self._alarm_bell = os.dup(shared.bell.write_descriptor)
        writer = RowWriter(self.status, self._send, self._alarm_bell)
        self._worker = Worker(writer, shared.memory.map, remote=False)
        # A daemon, because a thread cannot be killed and a stuck env must not block the exit.
        self._thread = threading.Thread(
            target=self._serve, name=f"{THREAD_PREFIX}{index}", daemon=True
        )
        self._thread.start()

    def _send(self, reply: Reply) -> None:
        self._replies.append(reply)
        self._bell.ring()

    def _serve(self) -> None:
        try:
            while not self._worker.closed:
                self._wake_ups.get()
                with self._working:
                    while self.outbox and not self._worker.closed:
                        self._carry_out(self.next_request())
        finally:
            self._working.acquire()  # For good.
            os.close(self._alarm_bell)
            self._ended = True
            self._bell.ring()

    def _carry_out(self, request: Request) -> None:
        self.outbox.popleft()
        self._worker.handle(request)

    def flush(self) -> bool:
        if self._dispatcher.keeps_any:
            with DeferredSignals():
                self._work_in_caller()
        if self.outbox:
            self._wake_ups.put(None)
        return True

    def _work_in_caller(self) -> None:
        if self._working.acquire(blocking=False):
            try:
                while self.outbox and self._dispatcher.keeps(
                    request := self.next_request(), self._worker
                ):
                    self._carry_out(request)
            finally:
                self._working.release()

    def receive(self) -> list[Reply] | None:
        ended, rang = self._ended, self._bell.silence()
        replies = [self._replies.popleft() for _ in range(len(self._replies))]
        if ended and not replies:
            raise EOFError
        return replies if replies or rang else None

    def is_alive(self) -> bool:
        return not self._ended

    def stack(self) -> str:
        frame = sys._current_frames().get(self._thread.ident or 0)
        return "".join(traceback.format_stack(frame)).rstrip() if frame else ""

    def kill(self) -> str:
        if self._ended:
            self._thread.join()
        self.post(Close())
        self._wake_ups.put(None)
        return "ended"

    def close(self) -> None:
        self._bell.close()


class ThreadBackend(Backend):
    descriptors_per_worker = 3

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        self._dispatcher = _Dispatcher(len(options.variables), options.step_seconds)

    @classmethod
    def default_workers(cls, num_envs: int, step_seconds: float | None) -> int:
        if step_seconds is None:
            return usable_cores()
        return max(1, min(usable_cores(), int(num_envs * step_seconds / _WORTH_ANOTHER_THREAD)))

    def start(self, index: int) -> Link:
        refuse_breakpoints(only_in_worker_threads=True)
        return ThreadLink(index, self.shared, self._dispatcher)
