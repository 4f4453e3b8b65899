"""Envs in the calling thread, for debugging and for envs too small to be worth a message."""

import threading

from stepwell._backends.base import Backend, Link, LocalLink, Shared
from stepwell._errors import UsageError
from stepwell._system.signals import DeferredSignals
from stepwell._transport.messages import (
    Called,
    Failed,
    Failure,
    Query,
    Replay,
    Replayed,
    Reply,
    Request,
    Work,
)
from stepwell._transport.row_writer import RowWriter
from stepwell._transport.status import Doing
from stepwell._worker.worker import Worker


class InlineLink(LocalLink):
    """Runs the envs within `flush`, where a signal handler may raise at any point."""

    def __init__(self, shared: Shared) -> None:
        super().__init__()
        self._replies: list[Reply] = []
        writer = RowWriter(self.status, self._replies.append, None, hears_signals=True)
        self._worker = Worker(writer, shared.memory.map, remote=False)
        self._lock = threading.RLock()
        self._runner: int | None = None  # The thread that is at work.

    def flush(self) -> bool:
        self.check_can_wait()
        with self._lock:
            try:
                self._runner = threading.get_ident()
                while self.outbox:
                    self._run_next()
            finally:
                self._runner = None
        return True

    def check_can_wait(self) -> None:
        if self._runner == threading.get_ident():
            raise UsageError(
                "cannot wait here: this call comes from a signal handler or an inline env, in the "
                "middle of the pool's own work. Its request stays queued. "
                "Set a flag here, and use the pool once the outer call has returned."
            )

    def _run_next(self) -> None:
        request = self.next_request()
        try:
            del self.outbox[0]  # Unlike a call, this gives no signal handler a turn.
            self._worker.handle(request)
        except BaseException as error:
            with DeferredSignals():
                self._fail_unanswered(request, error)
            raise

    def _fail_unanswered(self, request: Request, error: BaseException) -> None:
        """Fail what an exception has left undone of a request, since it cannot be resumed."""
        if type(request) is Work:
            answered = self._worker.writer.board.answered
            asked = request.rows or range(len(answered))
            doing = Doing.STEPPING if request.op.is_step else Doing.RESETTING
            if rows := [row for row in asked if answered[row] != request.ticket]:
                self._replies.append(Failed(request.ticket, rows, Failure.of(error, doing)))
        elif isinstance(request, Query):
            failures = dict.fromkeys(request.rows, Failure.of(error, Doing.CALLING))
            if not any(type(r) is Called and r.ticket == request.ticket for r in self._replies):
                self._replies.append(Called(request.ticket, {**failures}))
        elif type(request) is Replay:
            rows = list(request.histories)
            if not any(type(r) is Replayed and r.ticket == request.ticket for r in self._replies):
                failures = dict.fromkeys(rows, Failure.of(error, Doing.RESTORING))
                self._replies.append(Replayed(request.ticket, rows, failures))

    def flush_for_close(self) -> None:
        if self._runner is None:  # A thread that is at work will reach the last request too.
            self.flush()

    def receive(self) -> list[Reply] | None:
        replies = self._replies[:]
        del self._replies[: len(replies)]
        return replies or None

    def needs_attention(self) -> bool:
        return bool(self._replies)

    def is_alive(self) -> bool:
        return not self._worker.closed

    def kill(self) -> str:
        return "ended"


class InlineBackend(Backend):
    @classmethod
    def default_workers(cls, num_envs: int, step_seconds: float | None) -> int:
        return 1

    def start(self, index: int) -> Link:
        return InlineLink(self.shared)
