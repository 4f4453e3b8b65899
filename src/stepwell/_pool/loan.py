"""Envs that their workers step by themselves, for a collector whose policy runs there."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stepwell._errors import Closed, EnvError
from stepwell._pool.calls import PendingCall
from stepwell._pool.driver import Driver
from stepwell._pool.faults import Fault, compose_error
from stepwell._pool.rows import Rows, Scope
from stepwell._pool.standing import after_replays
from stepwell._transport.board import FrameRows
from stepwell._transport.messages import Play
from stepwell._values.pickling import Sealed, seal
from stepwell._values.spaces import Array
from stepwell._worker.runner import LocalRunner


@dataclass(eq=False)
class Share:
    """The envs of a view that one worker hosts. `own` has the worker's numbers for them."""

    rows: Rows
    own: Sequence[int]
    has_whole_worker: bool


class Standing(NamedTuple):
    """Where a share's envs stand, when their worker has played and each awaits an action."""

    rows: FrameRows
    returns: Array
    lengths: Array
    states: list[bytes]  # Only for a pool with a journal.


class Loan:
    """A view's envs, by worker. While they are lent, nothing but a reset or a restore is legal."""

    def __init__(self, driver: Driver, scope: Scope) -> None:
        self._driver, self._scope = driver, scope
        self.shares: list[Share] = []
        ids, blocks, start = scope.all.numbers.argsort(), driver.blocks, 0
        for worker, some in blocks.split(scope.all.index):
            own = some or range(len(blocks.ranges[worker]))
            self.shares.append(Share(scope.select(ids[start : start + len(own)]), own, not some))
            start += len(own)
        self._dispatch, self._ledger = driver.dispatch, driver.ledger
        self._supervisor = driver.supervisor
        recovery = self._dispatch.recovery
        self.remote = driver.remote
        self.restarts, self.has_journal = driver.ledger.restarts_envs, recovery is not None
        self.replays = recovery is not None and recovery.replays

    def lend(self, rows: Rows, *, running: bool = False, replayed: bool = False) -> None:
        """Leave envs to their workers, which reset them or go on with the `running` episodes.

        Running envs that were lost stay lost, so the next `post` for them fails. A fault of
        envs that are `replayed` is announced as one that costs no step.
        """
        with after_replays(self._driver, self._scope):
            self._dispatch.carry_out(self._ledger.lend(rows, running, replayed))
            if self._dispatch.recovery:
                self._dispatch.recovery.forget(rows.numbers.tolist())
        self._driver.wake()

    def take_back(self, share: Share, standing: Standing) -> Fault | None:
        """End the loan of a share, unless it was lost meanwhile. Then return that fault."""
        rows, dispatch = share.rows, self._dispatch
        with self._supervisor.critical:
            self._supervisor.check_open()
            if lost := dispatch.new_call(rows).faults:
                return next(iter(lost.values()))
            dispatch.board.now.write(rows.numbers, standing.rows)
            if dispatch.last_good is not None:
                dispatch.last_good.copy_observations_from(dispatch.board.now, rows.index)
            if dispatch.recovery:
                dispatch.recovery.start_from(rows.numbers.tolist(), standing.states)
            self._ledger.take_back(rows, standing.returns, standing.lengths)
        return None

    def post(self, share: Share, function: Callable[[Any, int], Any]) -> PendingCall:
        """Have the share's worker run `function` as a `Play`, and do not wait.

        It is pickled by reference, so the user's values in it have to be sealed.
        """
        play = partial(Play, function=Sealed(function, remote=False))
        with self._supervisor.critical:
            self._supervisor.check_open()
            if not (call := self._dispatch.new_call(share.rows)).faults:
                self._dispatch.post_query(call, share.rows.numbers[:1].tolist(), play)
        return call

    def wait_for_any(self, calls: Mapping[Share, PendingCall]) -> None:
        supervisor, scope = self._supervisor, self._scope
        try:
            supervisor.patrols_rarely = len(scope.all.ids) == supervisor.blocks.num_envs
            self._driver.wait_loop.until(
                scope, lambda: any(map(PendingCall.is_over, calls.values()))
            )
        finally:
            supervisor.patrols_rarely = False

    def following_tasks(
        self, tasks: Sequence[Mapping[str, Any]], places: Array, stride: int
    ) -> AbstractContextManager[bool]:
        """Within the block, autoresets go through `tasks` as `Engine.give_tasks` says.

        It yields whether they do.
        """
        return self._with_tasks(partial(self._give_tasks, tasks, places, stride))

    @contextmanager
    def following_next_tasks(self) -> Iterator[bool]:
        """Likewise, but each autoreset takes the task that `put_next_tasks` has written."""
        with self._with_tasks(self._follow_next_tasks) as follows:
            try:
                yield follows
            finally:
                with suppress(Closed):  # Steps on a cluster would go on carrying them.
                    if follows:
                        self.put_next_tasks(dict.fromkeys(self._scope.all.ids.tolist(), b"\0"))

    @contextmanager
    def _with_tasks(self, ask: Callable[[], list[PendingCall]]) -> Iterator[bool]:
        """A rebuilt or replayed env would not know of the tasks, so such pools ask nothing."""
        if self.restarts or self.has_journal:
            yield False
            return
        try:
            calls = ask()
            self._driver.wait_loop.until(self._scope, lambda: all(map(PendingCall.is_over, calls)))
            results = [next(iter(call.results.values()), None) for call in calls]
            yield all(isinstance(result, Sealed) and result.open() for result in results)
        finally:
            with suppress(Closed):
                self._give_tasks(None, self._scope.all.ids, 0)

    def _give_tasks(
        self, tasks: Sequence[Mapping[str, Any]] | None, places: Array, stride: int
    ) -> list[PendingCall]:
        sealed = seal(tasks, "a task", remote=self.remote)
        return [
            self.post(s, partial(_give_tasks, s.own, sealed, places[s.rows.ids], stride))
            for s in self.shares
        ]

    def _follow_next_tasks(self) -> list[PendingCall]:
        return [self.post(share, partial(_follow_next_tasks, share.own)) for share in self.shares]

    def put_next_tasks(self, pickles: Mapping[int, bytes]) -> None:
        """Write pickled tasks on the board, by id. Each has `TASK_BYTES` at most."""
        with self._supervisor.critical.lock:
            self._supervisor.check_open()
            self._dispatch.board.put_next_tasks(self._scope.all.numbers, pickles)

    def count(self, share: Share, steps: Array, episodes: Array) -> None:
        """Add to the envs' statistics."""
        with self._supervisor.critical:
            self._ledger.on_lent_progress(share.rows, steps, episodes)

    def warn_of_nan(self, share: Share, returns: Array) -> None:
        with self._supervisor.critical:
            self._dispatch.warn_of_nan(self._scope, share.rows, returns)
        self._dispatch.notices.issue(share.rows)

    def fail(self, ids: Sequence[int], fault: Fault) -> EnvError | None:
        """Note a fault of lent envs. Return the error to raise, unless the pool restarts them."""
        rows = self._scope.select(np.array(ids))
        with self._supervisor.critical:
            self._dispatch.carry_out(self._ledger.on_lent_fault(rows.numbers.tolist(), fault))
        self._dispatch.notices.issue(rows)
        return None if self.restarts else self.error_of(dict.fromkeys(ids, fault))

    def error_of(self, faults: Mapping[int, Fault]) -> EnvError:
        """Compose the error for faults that are given by id."""
        scope = self._scope
        by_row = {scope.all.numbers.item(env): fault for env, fault in faults.items()}
        return compose_error(by_row, scope.ids_of, scope.name, scope.advice)


def _follow_next_tasks(rows: Sequence[int], runner: LocalRunner, ticket: int) -> bool:
    return runner.engine.follow_next_tasks(rows)


def _give_tasks(
    rows: Sequence[int],
    tasks: Sealed[Any],
    places: Array,
    stride: int,
    runner: LocalRunner,
    ticket: int,
) -> bool:
    return runner.engine.give_tasks(rows, tasks.open(), places.tolist(), stride)
