"""The caller's `post`, `wait` and `take`: the general path, which can do every call.

`_hot_path.c` does the usual calls faster, and passes all others on to here, untouched.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np
from gymnasium import Space

from stepwell._batch import Batch, Finals
from stepwell._errors import Replaced, name_envs
from stepwell._pool.arguments import Options, Seeds
from stepwell._pool.dispatch import Dispatch
from stepwell._pool.ledger import Ledger
from stepwell._pool.oldest import next_in_backlog, oldest_rows
from stepwell._pool.pickled_leaves import UnreadableRow, read_columns, seal_objects
from stepwell._pool.rows import Ids, Rows, Scope
from stepwell._pool.supervisor import Supervisor
from stepwell._pool.waiting import Wait
from stepwell._system import monotonic, pipes
from stepwell._system.fence import fence
from stepwell._system.signals import DeferredSignals
from stepwell._transport.alarm import Alarm
from stepwell._transport.board import Board, Copied, cells, copy_rows
from stepwell._transport.messages import Op
from stepwell._transport.results import Results
from stepwell._values.actions import ActionChecker
from stepwell._values.spaces import Array, count_nonzero


class Exchanging(Protocol):
    def post(
        self,
        scope: Scope,
        ids: Ids | None,
        op: Op,
        actions: Any,
        resetting: Array | None,
        seeds: Seeds,
        options: Options,
        owner: int,
        eager: bool,
        /,
    ) -> Rows:
        """Check a request, enter it in the ledger and send it, or do none of that.

        Each id gets `op`, but those of the mask `resetting` get a reset. `actions` has a row for
        each step, and `seeds` and `options` have an entry for each reset. A restore goes as a reset
        does, with a `Saved` for its options. The replies are for `owner`. With `eager`, the
        workers report each row as it is finished, and not only the last.
        """

    def wait(self, wait: Wait, /) -> bool:
        """Return True once the rows are ready, and False when anything else needs a look."""

    def take(self, wait: Wait, most: int, /) -> Batch | None:
        """Take the `most` oldest rows that are ready, or return None if the wait must go on."""

    def exchange(self, *request: Any) -> Batch | Rows:
        """Do `post`, and perhaps also `wait` and `take` if nothing needs a look meanwhile."""

    def in_flight(self, rows: Rows, owner: int, most: int, /) -> int:
        """Count the rows whose replies are for `owner`, up to `most`."""

    def close(self) -> None:
        """Let go of the shared memory."""


class HotPath:
    def __init__(
        self,
        supervisor: Supervisor,
        board: Board,
        ledger: Ledger,
        dispatch: Dispatch,
        action_spaces: Mapping[int, Space[Any]],
    ) -> None:
        self.supervisor, self.board, self.ledger = supervisor, board, ledger
        self.dispatch, self.last_good = dispatch, dispatch.last_good
        self.layout, self.action_layout = board.observation_layout, board.action_layout
        self.checker = ActionChecker(board.action_layout, action_spaces, self._observed_nan)
        self.alarm = Alarm(board.alarm_cells, len(supervisor.links))
        self.seconds_waited = cells(np.zeros(1))

    def close(self) -> None:
        self.alarm.detach()

    def in_flight(self, rows: Rows, owner: int, most: int) -> int:
        if rows.backlog is not None and self._is_in_backlog(rows, owner, most):
            return most
        return min(most, count_nonzero(self.ledger.in_flight(rows.index, owner)))

    def _is_in_backlog(self, rows: Rows, owner: int, count: int) -> bool:
        return next_in_backlog(self.ledger, rows, owner, count) is not None

    def exchange(self, *request: Any) -> Batch | Rows:
        return self.post(*request)

    # Post

    def post(
        self,
        scope: Scope,
        ids: Ids | None,
        op: Op,
        actions: Any,
        resetting: Array | None,
        seeds: Seeds,
        options: Options,
        owner: int,
        eager: bool,
    ) -> Rows:
        ledger, dispatch, rows = self.ledger, self.dispatch, scope.select(ids)
        steps, resets = rows.divide(resetting) if op.is_step else (None, rows)
        if steps is not None:
            used = None
            if op is Op.STEP_OR_RESET:
                with self.supervisor.critical.lock:
                    due = ledger.needs_reset(rows)
                op, used = Op.STEP, ~due if count_nonzero(due) else None
            columns = self.checker.columns(actions, steps.ids, used, steps.numbers)
            if used is not None:
                steps, resets = rows.divide(due)
            attached = {}
            if self.action_layout.has_pickled:
                attached = seal_objects(steps, columns, remote=self.supervisor.backend.remote)
                columns = [column for column in columns if column.dtype.kind != "O"]
        with self.supervisor.critical:
            self.supervisor.check_open()
            if steps is not None:
                ledger.check_steppable(steps)
            concerns_others = ledger.lost or count_nonzero(ledger.owners[rows.index])
            if resets is not None:
                anew = Op.RESET if op.is_step else op
                dispatch.carry_out(ledger.post_resets(resets, seeds, options, owner, anew), eager)
            if steps is not None:
                dispatch.write_actions(steps, columns)
                dispatch.carry_out(ledger.post_steps(steps, op, owner), eager, attached)
            if concerns_others:
                self.supervisor.waiters.announce()
        return rows

    def _observed_nan(self, row: int) -> bool:
        with self.supervisor.critical.lock:
            self.supervisor.check_open()
            return self.board.now.has_nan(row)

    # Wait

    def wait(self, wait: Wait) -> bool:
        supervisor, waiters, rows = self.supervisor, self.supervisor.waiters, wait.rows
        while (now := monotonic()) < supervisor.next_patrol:
            if wait.news != waiters.news or supervisor.backlogged or supervisor.refusal:
                break
            if rows.backlog is not None and self._is_in_backlog(rows, wait.owner, wait.wanted):
                return not pipes.poll(waiters.watched, 0.0)
            # The counts come first: a row may then count twice and ring early, but none is lost.
            counts = self.alarm.counts.tolist()
            ready = self.ledger.ready(rows.index, wait.owner)
            lacking = wait.wanted - count_nonzero(ready)
            if lacking <= 0:
                # A call that leaves some rows must listen, or quick envs would drown out messages.
                return wait.wanted == len(rows.ids) or not pipes.poll(waiters.watched, 0.0)
            seconds = min(wait.deadline, supervisor.next_patrol) - now
            quotas: Array | int = 0
            if self.alarm.quotas and wait.wanted == len(ready):
                workers = supervisor.blocks.edges[1:].searchsorted(rows.numbers[~ready], "right")
                quotas = np.bincount(workers, minlength=len(counts)) + counts
            set_alarm = partial(self._set_alarm, wait, sum(counts) + lacking, quotas)
            if seconds <= 0 or waiters.sleep(seconds, set_alarm):
                break
        return False

    def _set_alarm(self, wait: Wait, total: int, quotas: Array | int) -> bool:
        supervisor = self.supervisor
        is_current = wait.news == supervisor.waiters.news and not supervisor.refusal
        return is_current and self.alarm.set(total, quotas)

    def check_not_replaced(self, wait: Wait) -> None:
        index = wait.rows.index
        theirs = self.ledger.replaced_since(index, wait.since)
        mine = self.ledger.in_flight(index, wait.owner) & ~theirs
        if wait.until is None and count_nonzero(mine) < wait.wanted:
            ids = wait.rows.ids[theirs if count_nonzero(theirs) else ~mine]
            raise Replaced(
                f"another thread reset {name_envs(ids)} while this one waited for the reply. "
                + wait.scope.advice_if_replaced
            )

    # Take

    def take(self, wait: Wait, most: int) -> Batch | None:
        """Copy the rows out, unpickle them without the lock, and only then tell the ledger."""
        supervisor, ledger = self.supervisor, self.ledger
        with DeferredSignals() as signals:
            with supervisor.critical.lock:
                supervisor.check_open()
                if wait.news != supervisor.waiters.news:
                    self.check_not_replaced(wait)
                rows = oldest_rows(ledger, wait.rows, wait.owner, most)
                if len(rows.ids) < wait.wanted and not wait.until and monotonic() < wait.deadline:
                    return None
                tickets = ledger.tickets[rows.index].tobytes()
                results, *copied = self._read(rows)
            made = signals.allowing(self._make_batch, rows, results, *copied)
            with supervisor.critical.lock:
                supervisor.check_open()
                is_current = tickets == ledger.tickets[rows.index].tobytes()
                still_ours = count_nonzero(ledger.in_flight(rows.index, wait.owner))
                if not is_current or still_ours < len(rows.ids):
                    return None
                if isinstance(made, UnreadableRow):
                    self.dispatch.on_unreadable(*made.args)
                    return None
                if self.dispatch.warn_of_nan(wait.scope, rows, results.rewards):
                    return None  # A filter may make the warning an error, which must lose no row.
                ledger.take(rows, results)
                if self.last_good is not None:
                    self.last_good.copy_observations_from(self.board.now, rows.index)
        return made

    def _make_batch(
        self, rows: Rows, results: Results, now: Copied, ended: Array, final: Copied | None
    ) -> "Batch | UnreadableRow":
        try:
            columns = read_columns(self.layout, now, rows.numbers)
            last = read_columns(self.layout, final, rows.numbers[ended]) if final else []
        except UnreadableRow as error:
            return error
        finals = final and Finals(ended, last, final.infos)
        return Batch(rows.ids.copy(), self.layout, columns, now.infos, finals, *results)

    def _read(self, rows: Rows) -> tuple[Results, Copied, Array, Copied | None]:
        """Copy rows out, with the positions and last steps of those that ended and were reset."""
        board, index = self.board, rows.index
        fence()
        ends = copy_rows(board.terminated, index), copy_rows(board.truncated, index)
        results = self.ledger.results(rows, copy_rows(board.rewards, index), *ends)
        ended = (results.done & results.first).nonzero()[0]
        final = board.final.read(rows.numbers[ended], rows.ids[ended]) if len(ended) else None
        return results, board.now.read(index, rows.ids), ended, final
