"""When to take checkpoints, and when to stop bringing an env back. No I/O or locks."""

from collections import Counter, deque
from collections.abc import Collection, Sequence

import numpy as np

from stepwell._pool.faults import Loss
from stepwell._pool.ledger import Ledger
from stepwell._pool.replay.journal import Journal
from stepwell._pool.rows import Blocks
from stepwell._transport.status import Doing
from stepwell._values.spaces import Array

LONGEST_REPLAY = 0.75  # Seconds per worker, unless checkpoints would take too much of its time:
_WORK_PER_CHECKPOINT = 24
_NEARLY_DUE = 0.7  # Such workers save along with one that is due, since a batch waits for each.
_TIMINGS = 3  # The quickest of so many checkpoints counts: imports or a busy machine slow some.
# What a replay takes beside the envs' own time. The last two stand for memory more than for time.
_PER_ROUND, _PER_ENTRY, _PER_BYTE, _PER_EXTRA = 20e-6, 4e-6, 2e-8, 1e-3

# Losses of a worker with no replay finished between them. After so many, the env that was running
# is given up, and after twice as many all are.
MOST_LOSSES_IN_A_ROW = 5
_MOST_LOSSES_IN_SAVING = 3


class CheckpointSchedule:
    """A worker's envs are saved when a replay of what they did since would take long enough."""

    def __init__(self, journal: Journal, blocks: Blocks) -> None:
        self._journal, self._blocks = journal, blocks
        sizes = np.diff(blocks.edges)
        per_entry = _PER_ENTRY + _PER_BYTE * journal.pages.itemsize
        self._per_entry = np.repeat(per_entry + _PER_ROUND / sizes, sizes)
        # Each worker's work until the latest checkpoint that was asked for, and that has come.
        self._asked, self._saved = np.zeros((2, len(sizes)))
        self._timings: list[deque[float]] = [deque([0.0], _TIMINGS) for _ in sizes]
        self._intervals = np.full(len(sizes), LONGEST_REPLAY)
        self._losses: Counter[int] = Counter()  # By the row that was being saved.

    def due(self, env_seconds: Array, replaying: Collection[int] = ()) -> dict[int, list[int]]:
        """Return the rows to save now, by worker. `env_seconds` is each env's total time so far.

        A replay inflates that time while it lasts, so workers with rows in `replaying` must wait.
        """
        journal, blocks = self._journal, self._blocks
        work = env_seconds + journal.entries_added * self._per_entry
        work += journal.extras_added * _PER_EXTRA + journal.bytes_added * _PER_BYTE
        now = np.add.reduceat(work, blocks.edges[:-1])
        due: dict[int, list[int]] = {}
        for row in sorted(journal.unsaved):
            due.setdefault(blocks.worker_of[row], []).append(row)
        journal.unsaved.clear()
        shares = (now - self._asked) / np.maximum(self._intervals, 1e-9)
        shares[[blocks.worker_of[row] for row in replaying]] = 0
        for worker in (shares >= (_NEARLY_DUE if shares.max() >= 1 else 1)).nonzero()[0].tolist():
            self._asked[worker], due[worker] = now[worker], list(blocks.ranges[worker])
        return {worker: [*filter(self._can_be_saved, rows)] for worker, rows in due.items()}

    def _can_be_saved(self, row: int) -> bool:
        return self._journal.knows(row) and self._losses[row] < _MOST_LOSSES_IN_SAVING

    def on_saved(self, worker: int, rows: Collection[int], seconds: float) -> None:
        if self._saved[worker] != self._asked[worker]:  # Or it was only of rows that had none.
            self._saved[worker], timings = self._asked[worker], self._timings[worker]
            timings.append(seconds)
            self._intervals[worker] = max(min(timings) * _WORK_PER_CHECKPOINT, LONGEST_REPLAY)
        for row in rows if self._losses else ():
            del self._losses[row]

    def on_loss(self, loss: Loss) -> None:
        self._asked[loss.worker] = self._saved[loss.worker]  # One that was under way is due again.
        if loss.activity.doing is Doing.SAVING and loss.culprit is not None:
            self._losses[loss.culprit] += 1


class Tries:
    """A request gets two tries, and a worker some more to bring its envs back."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._failed: dict[int, int] = {}  # The ticket of each row's latest request that failed.
        self._failed_calls: dict[int, int] = {}  # Likewise, by worker.
        self._losses: Counter[int] = Counter()
        self._replayed: dict[int, int] = {}  # The ticket of each worker's latest finished replay.
        # Losses after a replay and before any other request, as by a thread that the replay starts.
        self._relapses: Counter[int] = Counter()

    def has_another(self, row: int, ticket: int) -> bool:
        """Note that a request has failed, and return whether it gets another try."""
        is_first, self._failed[row] = self._failed.get(row) != ticket, ticket
        return is_first

    def call_has_another(self, loss: Loss, ticket: int) -> bool:
        """Return whether a call whose worker was lost gets another try."""
        if not loss.was_working or loss.activity.ticket != ticket:
            return True
        is_first = self._failed_calls.get(loss.worker) != ticket
        self._failed_calls[loss.worker] = ticket
        return is_first

    def on_replayed(self, worker: int, ticket: int) -> None:
        self._replayed[worker] = ticket
        del self._losses[worker]

    def to_give_up(self, loss: Loss) -> Sequence[int]:
        """Count a loss, and return the envs that are not to be brought back after it."""
        ledger, doing, ticket = self._ledger, loss.activity.doing, loss.activity.ticket
        self._losses[loss.worker] = losses = 1 if ticket else self._losses[loss.worker] + 1
        if ticket:
            is_relapse = ticket == self._replayed.get(loss.worker)
            self._relapses[loss.worker] = self._relapses[loss.worker] + 1 if is_relapse else 0
        if max(losses, self._relapses[loss.worker]) >= 2 * MOST_LOSSES_IN_A_ROW:
            return loss.rows
        culprits = [] if loss.culprit is None else [loss.culprit]
        if ticket is None:
            return culprits if losses >= MOST_LOSSES_IN_A_ROW else []
        if not loss.was_working or doing in (Doing.IMPORTING, Doing.CALLING, Doing.SAVING):
            return []
        return [
            row
            for row in culprits or loss.rows
            # A request that was replaced may well be one that hangs, and nobody waits for it.
            if ledger.replaced_since(slice(row, row + 1), ticket)
            or (ledger.awaits(row, ticket) and not self.has_another(row, ticket))
        ]
