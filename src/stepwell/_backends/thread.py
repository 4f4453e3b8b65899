"""A thread per worker, for engines that release the GIL."""

import sys
import threading
import traceback
from collections import deque
from queue import SimpleQueue

from stepwell._backends.base import Backend, Link
from stepwell._backends.debugger import THREAD_PREFIX, refuse_breakpoints
from stepwell._backends.worker import Worker
from stepwell._engines.base import Desk
from stepwell._platform import usable_cores
from stepwell._transport.bell import Bell
from stepwell._transport.memory import SharedMemory
from stepwell._transport.messages import Close, Reply, Request, Reset, Step
from stepwell._transport.pulse import Pulse

# Work shorter than this is over before another thread would have woken up and reported back.
_WORTH_A_THREAD = 150e-6


class ThreadLink(Link):
    def __init__(self, index: int, memory: SharedMemory, step_seconds: float | None) -> None:
        self.pulse = Pulse()
        self._bell = Bell()
        self.read_descriptor = self._bell.descriptor
        self._requests: SimpleQueue[Request] = SimpleQueue()
        self._replies: deque[Reply] = deque()
        self._posted = self._handled = 0  # Each is written by one thread only.
        self._ended = False
        self._rows_to_run_here = _WORTH_A_THREAD / step_seconds if step_seconds else 0
        self._worker = Worker(
            Desk(self.pulse, self._send, self._bell.ring), memory.map, remote=False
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
                self._bell.ring()
        finally:
            self._ended = True
            self._bell.ring()

    def post(self, request: Request) -> bool:
        if self._is_small(request) and self._handled == self._posted:
            self._worker.handle(request)
        else:
            self._posted += 1
            self._requests.put(request)
        return True

    def _is_small(self, request: Request) -> bool:
        if type(request) is not Step and type(request) is not Reset:
            return False
        return len(request.rows or self._worker.all_rows) <= self._rows_to_run_here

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

    @classmethod
    def default_workers(cls, num_envs: int, step_seconds: float | None) -> int:
        if step_seconds is None:
            return usable_cores()
        return max(1, min(usable_cores(), int(num_envs * step_seconds / _WORTH_A_THREAD) + 1))

    def start(self, index: int) -> Link:
        refuse_breakpoints(only_in_worker_threads=True)
        return ThreadLink(index, self.memory, self.options.step_seconds)
