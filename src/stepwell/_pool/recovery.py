"""Gives every request that a fault has hit its one reply: an error, a retry or a cut episode."""

from collections.abc import Iterable, Sequence
from functools import partial
from time import monotonic

import numpy as np

from stepwell._errors import EnvError, WorkerDied, name_envs, warn
from stepwell._pool.crew import Crew
from stepwell._pool.faults import Fault, Loss, compose_error
from stepwell._pool.harvest import Harvester
from stepwell._pool.ledger import Ledger, State
from stepwell._pool.rows import Rows, Scope
from stepwell._transport.board import Board
from stepwell._transport.messages import Failed, Reset
from stepwell._transport.spaces import Array, count_nonzero
from stepwell._transport.status import Doing

MOST_FAILURES_IN_A_ROW = 3

# How long an error waits for the other replies of its call, to be reported together with theirs.
_GRACE, _GRACE_AFTER_DEATH = 1.0, 0.05


class Recovery:
    def __init__(
        self, crew: Crew, board: Board, ledger: Ledger, harvester: Harvester, *, restart: bool
    ) -> None:
        count = len(ledger.states)
        self.errors: dict[int, Fault] = {}  # Replies that wait to be raised.
        self.lost: dict[
            int, Fault
        ] = {}  # Envs that went with their worker, until their next reset.
        self.strikes: dict[int, int] = {}  # Failures since the env's last good step.
        self.restarts = np.zeros(count, np.int64)
        self.latest_resets: list[Reset | None] = [None] * count
        self._crew, self._board, self._ledger, self._harvester = crew, board, ledger, harvester
        self._restart = restart
        self._raise_at: dict[int, float] = {}

    def on_failed(self, worker: int, message: Failed) -> None:
        rows = [self._crew.blocks.ranges[worker][row] for row in message.rows]
        fault = Fault.raised(rows[0], message.failure)
        current = [row for row in rows if self._ledger.tickets[row] == message.ticket]
        if len(current) < len(rows):
            self.warn_of_replaced(fault)
        self._resolve(current, fault, blamed=current, doing=message.failure.doing)

    def on_loss(self, loss: Loss, fault: Fault) -> None:
        ledger, (doing, _, _, ticket) = self._ledger, loss.activity
        self.lost |= dict.fromkeys(loss.rows, fault)
        waiting = [row for row in loss.rows if ledger.answered[row] != ledger.tickets[row]]
        suspects = [row for row in waiting if loss.culprit in (row, None)]
        if not ticket and doing is not Doing.WAITING:
            blamed = waiting  # It never got to work. Its successor may not either, so this counts.
        elif loss.was_working and doing is not Doing.CALLING:
            blamed = [row for row in suspects if ledger.tickets[row] == ticket]
            if not blamed and any(self._is_resetting(row) for row in suspects):
                self.warn_of_replaced(fault)
        else:
            blamed = []
        if self._restart and not waiting:
            self._warn_of_restart(fault, loss.rows)
        self._resolve(waiting, fault, blamed, doing)

    def _resolve(
        self, rows: Sequence[int], fault: Fault, blamed: Iterable[int], doing: Doing
    ) -> None:
        """Answer the latest request of each row. Only the `blamed` were running."""
        blamed, excused = set(blamed), fault.reported
        restarted = []
        for row in rows:
            if row in blamed:
                self.strikes[row] = self.strikes.get(row, 0) + 1
            if self._restart and self.strikes.get(row, 0) < MOST_FAILURES_IN_A_ROW:
                restarted.append(row)
                self._recover(row, step_is_whole=row in blamed and doing is Doing.AUTORESETTING)
            elif excused and row not in blamed and self._is_resetting(row):
                self._recover(row, step_is_whole=False)
            else:
                self._answer_with_error(row, fault)
        if restarted:
            self._warn_of_restart(fault, restarted)

    def _recover(self, row: int, *, step_is_whole: bool) -> None:
        if self._is_resetting(row):
            self._reset_again(row, self.latest_resets[row])
        elif step_is_whole or self._harvester.expect_cut(row):
            self._reset_again(row, None)
        else:
            self._answer(row)  # An interrupted row. The env is rebuilt when the caller resets it.
            if row not in self.lost:
                self.restarts[row] += 1

    def _is_resetting(self, row: int) -> bool:
        request = self.latest_resets[row]
        return request is not None and request.ticket == self._ledger.tickets[row]

    def _reset_again(self, row: int, earlier: Reset | None) -> None:
        worker, local = self._crew.blocks.locate(row)
        seeds = {local: earlier.seeds[local]} if earlier and local in earlier.seeds else {}
        options = earlier.options if earlier else None
        request = Reset(self._ledger.repost(row), [local], False, seeds, options)
        self.latest_resets[row] = request
        self.lost.pop(row, None)
        self.restarts[row] += 1
        self._crew.post(worker, request)

    def _answer(self, row: int) -> None:
        self._board.answered_at[row] = monotonic()
        self._ledger.answer(row, int(self._ledger.tickets[row]))

    def _answer_with_error(self, row: int, fault: Fault) -> None:
        self.errors[row] = fault
        self.strikes.pop(row, None)
        grace = _GRACE_AFTER_DEATH if fault.kind is WorkerDied else _GRACE
        self._raise_at[row] = monotonic() + grace
        self._answer(row)

    def intercept_steps(self, rows: Rows) -> set[int]:
        """Answer the steps just posted for lost envs, and return those rows."""
        hit = [row for row in rows.numbers.tolist() if row in self.lost]
        for row in hit:
            if self._restart:
                self._recover(row, step_is_whole=False)
            else:
                self._answer_with_error(row, self.lost[row])
        return set(hit)

    def has_victims(self, states: Array) -> bool:
        """Whether resets of envs in these states may have to do with a fault."""
        return bool(self.errors or self.lost or count_nonzero(states == State.FAILED))

    def intercept_resets(self, rows: Rows, earlier_states: Array) -> set[int]:
        """Answer the resets just posted for envs whose loss nobody knows of, and return those."""
        numbers, hit = rows.numbers.tolist(), set()
        for fault in dict.fromkeys(self.errors[row] for row in numbers if row in self.errors):
            self.warn_of_replaced(fault)
        for row, state in zip(numbers, earlier_states.tolist(), strict=True):
            broken = self.errors.pop(row, None) is not None or state == State.FAILED
            if row in self.lost and not self.lost[row].reported and not broken:
                self._answer_with_error(row, self.lost[row])
                hit.add(row)
            elif self.lost.pop(row, None) or broken:
                self.restarts[row] += 1
        return hit

    def forgive(self, rows: Rows, lengths: Array, interrupted: Array) -> None:
        for row in rows.numbers[(lengths > 0) & ~interrupted].tolist():
            self.strikes.pop(row, None)

    def errors_of(self, owner: int) -> list[int]:
        return [row for row in self.errors if self._ledger.owners[row] == owner]

    def is_overdue(self, owner: int) -> bool:
        """Whether an error of `owner`'s has waited long enough for its fellows."""
        return any(monotonic() >= self._raise_at[row] for row in self.errors_of(owner))

    def take_error(self, owner: int, scope: Scope) -> EnvError | None:
        failed = self.errors_of(owner)
        if not failed:
            return None
        faults = {row: self.errors.pop(row) for row in failed}
        self._ledger.take_errors(np.array(failed))
        # A neighbour whose reply was complete keeps it, but needs a reset all the same.
        causes = set(faults.values())
        for row, fault in self.lost.items():
            if fault in causes and self._ledger.owners[row] == owner:
                faults[row] = fault
        return compose_error(faults, scope.ids_of, scope.name, scope.advice)

    def error_for_call(self, faults: dict[int, Fault], scope: Scope) -> EnvError:
        return compose_error(faults, scope.ids_of, scope.name, scope.advice)

    def check_reachable(self, rows: Rows, scope: Scope) -> None:
        """Raise for envs that a `call` cannot reach. With restarts, it builds them instead."""
        if self.lost and not self._restart:
            if faults := {row: self.lost[row] for row in rows.numbers.tolist() if row in self.lost}:
                raise self.error_for_call(faults, scope)

    def warn_of_replaced(self, fault: Fault) -> None:
        self._warn(fault, "A reset had replaced that request, and builds the env again.")

    def _warn_of_restart(self, fault: Fault, rows: Iterable[int]) -> None:
        self._warn(fault, f"Restarting {name_envs(rows)}.")

    def _warn(self, fault: Fault, consequence: str) -> None:
        if not fault.reported:
            fault.reported = True
            message = f"{fault.tell()}\n{consequence}\n\n{fault.detail}".rstrip()
            self._crew.notices.append(partial(warn, message))
