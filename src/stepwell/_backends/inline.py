"""Envs in the calling thread, for debugging and for envs too small to be worth a message."""

from collections import deque
from collections.abc import Sequence

from stepwell._backends.base import Backend, Link
from stepwell._backends.worker import Worker
from stepwell._engines.base import RowWriter
from stepwell._transport.memory import SharedMemory
from stepwell._transport.messages import Failed, Failure, Reply, Request, Reset, Step
from stepwell._transport.status import Doing, WorkerStatus


class InlineLink(Link):
    """Requests wait for `flush`, which the pool runs outside its lock and open to Ctrl-C."""

    def __init__(self, memory: SharedMemory) -> None:
        self.status = WorkerStatus()
        self._requests: deque[Request] = deque()
        self._replies: list[Reply] = []
        writer = RowWriter(self.status, self._replies.append, lambda: None, hears_ctrl_c=True)
        self._worker = Worker(writer, memory.map, remote=False)

    def post(self, request: Request) -> bool:
        self._requests.append(request)
        return False

    def flush(self) -> bool:
        while self._requests:
            request = self._requests[0]
            try:
                self._worker.handle(request)
            except BaseException as error:
                if isinstance(request, Step | Reset):
                    self._fail_unanswered(request, error)
                raise
            finally:
                self._requests.popleft()
        return True

    def _fail_unanswered(self, request: Step | Reset, error: BaseException) -> None:
        """Ctrl-C has landed in an env. What it left undone cannot be taken up again."""
        answered = self._worker.writer.board.answered
        asked: Sequence[int] = request.rows or range(len(answered))
        doing = Doing.STEPPING if isinstance(request, Step) else Doing.RESETTING
        if rows := [row for row in asked if answered[row] != request.ticket]:
            self._replies.append(Failed(request.ticket, rows, Failure.of(error, doing)))

    def receive(self) -> list[Reply] | None:
        replies = self._replies[:]
        del self._replies[: len(replies)]
        return replies or None

    def is_alive(self) -> bool:
        return not self._worker.closed

    def stack(self) -> str:
        return ""

    def kill(self) -> str:
        return "ended"

    def close(self) -> None:
        self._requests.clear()


class InlineBackend(Backend):
    @classmethod
    def default_workers(cls, num_envs: int, step_seconds: float | None) -> int:
        return 1

    def start(self, index: int) -> Link:
        return InlineLink(self.shared.memory)
