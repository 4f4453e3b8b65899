"""The caller's end of a worker on a Ray node."""

from collections import deque
from collections.abc import Callable
from typing import Any

from stepwell._backends.base import Backend, Link
from stepwell._backends.ray import wire
from stepwell._backends.ray.calls import ActorCalls
from stepwell._backends.ray.wire import Ask, Message, News
from stepwell._system import monotonic, pipes
from stepwell._system.ray_connection import is_connected
from stepwell._system.ray_starvation import NO_ACTOR_YET
from stepwell._transport.messages import Assignment, Close, Op, Open, Reply, Request, Work
from stepwell._transport.status import Activity, Doing, WorkerStatus

_NEWS_DELAY = 2.0  # A relay that is silent for longer than this may be stuck itself.
_KILL_WAIT = 5.0


class _ReportedStatus(WorkerStatus):
    """An env's clock runs as the relay reports it, so that late news makes no env look late."""

    def __init__(self) -> None:
        super().__init__()
        self.report: tuple[int, int, float, int | None, float] = 0, 0, 0.0, None, 0.0
        self.heard_at = monotonic()
        self.is_stale = False

    def read(self) -> Activity:
        doing, row, seconds, ticket, held = self.report
        if doing in (Doing.STARTING, Doing.WAITING):
            return Activity(Doing(doing), row, self.heard_at, ticket)
        since = min(monotonic(), self.heard_at + _NEWS_DELAY) - seconds
        return Activity(Doing(doing), row, since, ticket, held, self.is_stale)


class RayLink(Link):
    status: _ReportedStatus
    read_descriptor: int

    def __init__(self, backend: Backend, launch: Callable[[], Any]) -> None:
        self.status, self.outbox = _ReportedStatus(), deque()
        self._backend, self._calls = backend, ActorCalls(launch)
        self.read_descriptor = self._calls.bell.read_descriptor
        self._news: list[tuple[News, float]] = []  # With when it came, until `receive`.
        self._stack: str | None = None
        self._ending: str | None = None

    def flush(self) -> bool:
        messages: list[Message] = []
        while self.outbox:
            request, as_queued = self.next_request(), self.outbox.popleft()
            if type(request) is Assignment:
                self._rows = request.rows
            elif type(request) is Close and not self._has_started():
                self._ending = self._ending or "was never started"
            messages.append((as_queued, self._inputs(request)))
        if messages:
            self._send(messages)
        return True

    def _has_started(self) -> bool:
        if not self._calls.has_answered:
            self._listen()
        return self._calls.has_answered

    def _inputs(self, request: Request) -> list[bytes]:
        board = getattr(self._backend, "board", None)
        if board is None or board.released:
            return []
        if type(request) is Open:
            return wire.dump_rows(wire.carried_over(board), wire.locate(None, self._rows))
        if type(request) is Work and request.op is not Op.RESET:
            rows = wire.locate(request.rows, self._rows)
            return wire.dump_rows(board.step_inputs(rows), rows)
        return []

    def _send(self, messages: list[Message]) -> None:
        if self.is_alive():
            if not self._calls.under_way:  # A relay is silent only while it has a call to answer.
                self.status.heard_at = monotonic()
            self._calls.send(messages)

    def receive(self) -> list[Reply] | None:
        self._listen()
        self._keep_a_call_waiting()
        arrived, self._news = self._news, []
        for news, came_at in arrived:
            self._unload(news, came_at)
        if arrived:
            return [reply for news, _ in arrived for reply in news.replies]
        if not self.is_alive():
            raise EOFError
        return None

    def _unload(self, news: News, came_at: float) -> None:
        board = getattr(self._backend, "board", None)
        if board is not None and not board.released:
            for shipment in news.shipments:
                wire.unload(board, shipment, self._rows, came_at)

    def _listen(self) -> None:
        """Take in all that has arrived."""
        for news, came_at in self._calls.take():
            self._news.append((news, came_at))
            self.status.report, self.status.heard_at = news.activity, monotonic()
            if news.stack is not None:
                self._stack = news.stack
            self._ending = self._ending or news.ending

    def _keep_a_call_waiting(self) -> None:
        """Keep a call to the actor open, since news comes only as the result of a call."""
        quiet = monotonic() - max(self._calls.sent_at, self.status.heard_at)
        if not self._calls.under_way:
            self._send([])
        elif quiet > _NEWS_DELAY and (self._calls.has_answered or not is_connected()):
            # A machine that loses power closes no connection, and Ray leaves its calls pending.
            # A new call fails once Ray has given the node up.
            self._calls.ping()

    def needs_attention(self) -> bool:
        return True

    def is_alive(self) -> bool:
        return self._ending is None and self._calls.failure is None

    def _ask(self, question: Ask, answered: Callable[[], bool], seconds: float) -> None:
        deadline = monotonic() + seconds
        self._send([question])
        while self.is_alive() and not answered() and monotonic() < deadline:
            pipes.poll([(self.read_descriptor, pipes.READABLE)], 0.02)
            self._listen()
            self._keep_a_call_waiting()
        self._calls.bell.ring()  # For what was taken in meanwhile.

    def stack(self) -> str:
        if not self.is_alive():
            return self._stack or ""
        if not self._has_started():
            return NO_ACTOR_YET
        self._stack = None
        self._ask(Ask(stack=True), lambda: self._stack is not None, _NEWS_DELAY)
        stack, self._stack = self._stack, self._stack if self._ending else None
        return "Its actor does not answer." if stack is None else stack

    def kill(self) -> str:
        self._listen()
        if self._calls.has_answered:
            self._ask(Ask(kill=True), lambda: False, _KILL_WAIT)
        if self._ending is None:
            verb = "was lost" if self._calls.has_answered else "could not be started"
            cause = self._calls.failure or "the actor or its node does not answer"
            self._ending = f"{verb} with its Ray actor ({cause})"
            # The envs run in a child of the actor, so only their memory can take the actor down.
            self.status.is_stale = not self._calls.ran_out_of_memory
        self._calls.kill()
        return self._ending

    def close(self) -> None:
        self._calls.bell.close()
