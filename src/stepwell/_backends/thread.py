"""A thread per worker, for engines that release the GIL."""

import math
import sys
import threading
import traceback
from collections import deque
from queue import SimpleQueue

from stepwell._backends.base import Backend, BackendOptions, Link
from stepwell._backends.debugger import THREAD_PREFIX, refuse_breakpoints
from stepwell._backends.worker import Worker
from stepwell._engines.base import RowWriter
from stepwell._platform import usable_cores
from stepwell._transport.bell import Bell
from stepwell._transport.memory import SharedMemory
from stepwell._transport.messages import Close, Reply, Request, Reset, Step
from stepwell._transport.status import WorkerStatus

# Work shorter than this is over before another thread would have woken up and reported back.
_WORTH_A_THREAD = 60e-6
# A further thread also has its own share of Python to run, and a core that may be slow to wake.
_WORTH_ANOTHER_THREAD = 150e-6
# The caller's own work holds the pool's lock and puts off Ctrl-C, so it has to be brief.
_LONGEST_IN_CALLER = 20e-3
_RESET_SECONDS = 15e-6  # At the least, where a generator has to be seeded.


class _Dispatcher:
    """Decides which requests the calling thread carries out itself."""

    def __init__(self, workers: int, step_seconds: float | None) -> None:
        self._workers = workers
        self._step_seconds = step_seconds or math.inf
        self._ticket = self._whole_blocks = 0

    def keeps(self, request: Request, worker: Worker) -> bool:
        if type(request) is Reset:
            seconds = max(self._step_seconds, _RESET_SECONDS)
            return len(request.rows or worker.all_rows) * seconds < 2 * _WORTH_A_THREAD
        if type(request) is not Step:
            return False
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


class ThreadLink(Link):
    def __init__(self, index: int, memory: SharedMemory, dispatcher: _Dispatcher) -> None:
        self.status = WorkerStatus()
        self._bell = Bell()
        self.read_descriptor = self._bell.descriptor
        self._requests: SimpleQueue[Request] = SimpleQueue()
        self._replies: deque[Reply] = deque()
        self._posted = self._handled = 0  # Each is written by one thread only.
        self._ended = False
        self._dispatcher = dispatcher
        self._worker = Worker(
            RowWriter(self.status, self._send, self._bell.ring), memory.map, remote=False
        )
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
                self._worker.handle(self._requests.get())
                self._handled += 1
                self._worker.writer.report()
        finally:
            self._ended = True
            self._bell.ring()

    def post(self, request: Request) -> bool:
        if self._handled == self._posted and self._dispatcher.keeps(request, self._worker):
            self._worker.handle(request)
        else:
            self._posted += 1
            self._requests.put(request)
        return True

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
        self._requests.put(Close())
        return "ended"

    def close(self) -> None:
        self._bell.close()


class ThreadBackend(Backend):
    descriptors_per_worker = 2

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
        return ThreadLink(index, self.shared.memory, self._dispatcher)
