"""The state of every env, the moves that are legal, and what a fault leads to. No I/O or locks.

    NEW ---- reset ----> BUSY <---- step, reset ---- IDLE
                          |  \\---- a row is taken ---->/
                          |--- its episode's last row is taken ---> ENDED
                          '--- its error is taken ---------------> FAILED

A reset is legal in every state, and so is a restore, which makes the same moves. Each request gets
a ticket, and an env's reply is ready when `answered` shows its latest ticket; so the reply to a
request that was replaced never counts.

Events come in as calls, which return `Effect`s for the dispatch to carry out. A request that a
fault has hit still gets its one reply: an error, the row of a second try, or an interrupted row.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stepwell._errors import UsageError, WorkerDied, name_envs
from stepwell._pool.faults import WAS_REPLACED, Fault, Loss, Scene, may_restart
from stepwell._pool.rows import Rows
from stepwell._transport.board import Index
from stepwell._transport.messages import Failure, Op
from stepwell._transport.results import Results, results_of, standing_results
from stepwell._transport.status import Doing
from stepwell._values.spaces import Array, count_nonzero

# How long an error waits for the other replies of its call, to be reported together with theirs.
_GRACE, _GRACE_AFTER_DEATH = 1.0, 0.05


class State(IntEnum):
    IDLE = 0  # These two are False and True, so that a mask of ended rows can be stored as it is.
    ENDED = 1
    NEW = 2
    FAILED = 3
    BUSY = 4


# Plain numbers. NumPy looks into an enum, and swallows what a signal handler raises meanwhile.
_FAILED, _BUSY = int(State.FAILED), int(State.BUSY)
_AUTORESET, _RESET, _RESTORE = int(Op.STEP_WITH_AUTORESET), int(Op.RESET), int(Op.RESTORE)
_NOBODY = 0

_WHY_NO_STEP = {
    int(State.NEW): "new, not reset yet; call reset() first",
    _BUSY: "busy, its reply has not been received; call recv() where it was sent, or reset it",
    int(State.ENDED): "ended, the episode is over; call reset() on it first",
    _FAILED: "failed; call reset() on it to build it again",
}


class Send(NamedTuple):
    """Give these rows to their workers. A reset's seed and options are in the ledger."""

    ticket: int
    op: Op
    rows: Index


class Cut(NamedTuple):
    """Put the row's last good observation on the board, as what its step returned."""

    row: int
    autoreset: bool


class Warn(NamedTuple):
    rows: Sequence[int]
    message: str


Effect: TypeAlias = Send | Cut | Warn


