"""Takes steps, resets and restores to a pool's envs, for views, seats and coroutines alike.

    submit, flush   make a request, and see that the workers have it
    wait, wake      wait for rows, errors or a condition, and return what has come
    exchange        do `submit` and `wait` in one, for exactly the rows of that request
    receive         wait for a number of rows, and raise any error
    close           end the workers

A signal handler may raise anywhere in here. So each change is one step of the hot path, or is made
in the critical section.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from stepwell._batch import Batch
from stepwell._errors import UsageError
from stepwell._pool.arguments import Options, Seeds
from stepwell._pool.control import WorkerControl
from stepwell._pool.dispatch import Dispatch
from stepwell._pool.faults import Fault, OnError, compose_error
from stepwell._pool.hot_path import HotPath
from stepwell._pool.later_seeds import LaterSeeds
from stepwell._pool.ledger import Ledger
from stepwell._pool.native import accelerated
from stepwell._pool.notices import Catch
from stepwell._pool.queries import Queries
from stepwell._pool.replay.recovery import Recovery
from stepwell._pool.rows import OWNERS, Ids, Rows, Scope
from stepwell._pool.snapshots import Codec
from stepwell._pool.supervisor import Supervisor
from stepwell._pool.wait_loop import WaitLoop
from stepwell._pool.waiting import NO_NEWS_SEEN, Wait
from stepwell._system import monotonic
from stepwell._system.signals import DeferredSignals
from stepwell._transport.board import Board, Index
from stepwell._transport.messages import Description, Op, Spaces
from stepwell._values.pickling import Sealed
from stepwell._values.spaces import Array, count_nonzero


class Replies(NamedTuple):
    """What a wait has taken. It is false if that is nothing."""

    batch: Batch | None
    faults: dict[int, Fault]  # By the pool's own numbers. These envs now need a reset.

    def __bool__(self) -> bool:
        return self.batch is not None or bool(self.faults)


class EnvStates(Protocol):
    """What a client may read of the envs' states, by the pool's own numbers. It needs no lock."""

    tickets: Array  # These change with every step, reset and restore.
    answered_at: Array
    faults: dict[int, Fault]  # Each env's latest.
    next_seeds: dict[int, int]  # For an env's next reset, if that is given none.

    def in_flight(self, index: Index, owner: int) -> Array: ...
    def unanswered(self, index: Index) -> Array: ...
    def is_broken(self, row: int) -> bool: ...
    def lost_with(self, faults: Iterable[Fault]) -> dict[int, Fault]: ...


class Driver:
    """Drives one pool. `supervisor`, `board`, `ledger`, `dispatch` and `wait_loop` are for `_pool`.

    Attributes:
        scope: All of the pool's envs. Every other scope is a `part` of it.
        states: What a client may read of the ledger.
        notices: The warnings and the output that the next call on their envs will issue.
        queries: Makes the requests that are not answered by a row.
        workers: Kills workers, and sets further time limits.
        later_seeds: Seeds the resets that follow a collector's episodes.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        board: Board,
        description: Sealed[Description],
        own_spaces: Mapping[int, Spaces],
        identities: Sequence[str],
        first_seeds: Sequence[int | None],
        *,
        on_error: OnError,
        journal: bool,
        stall_after: float | None,
    ) -> None:
        restarts, self.remote = on_error != "raise", supervisor.backend.remote
        self.supervisor, self.board, self.own_spaces = supervisor, board, own_spaces
        self.blocks, self.action_layout = supervisor.blocks, board.action_layout
        self.scope = Scope(np.arange(self.blocks.num_envs), supervisor.check_open)
        self.ledger = ledger = Ledger(
            board.answered,
            board.answered_at,
            first_seeds,
            monotonic,
            restart=restarts,
            reward_shape=board.reward_shape,
        )
        self.states: EnvStates = ledger
        self.dispatch = dispatch = Dispatch(
            supervisor, board, ledger, description, restarts or journal
        )
        codec = Codec(board, identities)
        if journal:
            dispatch.recovery = Recovery(dispatch, codec, replays=on_error == "replay")
        self._waiters, self.notices = supervisor.waiters, dispatch.notices

        action_spaces = {row: own.action_space for row, own in own_spaces.items()}
        self._general_path = HotPath(supervisor, board, ledger, dispatch, action_spaces)
        self._hot_path = accelerated(self._general_path)
        self.is_native = self._hot_path is not self._general_path
        self.wait_loop = WaitLoop(self._general_path, self._hot_path, stall_after or math.inf)
        self._wait = self.wait_loop.run
        self.submit = self._hot_path.post  # `Exchanging.post` describes it.
        # The owners of calls that an exception has left, with the owners that inherit their rows.
        self._abandoned: dict[int, int] = {}

        self.queries = Queries(dispatch, self.wait_loop, codec)
        self.workers = WorkerControl(dispatch)
        self.later_seeds = LaterSeeds(supervisor, board, ledger)

    @property
    def stall_after(self) -> float:
        return self.wait_loop.stall_after

    def flush(self, scope: Scope, rows: Rows) -> None:
        """Wait until the workers of `rows` have been given all that was submitted."""
        supervisor = self.supervisor
        if supervisor.backlogged:
            supervisor.flush()
        if supervisor.blocked:
            workers = {worker for worker, _ in self.blocks.split(rows.index)}
            self.wait_loop.until(scope, lambda: workers.isdisjoint(supervisor.blocked), rows)
        if self.notices:
            self.notices.issue(rows)

    def wait(
        self,
        scope: Scope,
        until: Callable[[], bool],
        rows: Rows | None = None,
        *,
        timeout: float | None = None,
        errors_together: bool = False,
        deliver: Callable[[Replies], None] | None = None,
        catch: Catch | None = None,
    ) -> Replies:
        """Wait until the scope has any reply, or until a condition holds. Take all that have come.

        Any number of threads may wait on one scope. Each reply goes to one of them.

        Args:
            scope: Whose replies to take.
            until: Is asked without the lock: first, after each `wake`, and at each patrol.
            rows: If given, the scope's other envs are left out, also from warnings.
            timeout: Seconds after which the wait ends all the same.
            errors_together: Whether an error waits a little for the scope's other replies.
            deliver: Gets any replies, with no signal handler's turn since they were taken.
            catch: Gets the rows and the exception where a filter makes an error of a warning,
                which then does not end the wait.
        """
        news = self._waiters.news
        wait = Wait(scope, rows or scope.all, scope.owner, 1, news, math.inf, timeout, until)
        wait.watched, wait.catch, wait.errors_together = wait.rows, catch, errors_together
        if not until():
            wait.wanted += self.wait_loop.errors_held_back(wait)
            self._wait(wait)
        elif monotonic() >= self.supervisor.next_patrol:
            wait.until = lambda: True
            self._wait(wait)
        if not count_nonzero(self.ledger.ready(wait.rows.index, wait.owner)):
            return Replies(None, {})
        if deliver is None:
            return self._take_replies(wait)
        with DeferredSignals():
            if replies := self._take_replies(wait):
                deliver(replies)
        return replies

    def wake(self) -> None:
        """Have every wait ask its `until` again. It takes no lock, so an event loop may call it."""
        if self.supervisor.refusal is None:
            self._waiters.nudge()

    def exchange(
        self, scope: Scope, ids: Ids | None, op: Op, actions: Any, seeds: Seeds, options: Options
    ) -> Batch:
        """Submit a request, and wait for exactly its rows. Errors are raised."""
        owner, news = next(OWNERS), self._waiters.news
        try:
            got = self._hot_path.exchange(
                scope, ids, op, actions, None, seeds, options, owner, False
            )
            if isinstance(got, Batch):
                return got
            wait = Wait(scope, got, owner, len(got.ids), news)
            return self._wait_for_batch(wait, wait.wanted)
        except BaseException:
            # One assignment, so a second Ctrl-C cannot interrupt it.
            self._abandoned[owner] = scope.owner
            self._hand_over_abandoned()
            raise

    def receive(
        self,
        scope: Scope,
        most: int | None,
        timeout: float | None,
        *,
        or_more: bool = False,
        until: Callable[[], bool] | None = None,
    ) -> Batch:
        """Wait for the `most` oldest of the scope's rows, or for all. Errors are raised.

        With `or_more`, the others that are ready by then come too. With `until`, the wait is for
        any one row, even if none is in flight, and the batch is empty if the condition comes first.
        """
        news, since = self._waiters.news, next(self.ledger.numbers)
        scope.check_open()
        try:
            scope.receivers.append(since)
            if scope.receivers[0] != since:
                raise UsageError(
                    "another thread is in recv() already. Give each thread its own view."
                )
            if self._abandoned:
                self._hand_over_abandoned()
            count = len(scope.all.ids)
            most = count if most is None or most > count else most
            wanted = 1 if until else self._hot_path.in_flight(scope.all, scope.owner, most)
            if not wanted and timeout is None:
                raise UsageError(
                    "recv() could never return: nothing is in flight. "
                    "Call send() or async_reset() first."
                )
            if until and until():
                news = NO_NEWS_SEEN
            wait = Wait(scope, scope.all, scope.owner, wanted, news, since, timeout, until)
            return self._wait_for_batch(wait, count if or_more else wanted)
        finally:
            scope.receivers.remove(since)

    def _wait_for_batch(self, wait: Wait, most: int) -> Batch:
        while True:
            self._wait(wait)
            if self.ledger.errors and (faults := self._take_errors(wait.owner)):
                # A neighbour whose reply was complete keeps it, but needs a reset all the same.
                lost = self.ledger.lost_with(faults.values())
                faults |= {r: f for r, f in lost.items() if self.ledger.owners[r] == wait.owner}
                raise compose_error(faults, wait.scope.ids_of, wait.scope.name, wait.scope.advice)
            if (batch := self._hot_path.take(wait, most)) is not None:
                return batch

    def _take_replies(self, wait: Wait) -> Replies:
        batch = self._hot_path.take(wait, len(wait.rows.ids)) or None
        has_errors = self.ledger.errors and not self.wait_loop.errors_held_back(wait)
        return Replies(batch, self._take_errors(wait.owner) if has_errors else {})

    def _take_errors(self, owner: int) -> dict[int, Fault]:
        with self.supervisor.critical:
            return self.ledger.take_errors(owner)

    def _hand_over_abandoned(self) -> None:
        with self.supervisor.critical:
            while self._abandoned:
                self.ledger.hand_over(*self._abandoned.popitem())

    def close(self) -> None:
        if (last_notices := self.supervisor.close(self._let_go)) is not None:
            self.notices.issue(None)
            for issue in last_notices:
                issue()

    def _let_go(self) -> None:
        self._hot_path.close()
        self.ledger.detach()
        self.board.release()
