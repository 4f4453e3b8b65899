"""The state of every env, and the moves that are legal. No I/O, clocks or locks.

    NEW ---- reset ----> BUSY <---- step, reset ---- IDLE
                          |  \\---- a row is taken ---->/
                          |--- its episode's last row is taken ---> ENDED
                          '--- its error is raised --------------> FAILED

A reset is legal in every state. Each request gets a ticket, and an env's reply is ready when
`answered` shows its latest ticket; so the reply to a request that was replaced never counts.
"""

import itertools
from enum import IntEnum

import numpy as np

from stepwell._errors import UsageError, name_envs
from stepwell._transport.board import Index
from stepwell._transport.spaces import Array, count_nonzero


class State(IntEnum):
    IDLE = 0  # These two are False and True, so that a mask of ended rows can be stored as it is.
    ENDED = 1
    NEW = 2
    BUSY = 3
    FAILED = 4


_BUSY, _ENDED = int(State.BUSY), int(State.ENDED)
_NOBODY = 0

_WHY_NO_STEP = {
    State.NEW: "new, not reset yet; call reset() first",
    State.BUSY: "busy, its reply has not been received; call recv() where it was sent, or reset it",
    State.ENDED: "ended, the episode is over; call reset() on it first",
    State.FAILED: "failed; call reset() on it to build it again",
}


class Ledger:
    def __init__(self, answered: Array) -> None:
        count = len(answered)
        self.answered = answered  # The workers write this one.
        self.states = np.full(count, State.NEW, np.int8)
        self.tickets = np.zeros(count, np.int64)
        self.owners = np.full(count, _NOBODY, np.int64)  # Whose reply it is, while it is in flight.
        self.replacements = 0  # Lets a waiter see at a glance that it still has its rows.
        self.new_number = itertools.count(1).__next__  # A ticket, or the name of an owner.

    def post_step(self, rows: Index, ids: Array, owner: int, resetting: Array | None = None) -> int:
        """Return the ticket, or refuse the whole step, calling the rows `ids`.

        The rows of the mask `resetting` are known to be idle or ended, and get a reset instead.
        """
        states = self.states[rows] if resetting is None else self.states[rows] * ~resetting
        if count_nonzero(states):
            reasons = [
                f"{name_envs(ids[states == state])}: {why}"
                for state, why in _WHY_NO_STEP.items()
                if state in states
            ]
            raise UsageError(f"cannot step {'. Cannot step '.join(reasons)}. No env was stepped.")
        return self._post(rows, owner)

    def ended(self, rows: Index) -> Array:
        mask: Array = self.states[rows] == _ENDED
        return mask

    def post_reset(self, rows: Index, owner: int) -> int:
        if count_nonzero(self.owners[rows]):
            self.replacements += 1
        return self._post(rows, owner)

    def _post(self, rows: Index, owner: int) -> int:
        ticket = self.new_number()
        self.states[rows] = _BUSY
        self.tickets[rows] = ticket
        self.owners[rows] = owner
        return ticket

    def repost(self, row: int) -> int:
        """A new ticket for a request that is tried again. Its owner goes on waiting."""
        self.tickets[row] = ticket = self.new_number()
        return ticket

    def answer(self, row: int, ticket: int) -> None:
        """Answer in the worker's stead."""
        if self.tickets[row] == ticket:
            self.answered[row] = ticket

    def unanswered(self, rows: Index) -> Array:
        """A mask of the rows that wait for their worker."""
        mask: Array = self.answered[rows] != self.tickets[rows]
        return mask

    def in_flight(self, rows: Index, owner: int) -> Array:
        mask: Array = self.owners[rows] == owner
        return mask

    def ready(self, rows: Index, owner: int) -> Array:
        mask: Array = (self.answered[rows] == self.tickets[rows]) & (self.owners[rows] == owner)
        return mask

    def hand_over(self, owner: int, heir: int) -> None:
        self.owners[self.owners == owner] = heir

    def take(self, rows: Index, ended: Array | bool) -> None:
        self.states[rows] = ended
        self.owners[rows] = _NOBODY

    def take_errors(self, rows: Index) -> None:
        self.states[rows] = State.FAILED
        self.owners[rows] = _NOBODY
