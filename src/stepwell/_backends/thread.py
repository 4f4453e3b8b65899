"""A thread per worker, for engines that release the GIL."""

import math
import sys
import threading
import traceback
from collections import deque
from queue import SimpleQueue

from stepwell._backends.base import Backend, BackendOptions, Link, LocalLink, Shared
from stepwell._engines.base import Server
from stepwell._system import machine, pipes
from stepwell._system.signals import DeferredSignals
from stepwell._transport.alarm import Bell
from stepwell._transport.messages import Close, Op, Open, Reply, Request, Work
from stepwell._transport.row_writer import RowWriter
from stepwell._worker.debugger import THREAD_PREFIX, refuse_breakpoints
from stepwell._worker.worker import Worker

# Work shorter than this is over before another thread would have woken up and reported back.
_WORTH_A_THREAD = 60e-6
# A further thread also has its own share of Python to run, and a core that may be slow to wake.
_WORTH_ANOTHER_THREAD = 150e-6
# A native thread that claims rows has neither of those costs.
_WORTH_A_NATIVE_THREAD = 10e-6
# The caller's own work puts off Ctrl-C, so it has to be brief.
_LONGEST_IN_CALLER = 20e-3
_RESET_SECONDS = 15e-6  # At the least, where a generator has to be seeded.
_ANY_ROWS = (sys.maxsize,) * 3


class _Dispatcher:
    """Decides which requests the calling thread carries out itself."""

    def __init__(self, workers: int, step_seconds: float | None) -> None:
        self._workers = workers
        self._ticket = self._whole_blocks = 0
        self.keeps_any, self.takes_last_share = step_seconds is not None, workers > 1
        seconds = step_seconds or math.inf
        self._few_steps = int(_WORTH_A_THREAD / seconds)
        self._few_seeds = int(2 * _WORTH_A_THREAD / max(seconds, _RESET_SECONDS))
        self._brief = int(_LONGEST_IN_CALLER / seconds)
        # A caller that waits for the only worker may as well do its work.
        self._awaited = self._brief if workers == 1 else 0
        self.native_limits = self._few_steps, 2 * self._few_steps, self._awaited

    def keeps(self, request: Request, worker: Worker) -> bool:
        if type(request) is not Work:
            return False
        count = len(request.rows or worker.all_rows)
        if request.op is Op.RESET:
            return count <= self._few_seeds
        if count <= self._few_steps or (count <= self._awaited and not request.eager):
            return True
        if request.eager or request.rows is not None:
            return False
        # In a lockstep call on all envs, the caller would only wait and no other thread has
        # anything in flight. So it takes the last share, and saves two wake-ups.
        self._whole_blocks = self._whole_blocks + 1 if request.ticket == self._ticket else 1
        self._ticket = request.ticket
        return self._whole_blocks == self._workers and count <= self._brief


class ThreadLink(LocalLink):
    def __init__(self, index: int, shared: Shared, dispatcher: _Dispatcher) -> None:
        super().__init__()
        self._bell = Bell()  # For replies.
        self.read_descriptor = self._bell.read_descriptor
        self._replies: deque[Reply] = deque()
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._doorbell: Bell | None = None  # For an event loop.
        self._working = threading.Lock()  # Held by the thread that carries out requests.
        self._ended = False
        self._dispatcher = dispatcher
        self._server: Server | None = None
        # The thread has a descriptor of its own, because if it is stuck it outlives its pool.
        self._alarm_bell = pipes.duplicate(shared.bell.write_descriptor)
        self._writer = RowWriter(self.status, self._send, self._alarm_bell)
        self._worker = Worker(self._writer, shared.memory.map, remote=False)
        # A daemon, because a thread cannot be killed and a stuck env must not block the exit.
        self._thread = threading.Thread(
            target=self._serve, name=f"{THREAD_PREFIX}{index}", daemon=True
        )
        with machine.unpinned():
            self._thread.start()

    def _send(self, reply: Reply) -> None:
        self._replies.append(reply)
        self._bell.ring()

    def _serve(self) -> None:
        try:
            while not self._worker.closed:
                self._sleep()
                with self._working:
                    while self.outbox and not self._worker.closed:
                        if not self._server or self._server.serve(self.outbox, None, *_ANY_ROWS):
                            self._carry_out(self.next_request())
        finally:
            self._working.acquire()  # It is never released, so no thread works here again.
            pipes.close(self._alarm_bell)
            if self._doorbell:
                self._doorbell.close()
            self._ended = True
            self._bell.ring()

    def _sleep(self) -> None:
        """Wait to be woken. Meanwhile the connections and tasks of `async def` envs go on."""
        if idle := self._writer.idle:
            self._doorbell = doorbell = self._doorbell or Bell()
            while self._wake_ups.empty():
                with self._working:
                    idle(doorbell.read_descriptor)
                doorbell.silence()
        self._wake_ups.get()

    def _wake(self) -> None:
        self._wake_ups.put(None)
        if self._doorbell:
            self._doorbell.ring()

    def _carry_out(self, request: Request) -> None:
        self.outbox.popleft()
        if type(request) is Close:
            self._server = None  # It points into the shared memory.
        self._worker.handle(request)
        if type(request) is Open and self._worker.is_open:
            self._server = self._worker.engine.native_server()

    def flush(self) -> bool:
        dispatcher, server = self._dispatcher, self._server
        may_keep = dispatcher.keeps_any
        if may_keep and server:
            is_unusual = server.serve(self.outbox, self._working, *dispatcher.native_limits)
            may_keep = is_unusual or dispatcher.takes_last_share
        if may_keep and self.outbox:
            with DeferredSignals():
                self._work_in_caller()
        if self.outbox:
            self._wake()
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
        self._wake()
        return "ended"

    def close(self) -> None:
        self._bell.close()


def _threads_that_pay(num_envs: int, step_seconds: float | None, worth_one: float) -> int:
    if step_seconds is None:
        return machine.usable_cores()
    return max(1, min(machine.usable_cores(), int(num_envs * step_seconds / worth_one)))


class ThreadBackend(Backend):
    descriptors_per_worker = 3

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        self._dispatcher = _Dispatcher(len(options.variables), options.step_seconds)

    @classmethod
    def default_workers(cls, num_envs: int, step_seconds: float | None) -> int:
        return _threads_that_pay(num_envs, step_seconds, _WORTH_ANOTHER_THREAD)

    @classmethod
    def native_threads(cls, num_envs: int, step_seconds: float | None) -> int:
        return min(num_envs, _threads_that_pay(num_envs, step_seconds, _WORTH_A_NATIVE_THREAD))

    def start(self, index: int) -> Link:
        refuse_breakpoints(only_in_worker_threads=True)
        return ThreadLink(index, self.shared, self._dispatcher)