class Ledger:
    """Keeps each env's state. The C makes the usual moves on these arrays itself.

    It leaves alone the rows that are in `lost`, `errors`, `strikes`, `cut` or `options`, and
    the resets of those in `next_seeds`.
    """

    def __init__(
        self,
        answered: Array,
        answered_at: Array,
        first_seeds: Sequence[int | None],
        clock: Callable[[], float],
        *,
        restart: bool,
        reward_shape: tuple[int, ...] = (),
    ) -> None:
        count = len(answered)
        self.answered, self.answered_at = answered, answered_at  # The workers write these two.
        self.numbers = itertools.count(1)  # For tickets.
        self.states = np.full(count, int(State.NEW), np.int8)

        # Each env's latest request.
        self.ops = np.zeros(count, np.int8)
        self.tickets = np.zeros(count, np.int64)
        self.owners = np.full(count, _NOBODY, np.int64)  # Whose reply it is, while it is in flight.
        self.seeds = np.full(count, None, object)
        self.options: dict[int, Any] = {}  # Sealed: a reset's, or a restore's `Saved`.
        self._replaced_at = np.zeros(count, np.int64)  # The latest ticket that displaced another.

        self.returns, self.lengths = np.zeros((count, *reward_shape)), np.zeros(count, np.int64)
        # The totals of the latest episode that an autoreset has followed.
        self.final_returns, self.final_lengths = self.returns.copy(), self.lengths.copy()
        self._odd_replies: dict[int, tuple[int, Results]] = {}  # Cut or restored, with the ticket.
        self.steps, self.episodes, self.restarts = np.zeros((3, count), np.int64)

        self.lost: dict[int, Fault] = {}  # Envs that went with their worker, until they are reset.
        self.faults: dict[int, Fault] = {}  # Each env's latest, whatever came of it.
        self.errors: dict[int, Fault] = {}  # Replies that wait to be raised.
        self.strikes: dict[int, int] = {}  # Failures since the env's last good step.
        self.cut: set[int] = set()  # Steps whose reply is an interrupted row.
        self._raise_at: dict[int, float] = {}
        self._retries: dict[int, int] = {}  # The ticket of the latest reset that a fault led to.
        self._replayed_loans = np.full(count, -1)  # The ticket of a `lend` that is `replayed`.
        # For the next reset of each env, if that is given no seed.
        self.next_seeds = {row: seed for row, seed in enumerate(first_seeds) if seed is not None}
        self._clock, self.restarts_envs = clock, restart

    # Requests

    def needs_reset(self, rows: Rows) -> Array:
        """Return a mask of the envs for which `Op.STEP_OR_RESET` is a reset."""
        states = self.states[rows.index]
        mask: Array = (states != 0) & (states != _BUSY)
        if self.lost and not self.restarts_envs:
            mask |= np.isin(rows.numbers, [row for row, f in self.lost.items() if f.reported])
        return mask

    def is_broken(self, row: int) -> bool:
        """Return whether the env failed or was lost, and has not been reset since."""
        state = State(self.states.item(row))
        was_cut = state is State.ENDED and row in self.strikes
        return state is not State.BUSY and (row in self.lost or state is State.FAILED or was_cut)

    def post_rebuild(self, row: int) -> list[Effect]:
        """Note that a broken env is being built again ahead of its reset. It is new then."""
        fault = self.lost.pop(row, None)
        self.restarts[row] += fault is not None or self.states[row] == _FAILED
        self.states[row] = int(State.NEW)
        return _warn_of_restart(fault, [row]) if fault else []

    def check_steppable(self, rows: Rows) -> None:
        if count_nonzero(self.states[rows.index]):
            reasons = self._reasons(rows, State.ENDED)
            raise UsageError(f"cannot step {'. Cannot step '.join(reasons)}. No env was stepped.")

    def check_savable(self, rows: Rows) -> None:
        if count_nonzero(self.states[rows.index] > int(State.ENDED)):
            reasons = self._reasons(rows, State.NEW)
            raise UsageError(f"no snapshot of {'. No snapshot of '.join(reasons)}.")

    def _reasons(self, rows: Rows, first_wrong: State) -> list[str]:
        states = self.states[rows.index]
        return [
            f"{name_envs(rows.ids[states == state])}: {why}"
            for state, why in _WHY_NO_STEP.items()
            if state >= first_wrong and state in states
        ]

    def post_steps(self, rows: Rows, op: Op, owner: int) -> list[Effect]:
        """Enter steps for rows that have passed `check_steppable`."""
        ticket = self._post(rows.index, op, owner)
        hit = [row for row in rows.numbers.tolist() if row in self.lost] if self.lost else []
        effects = _send_but(hit, ticket, op, rows)
        for row in hit:
            if self.restarts_envs:
                effects += self._recover(row, step_is_whole=False)
            else:
                self._answer_with_error(row, self.lost[row])
        return effects

    def post_resets(
        self,
        rows: Rows,
        seeds: Sequence[int | None] | None,
        options: Sequence[Any] | None,
        owner: int,
        op: Op = Op.RESET,
    ) -> list[Effect]:
        """Enter resets or restores, which replace whatever is in flight."""
        ticket, states = self._replace_requests(rows, op, owner)
        self.seeds[rows.index] = seeds
        effects: list[Effect] = []
        hit: list[int] = []
        is_plain = not (options or self.options or self.next_seeds or self.cut)
        if is_plain and not (self.errors or self.lost or count_nonzero(states == _FAILED)):
            return _send_but(hit, ticket, op, rows)
        for place, row in enumerate(rows.numbers.tolist()):
            self._note_arguments(row, options[place] if options else None)
            self.cut.discard(row)
            if error := self.errors.pop(row, None):
                effects += _warn(error, [row], WAS_REPLACED)
            is_broken = error is not None or states[place] == _FAILED
            if row in self.lost and not self.lost[row].reported and not is_broken:
                self._answer_with_error(row, self.lost[row])  # Nobody knows of the loss yet.
                hit.append(row)
            elif self.lost.pop(row, None) or is_broken:
                self.restarts[row] += 1
        return effects + _send_but(hit, ticket, op, rows)

    def _replace_requests(self, rows: Rows, op: Op, owner: int) -> tuple[int, Array]:
        """Post a reset over whatever is in flight. Return its ticket and the former states."""
        states = self.states[rows.index].copy()
        ticket = self._post(rows.index, op, owner)
        self._replaced_at[rows.numbers[states == _BUSY]] = ticket
        return ticket, states

    def _note_arguments(self, row: int, options: Any) -> None:
        first_seed = self.next_seeds.pop(row, None)
        if self.seeds[row] is None and self.ops[row] == _RESET:
            self.seeds[row] = first_seed
        self.options.pop(row, None)
        if options is not None:
            self.options[row] = options

    def set_next_seed(self, row: int, seed: int, *, ends: bool) -> None:
        """Keep a seed for the env's next reset. With `ends`, it cannot be stepped before that."""
        self.next_seeds[row] = seed
        if ends and self.states[row] == int(State.IDLE):
            self.states[row] = int(State.ENDED)

    def _post(self, index: Index, op: Op, owner: int) -> int:
        ticket = next(self.numbers)
        self.states[index], self.ops[index] = _BUSY, int(op)
        self.tickets[index], self.owners[index] = ticket, owner
        return ticket

    def hand_over(self, owner: int, heir: int) -> None:
        self.owners[self.owners == owner] = heir

    # Envs that their worker steps by itself

    def lend(self, rows: Rows, running: bool = False, replayed: bool = False) -> list[Effect]:
        """Hand envs over to their workers. That replaces their requests, as a reset does.

        They count as new meanwhile. If their episodes are `running` on, lost envs stay lost.
        They are `replayed` if the borrower will make up for a fault with no step lost.
        """
        ticket, states = self._replace_requests(rows, Op.RESET, _NOBODY)
        self._replayed_loans[rows.index] = ticket if replayed else -1
        self.states[rows.index] = int(State.NEW)
        effects: list[Effect] = []
        if running:
            return effects
        for row, state in zip(rows.numbers.tolist(), states.tolist(), strict=True):
            self._note_arguments(row, None)
            self.cut.discard(row)
            faults = self.errors.pop(row, None), self.lost.pop(row, None)
            for fault in filter(None, faults):
                effects += _warn(fault, [row], WAS_REPLACED)
            self.restarts[row] += any(faults) or state == _FAILED
        return effects

    def take_back(self, rows: Rows, returns: Array, lengths: Array) -> None:
        """Make lent envs idle again, with these totals. Their rows must be on the board."""
        self.states[rows.index], self._replayed_loans[rows.index] = int(State.IDLE), -1
        self.returns[rows.index], self.lengths[rows.index] = returns, lengths

    def on_lent_progress(self, rows: Rows, steps: Array, episodes: Array) -> None:
        self.steps[rows.index] += steps
        self.episodes[rows.index] += episodes

    def on_lent_fault(self, rows: Sequence[int], fault: Fault) -> list[Effect]:
        """Note a fault of lent envs, which their worker builds again at their next reset."""
        for row in rows:
            self.faults[row] = fault
            self.restarts[row] += 1
            if self.lost.get(row) is fault:
                del self.lost[row]
        return self._warn_of_recovery(fault, rows)

    def _warn_of_recovery(self, fault: Fault, rows: Sequence[int]) -> list[Effect]:
        if all(self._replayed_loans[row] == self.tickets[row] for row in rows):
            return _warn(fault, rows, f"Replaying {name_envs(rows)}.")
        return _warn_of_restart(fault, rows) if self.restarts_envs else []

    # What is in flight

    def unanswered(self, index: Index) -> Array:
        """Return a mask of the rows that wait for their worker."""
        mask: Array = (self.answered[index] != self.tickets[index]) & (self.states[index] == _BUSY)
        return mask

    def awaits(self, row: int, ticket: int) -> bool:
        return bool(self.tickets[row] == ticket and self.unanswered(slice(row, row + 1)))

    def in_flight(self, index: Index, owner: int) -> Array:
        mask: Array = self.owners[index] == owner
        return mask

    def ready(self, index: Index, owner: int) -> Array:
        mask: Array = (self.answered[index] == self.tickets[index]) & (self.owners[index] == owner)
        return mask

    def replaced_since(self, index: Index, number: float) -> Array:
        mask: Array = self._replaced_at[index] > number
        return mask

    def errors_of(self, owner: int) -> list[int]:
        return [row for row in self.errors if self.owners[row] == owner]

    def is_overdue(self, owner: int) -> bool:
        """Return whether an error of `owner`'s has waited long enough for the other replies."""
        return any(self._clock() >= self._raise_at[row] for row in self.errors_of(owner))

    # Replies

    def results(self, rows: Rows, rewards: Array, terminated: Array, truncated: Array) -> Results:
        """Work out the results of rows from the board. Nothing changes until `take`."""
        index, ops = rows.index, self.ops[rows.index]
        results = results_of(
            rewards,
            terminated,
            truncated,
            self.returns[index],
            self.lengths[index],
            was_reset=ops == _RESET if count_nonzero(ops) else None,
            autoreset=ops == _AUTORESET,
            interrupted=np.isin(rows.numbers, list(self.cut)) if self.cut else None,
        )
        for place in (ops == _RESTORE).nonzero()[0].tolist() if self.options else ():
            saved = self.options[rows.numbers[place]].open()
            for column, value in zip(results, saved.results, strict=True):
                column[place] = value
        return results

    def take(self, rows: Rows, results: Results) -> None:
        index, done, first = rows.index, results.done, results.first
        was_step = self.ops[index] < _RESET
        self.steps[index] += was_step & ~results.interrupted
        self.returns[index], self.lengths[index] = results.returns, results.lengths
        self.states[index], self.owners[index] = done & ~first, _NOBODY
        if count_nonzero(done):
            self.episodes[index] += done & was_step
            renewed = rows.numbers[first]
            self.final_returns[renewed] = self.returns[renewed]
            self.final_lengths[renewed] = self.lengths[renewed]
            self.returns[renewed] = self.lengths[renewed] = 0
        if self.strikes or self.cut or self.options:
            copies = [column.copy() for column in results]
            for place, row in enumerate(rows.numbers.tolist()):
                if row in self.cut or self.ops[row] == _RESTORE:
                    reply = Results._make([column[place] for column in copies])
                    self._odd_replies[row] = self.tickets[row], reply
                elif was_step[place]:
                    self.strikes.pop(row, None)
                self.cut.discard(row)
                self.options.pop(row, None)

    def last_reply(self, row: int, reward: Array, terminated: bool, truncated: bool) -> Results:
        """Return what `results` gave for an env that is idle or ended, from the same values."""
        ticket, reply = self._odd_replies.get(row, (0, None))
        if reply is not None and ticket == self.tickets[row]:
            return reply
        if self.ops[row] == _RESET:
            return self.no_step(row)
        done = terminated or truncated
        first = done and self.ops[row] == _AUTORESET
        returns = (self.final_returns if first else self.returns)[row].copy()
        length = (self.final_lengths if first else self.lengths)[row]
        return Results(reward, terminated, truncated, done, first, False, returns, length)

    def no_step(self, row: int) -> Results:
        """Return a reply that shows where the env stands, and no more."""
        return standing_results(self.returns[row].copy(), self.lengths[row])

    def standing(self, rows: Rows) -> tuple[Rows, Results]:
        """Return those of `rows` that are idle, with results that only show where they stand."""
        idle = rows.at((self.states[rows.index] == int(State.IDLE)).nonzero()[0])
        return idle, standing_results(self.returns[idle.numbers], self.lengths[idle.numbers])

    def take_errors(self, owner: int) -> dict[int, Fault]:
        faults = {row: self.errors.pop(row) for row in self.errors_of(owner)}
        self.states[list(faults)], self.owners[list(faults)] = _FAILED, _NOBODY
        return faults

    def lost_with(self, faults: Iterable[Fault]) -> dict[int, Fault]:
        """Return the envs that went with their worker in these faults."""
        causes = set(faults)
        return {row: fault for row, fault in self.lost.copy().items() if fault in causes}

    # What the workers do, and what befalls them

    def on_answered(self, row: int, ticket: int) -> None:
        if self.tickets[row] == ticket:
            self.answered[row] = ticket

    def on_failed(
        self, rows: Sequence[int], ticket: int, failure: Failure, scene: Scene | None = None
    ) -> list[Effect]:
        fault = replace(Fault.raised(rows[0], failure), scene=scene)
        current = [row for row in rows if self.tickets[row] == ticket]
        effects = _warn(fault, rows, WAS_REPLACED) if len(current) < len(rows) else []
        current = [row for row in current if self.answered[row] != ticket]
        return effects + self._resolve(current, fault, current, failure.doing)

    def on_unreadable(self, row: int, fault: Fault) -> list[Effect]:
        """Fail a row that is answered but cannot be read. A step then counts as never made."""
        self.answered[row] = 0
        return self._resolve([row], fault, [row], Doing.STEPPING)

    def on_loss(self, loss: Loss, fault: Fault, rows: Sequence[int] = ()) -> list[Effect]:
        """Note that a worker is gone, with all its envs or, if some are replayed, with `rows`."""
        doing, ticket = loss.activity.doing, loss.activity.ticket
        waiting, effects = self._lose(rows or loss.rows, fault)
        suspects = [row for row in waiting if loss.culprit in (row, None)]
        blamed: list[int] = []
        if ticket is None and doing is not Doing.WAITING:
            blamed = waiting  # It never got to work. Its successor may not either, so this counts.
            doing = Doing.STARTING
        elif loss.was_working and doing not in (Doing.IMPORTING, Doing.CALLING):
            blamed = [row for row in suspects if self.tickets[row] == ticket]
            if not blamed and any(map(self._is_resetting, suspects)):
                effects += _warn(fault, suspects, WAS_REPLACED)
        return effects + self._resolve(waiting, fault, blamed, doing)

    def on_not_brought_back(self, row: int, fault: Fault) -> list[Effect]:
        waiting, effects = self._lose([row], fault)
        return effects + self._resolve(waiting, fault, (), Doing.RESTORING)

    def _lose(self, rows: Sequence[int], fault: Fault) -> tuple[list[int], list[Effect]]:
        """Mark these envs as lost. Return those that still owe a reply, and any warning."""
        self.lost |= dict.fromkeys(rows, fault)
        self.faults |= dict.fromkeys(rows, fault)
        waiting = [row for row in rows if self.unanswered(slice(row, row + 1))]
        return waiting, [] if waiting else self._warn_of_recovery(fault, rows)

    def _resolve(
        self, rows: Sequence[int], fault: Fault, blamed: Iterable[int], doing: Doing
    ) -> list[Effect]:
        """Answer the latest request of each row. Only the `blamed` were running."""
        blamed, restarted = set(blamed), []
        effects: list[Effect] = []
        for row in rows:
            self.faults[row] = fault
            if row in blamed:
                self.strikes[row] = self.strikes.get(row, 0) + 1
            if self.ops[row] == _RESTORE and fault.failure and row in blamed:
                self._answer_with_error(row, fault)  # A new env would refuse the snapshot too.
            elif self.restarts_envs and may_restart(self.strikes.get(row, 0)):
                restarted.append(row)
                is_whole = row in blamed and doing is Doing.AUTORESETTING
                effects += self._recover(row, step_is_whole=is_whole)
            elif fault.reported and row not in blamed and self._is_resetting(row):
                effects += self._recover(row, step_is_whole=False)
            else:
                self._answer_with_error(row, fault)
        return effects + (_warn_of_restart(fault, restarted) if restarted else [])

    def _recover(self, row: int, *, step_is_whole: bool) -> list[Effect]:
        """Cut a step short, or repeat a reset. The row keeps its owner, who goes on waiting."""
        effects: list[Effect] = []
        if not self._is_resetting(row):
            self.seeds[row] = None
            autoreset = bool(self.ops[row] == _AUTORESET)
            if not step_is_whole:
                self.cut.add(row)
                effects.append(Cut(row, autoreset))
            if not autoreset:  # The env is rebuilt when the caller resets it.
                self.restarts[row] += row not in self.lost
                self._answer(row)
                return effects
        self.tickets[row] = self._retries[row] = ticket = next(self.numbers)
        self.lost.pop(row, None)
        self.restarts[row] += 1
        op = Op.RESTORE if self.ops[row] == _RESTORE else Op.RESET
        return [*effects, Send(ticket, op, np.array([row]))]

    def _is_resetting(self, row: int) -> bool:
        return bool(self.ops[row] >= _RESET or self._retries.get(row) == self.tickets[row])

    def _answer(self, row: int) -> None:
        self.answered_at[row], self.answered[row] = self._clock(), self.tickets[row]

    def _answer_with_error(self, row: int, fault: Fault) -> None:
        self.errors[row] = fault
        self.strikes.pop(row, None)
        grace = _GRACE_AFTER_DEATH if fault.kind is WorkerDied else _GRACE
        self._raise_at[row] = self._clock() + grace
        self._answer(row)

    def detach(self) -> None:
        """Let go of the shared memory."""
        self.answered, self.answered_at = self.answered.copy(), self.answered_at.copy()


def _send_but(answered: list[int], ticket: int, op: Op, rows: Rows) -> list[Effect]:
    return [Send(ticket, op, np.setdiff1d(rows.numbers, answered) if answered else rows.index)]


def _warn_of_restart(fault: Fault, rows: Sequence[int]) -> list[Effect]:
    return _warn(fault, rows, f"Restarting {name_envs(rows)}.")


def _warn(fault: Fault, rows: Sequence[int], consequence: str) -> list[Effect]:
    message = fault.as_warning(consequence)
    return [Warn(rows, message)] if message else []
