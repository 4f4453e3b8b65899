"""The caller's calls to one actor, which never wait."""

import contextlib
import pickle
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeAlias

import ray

from stepwell._backends.ray.wire import Message, News, count_pieces, cut
from stepwell._system import monotonic
from stepwell._system.ray_connection import is_connected
from stepwell._transport.alarm import Bell

_MOST_RELAUNCHES = 2
_SIZES_KEPT = 4  # A call has room for the largest of so many results before it.

# The pieces of a call's result and the time when they came, or why it failed.
_Result: TypeAlias = tuple[list[bytes], float] | BaseException


class ActorCalls:
    """Each call carries messages there, and one `News` back, for which `bell` rings.

    Attributes:
        under_way: The number of calls that have not been taken in.
        has_answered: Whether the actor has ever done so.
        failure: Why the actor is lost, once it is.
        ran_out_of_memory: Whether Ray ended it for that reason.
    """

    def __init__(self, launch: Callable[[], Any]) -> None:
        self._launch = launch
        self._start_actor()
        self.bell = Bell()
        self.sent_at = monotonic()
        self.has_answered = self.ran_out_of_memory = False
        self.failure: str | None = None
        self._unanswered: list[bytes] = []  # All that was sent, until the first answer.
        self._early: dict[int, tuple[News, float]] = {}  # What came back ahead of its turn.
        self._sizes = deque([0], _SIZES_KEPT)
        self._sent = self._taken = self._relaunches = 0

    def _start_actor(self) -> None:
        self.actor = self._launch()
        self.under_way = 0
        self._methods = {1: self.actor.exchange}  # By the number of pieces that they return.
        self._results: deque[_Result] = deque()  # A thread of Ray's adds to these.

    def send(self, messages: list[Message]) -> None:
        count = count_pieces(max(self._sizes))
        pickled = pickle.dumps((self._sent, count, messages), pickle.HIGHEST_PROTOCOL)
        self._sent += 1
        if not self.has_answered:
            self._unanswered.append(pickled)
        self._exchange(pickled, count)

    def ping(self) -> None:
        """Ask for nothing, and ring only if that fails."""
        results = self._results

        def on_done(future: Future[Any]) -> None:
            if error := future.exception():
                results.append(error)
                self.bell.ring()

        self._call(lambda: [self.actor.ping.remote()])[0].add_done_callback(on_done)

    def _exchange(self, pickled: bytes, count: int) -> None:
        def call() -> Any:
            if count not in self._methods:
                self._methods[count] = self.actor.exchange.options(num_returns=count)
            returned = self._methods[count].remote(*cut(pickled, count_pieces(len(pickled))))
            return [returned] if count == 1 else returned

        self.under_way += 1
        first, *rest = self._call(call)
        first.add_done_callback(partial(self._on_piece, self._results, [], rest))

    def _call(self, call: Callable[[], Any]) -> list[Future[Any]]:
        self.sent_at = monotonic()
        try:
            if not is_connected():  # Ray would start a cluster of its own.
                raise ConnectionError("this process has left the cluster")
            return [reference.future() for reference in call()]
        except Exception as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return [failed]

    def _on_piece(
        self,
        results: deque[_Result],
        pieces: list[bytes],
        rest: list[Future[bytes]],
        future: Future[bytes],
    ) -> None:
        if (error := future.exception()) is None:
            pieces.append(future.result())
            if rest:
                rest[0].add_done_callback(partial(self._on_piece, results, pieces, rest[1:]))
                return
        results.append(error or (pieces, monotonic()))
        self.bell.ring()

    def take(self) -> list[tuple[News, float]]:
        """Return the news that has come back, in order, each with the time when it came."""
        self.bell.silence()
        error = None
        while self._results:
            result = self._results.popleft()
            if isinstance(result, BaseException):
                error = result
                continue
            pickled = b"".join(result[0])
            news = News._make(pickle.loads(pickled))
            self._early[news.number] = news, result[1]
            self._sizes.append(len(pickled))
            self._unanswered.clear()
            self.has_answered = True
            self.under_way -= 1
        if error is not None and self.failure is None and not self._relaunch(error):
            self.failure = " ".join(str(error).split())
            self.ran_out_of_memory = isinstance(error, ray.exceptions.OutOfMemoryError)
        taken = []
        while self._taken in self._early:
            taken.append(self._early.pop(self._taken))
            self._taken += 1
        return taken

    def _relaunch(self, error: BaseException) -> bool:
        """Start another actor if this one went to a node whose death Ray had yet to notice."""
        deaths = ray.exceptions.RayActorError, ray.exceptions.ActorUnschedulableError
        if self.has_answered or self._relaunches == _MOST_RELAUNCHES:
            return False
        if not isinstance(error, deaths):
            return False
        self._relaunches += 1
        self.kill()
        try:
            self._start_actor()
        except Exception:  # The first one's death is reported.
            return False
        for pickled in self._unanswered:
            self._exchange(pickled, 1)
        return True

    def kill(self) -> None:
        if self.actor is not None and is_connected():
            with contextlib.suppress(Exception):  # It may be of a connection that has been closed.
                ray.kill(self.actor)
        self.actor, self._methods = None, {}
