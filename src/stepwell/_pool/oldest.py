"""Chooses the rows that a `recv` takes. It reads the ledger, and changes nothing there."""

import numpy as np

from stepwell._pool.ledger import Ledger
from stepwell._pool.rows import Rows
from stepwell._values.spaces import Array

# A backlog is kept only if it has so many rows, and enough for so many calls.
SHORTEST_BACKLOG, CALLS_PER_BACKLOG = 512, 16


def oldest_rows(ledger: Ledger, rows: Rows, owner: int, most: int) -> Rows:
    """Return the `most` oldest of `rows` that are ready for `owner`, in the order of `rows`.

    If many are left over, their positions and tickets are kept as `rows.backlog`, oldest first.
    Later calls take from there, so their cost follows the rows that they take.
    """
    if (positions := next_in_backlog(ledger, rows, owner, most)) is not None:
        return rows.at(np.sort(positions))
    rows.backlog = None
    ready = ledger.ready(rows.index, owner)
    if ledger.errors:
        ready &= ~np.isin(rows.numbers, list(ledger.errors))
    positions = ready.nonzero()[0]
    if len(positions) > most:
        by_age = positions[ledger.answered_at[rows.numbers[positions]].argsort(kind="stable")]
        positions, left = np.sort(by_age[:most]), by_age[most:]
        if len(left) >= max(SHORTEST_BACKLOG, CALLS_PER_BACKLOG * most):
            rows.backlog = np.stack([left, ledger.tickets[rows.numbers[left]]], axis=1)
    return rows.at(positions)


def next_in_backlog(ledger: Ledger, rows: Rows, owner: int, most: int) -> Array | None:
    """Return the positions of the backlog's first `most` rows that are still ready, or None."""
    backlog, span = rows.backlog, 2 * most
    while backlog is not None and 0 < most <= len(backlog):
        positions, tickets = backlog[:span].T
        numbers = rows.numbers[positions]
        current = ledger.ready(numbers, owner) & (ledger.tickets[numbers] == tickets)
        if ledger.errors:
            current &= ~np.isin(numbers, list(ledger.errors.copy()))
        if len(places := current.nonzero()[0][:most]) == most:
            rows.backlog = backlog[places[0] :]
            found: Array = positions[places]
            return found
        backlog, span = backlog if span < len(backlog) else None, 4 * span
    return None
