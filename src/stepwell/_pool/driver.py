"""The one way to a pool's envs, for views, seats, coroutines and collectors alike.

    new_scope                  name some envs, with replies of their own
    submit, flush              ask for steps, resets or restores
    call, snapshot, rebuild    ask something else of envs; the answer comes in a `PendingCall`
    wait                       wait for rows, errors or a condition, and return what has come
    wake                       have every wait ask its condition again
    limit_calls, limit_steps   change how long an env may take
    warn_of_replaced           turn an error that nobody is left to hear into a warning
    kill, close                end some envs' workers, or all

`exchange`, `receive` and `wait_until` are the usual combinations of these, and all go through the
same loop. A signal handler may raise anywhere in here: each change is one step of the hot path, or
is made in the critical section.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, Protocol

import numpy as np

from stepwell._batch import Batch
from stepwell._errors import StallWarning, UsageError, warn
from stepwell._pool.calls import Function, PendingCall
from stepwell._pool.dispatch import Dispatch
from stepwell._pool.faults import Fault, OnError, compose_error
from stepwell._pool.hot_path import HotPath, Options, Seeds
from stepwell._pool.later_seeds import LaterSeeds
from stepwell._pool.ledger import Ledger
from stepwell._pool.native import accelerated
from stepwell._pool.notices import Catch, issue_catching
from stepwell._pool.replay.recovery import Recovery
from stepwell._pool.rows import Ids, Rows, Scope
from stepwell._pool.snapshots import Codec, PendingSnapshots
from stepwell._pool.stalls import Stalls
from stepwell._pool.supervisor import Supervisor
from stepwell._pool.waiting import NEVER_ENOUGH, NO_NEWS_SEEN, Wait
from stepwell._system.signals import DeferredSignals
from stepwell._transport.board import Board, Index
from stepwell._transport.messages import Description, Op, Rebuild, Spaces, TakeSnapshot
from stepwell._transport.status import Limit
from stepwell._values.pickling import Sealed
from stepwell._values.spaces import Array, count_nonzero

_LOOKS_PER_STALL = 50  # Envs are looked at so many times within `stall_after`.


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
    """Drives one pool. Its `supervisor`, `board`, `ledger` and `dispatch` are for `_pool` alone."""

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
        self.restarts_envs = on_error != "raise"
        self.supervisor, self.board, self.own_spaces = supervisor, board, own_spaces
        self.ledger = Ledger(
            board.answered,
            board.answered_at,
            first_seeds,
            monotonic,
            restart=self.restarts_envs,
            reward_shape=board.reward_shape,
        )
        self.states: EnvStates = self.ledger
        self.blocks, self.action_layout = supervisor.blocks, board.action_layout
        self.later_seeds = LaterSeeds(supervisor, board, self.ledger)
        self.kills = supervisor.kills
        self.codec = Codec(board, identities)
        self.stall_after = stall_after or math.inf
        self.remote = supervisor.backend.remote
        self.check_open = supervisor.check_open
        self.dispatch = dispatch = Dispatch(
            supervisor, board, self.ledger, description, self.restarts_envs or journal
        )
        if journal:
            dispatch.recovery = Recovery(dispatch, self.codec, replays=on_error == "replay")
        self._waiters, self._notices = supervisor.waiters, dispatch.notices
        self._general_path = HotPath(
            supervisor,
            board,
            self.ledger,
            dispatch,
            {row: own.action_space for row, own in own_spaces.items()},
        )
        self._hot_path = accelerated(self._general_path)
        self.seconds_waited = self._general_path.seconds_waited
        self.is_native = self._hot_path is not self._general_path
        self.submit = self._hot_path.post  # `Exchanging.post` describes it.
        # The owners of calls that an exception has left, with the owners that inherit their rows.
        self._abandoned: dict[int, int] = {}
        self._stalls = Stalls(self.blocks.num_envs)
        self._looked_at = self._waited_by_then = 0.0  # The latest look for stalls.

    def new_scope(self, numbers: Array) -> Scope:
        self.check_open()
        return Scope(numbers, next(self.ledger.numbers))

    # Asking

    def flush(self, scope: Scope, rows: Rows) -> None:
        """Wait until the workers of `rows` have been given all that was submitted."""
        supervisor = self.supervisor
        if supervisor.backlogged:
            supervisor.flush()
        if supervisor.blocked:
            workers = {worker for worker, _ in self.blocks.split(rows.index)}
            self.wait_until(scope, lambda: workers.isdisjoint(supervisor.blocked), rows)
        if self._notices:
            self._notices.issue(rows)

    def call(
        self,
        rows: Rows,
        functions: Sequence[Function],
        sets: str | None = None,
        only_reads: bool = False,
    ) -> PendingCall:
        """Have a function run on each env, after any step in flight. `sets` names what they set."""
        with self.supervisor.critical:
            self.check_open()
            # A new env must not answer for one that was lost. What is set holds for both, though.
            may_rebuild = self.restarts_envs and sets is not None
            call = PendingCall() if may_rebuild else self.dispatch.new_call(rows)
            if not call.faults:
                self.dispatch.post_call(call, rows.numbers.tolist(), functions, sets, only_reads)
        return call

    def snapshot(self, scope: Scope, rows: Rows) -> PendingSnapshots:
        """Have the workers copy envs that are idle or ended."""
        numbers, dispatch = rows.numbers.tolist(), self.dispatch
        with self.supervisor.critical:
            self.check_open()
            self.ledger.check_savable(rows)
            if (call := dispatch.new_call(rows)).faults:
                return PendingSnapshots(self.codec, scope, rows, call, [], None)
            last_rows = [*map(dispatch.last_row, numbers)]
            recipes = dispatch.recovery.recipes(numbers) if dispatch.recovery else None
            dispatch.post_query(call, numbers, TakeSnapshot)
        return PendingSnapshots(self.codec, scope, rows, call, last_rows, recipes)

    def rebuild(self, row: int) -> PendingCall:
        """Have an env built again with no reset, which might need the options of a task."""
        call = PendingCall()
        with self.supervisor.critical:
            self.check_open()
            self.dispatch.carry_out(self.ledger.post_rebuild(row))
            self.dispatch.post_query(call, [row], Rebuild)
        return call

    # Waiting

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
            wait.wanted += self._errors_held_back(wait)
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

    def wait_until(self, scope: Scope, until: Callable[[], bool], rows: Rows | None = None) -> None:
        """Wait for a condition alone, such as a call's end. Output is issued for `rows`."""
        nobody = next(self.ledger.numbers)
        self._wait(Wait(scope, rows or scope.all, nobody, NEVER_ENOUGH, NO_NEWS_SEEN, until=until))

    def wake(self) -> None:
        """Have every wait ask its `until` again. It takes no lock, so an event loop may call it."""
        if self.supervisor.refusal is None:
            self._waiters.nudge()

    def exchange(
        self, scope: Scope, ids: Ids | None, op: Op, actions: Any, seeds: Seeds, options: Options
    ) -> Batch:
        """Submit a request, and wait for exactly its rows. Errors are raised."""
        owner, news = next(self.ledger.numbers), self._waiters.news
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
        self.check_open()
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

    def _wait(self, wait: Wait) -> None:
        """Return when the wait is over, or an error of its owner's is due. It changes no row.

        The hot path sleeps, and comes back here whenever anything but rows needs a look.
        """
        supervisor, waited, counted = self.supervisor, self.seconds_waited, monotonic()
        if supervisor.backlogged:
            supervisor.flush()
        while not self._hot_path.wait(wait):
            now = monotonic()
            waited[0] += now - counted
            counted = now
            supervisor.attend(self.dispatch, waited[0])
            if self.dispatch.recovery:
                self.dispatch.recovery.keep_up()
            self._warn_of_stalls(wait, now)
            wait.news = self._waiters.news
            if self._is_over(wait):
                break
            supervisor.check_can_wait()
            if self._notices:
                self._notices.issue(wait.rows, wait.catch)
        if self._notices:
            self._notices.issue(wait.rows, wait.catch)
        waited[0] += monotonic() - counted

    def _is_over(self, wait: Wait) -> bool:
        with self.supervisor.critical.lock:
            self.check_open()
            wait.scope.check_open()
            self._general_path.check_not_replaced(wait)
            if wait.errors_together:
                wait.wanted = 1 + self._errors_held_back(wait)
            has_rows = count_nonzero(self.ledger.ready(wait.rows.index, wait.owner)) >= wait.wanted
            if has_rows or self.ledger.is_overdue(wait.owner):
                return True
        if wait.until is not None and wait.until():
            return True
        return monotonic() >= wait.deadline and not self.supervisor.backlogged

    def _warn_of_stalls(self, wait: Wait, now: float) -> None:
        """Warn of any env of the wait's scope that stands still, be it needed now or not."""
        stalls, supervisor, stall_after = self._stalls, self.supervisor, self.stall_after
        looks = now - self._looked_at >= stall_after / _LOOKS_PER_STALL
        if not looks and stalls.longest < stall_after:
            return
        with supervisor.critical.lock:
            self.check_open()
            owed = self.dispatch.owed()
            if looks and now > self._looked_at:
                passed, waited = now - self._looked_at, self.seconds_waited[0]
                more = min(waited - self._waited_by_then, passed)
                self._looked_at, self._waited_by_then = now, waited
                # For a worker that was held up by the caller, only the time of waits counts.
                stalls.look(owed, np.where(supervisor.take_held_up(), more, passed))
            due = stalls.due((wait.watched or wait.scope.all).numbers, owed, stall_after)
        if due:
            rows, scope = sorted(due), wait.scope
            told = supervisor.describe_stall(scope.names(rows), rows, scope.name, max(due.values()))
            issue_catching(rows, partial(warn, told, StallWarning), wait.catch)

    # Taking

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
        has_errors = self.ledger.errors and not self._errors_held_back(wait)
        return Replies(batch, self._take_errors(wait.owner) if has_errors else {})

    def _errors_held_back(self, wait: Wait) -> int:
        """Count the errors that still wait for the other replies of their scope."""
        ledger = self.ledger
        if not (wait.errors_together and ledger.errors):
            return 0
        with self.supervisor.critical.lock:
            are_due = ledger.is_overdue(wait.owner) or not ledger.unanswered(wait.rows.index).any()
            return 0 if are_due else len(ledger.errors_of(wait.owner))

    def _take_errors(self, owner: int) -> dict[int, Fault]:
        with self.supervisor.critical:
            return self.ledger.take_errors(owner)

    def _hand_over_abandoned(self) -> None:
        with self.supervisor.critical:
            while self._abandoned:
                self.ledger.hand_over(*self._abandoned.popitem())

    def warn_of_replaced(self, fault: Fault, row: int) -> None:
        """Make a warning of an error that was taken, but that nobody is left to hear."""
        with self.supervisor.critical:
            self.dispatch.carry_out(self.ledger.warn_of_replaced(fault, [row]))

    # Time limits

    def limit_calls(self, scope: Scope, limit: Limit | None) -> None:
        """Set a limit for each reset and step of these envs, beside the pool's own.

        None takes it away, but for the requests that are still unanswered.
        """
        limits, rows = self.supervisor.call_limits, scope.all.numbers.tolist()
        with self.supervisor.critical:
            if limit is not None:
                limits.update(dict.fromkeys(rows, (limit, math.inf)))
            elif self.supervisor.refusal is None:
                owed = self.dispatch.owed()
                for row in rows:
                    if (was := limits.pop(row, None)) and owed[row]:
                        limits[row] = was[0], self.ledger.tickets.item(row)

    def limit_steps(self, seconds: float | None) -> None:
        """Change `step_timeout`, for plain envs and while no step is in flight."""
        self.supervisor.set_limit("step_timeout", seconds)

    # The end

    def kill(self, rows: Rows) -> None:
        """End these envs' workers at once. No warning follows, and a reset starts them again."""
        for worker, _ in self.blocks.split(rows.index):
            self.supervisor.kill(worker, self.dispatch)
            if fault := self.ledger.lost.get(self.blocks.ranges[worker].start):
                fault.reported = True

    def close(self) -> None:
        if (last_notices := self.supervisor.close(self._let_go)) is not None:
            self._notices.issue(None)
            for issue in last_notices:
                issue()

    def _let_go(self) -> None:
        self._hot_path.close()
        self.ledger.detach()
        self.board.release()
