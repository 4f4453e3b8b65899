"""Lets a client end workers, at once or when one of their calls takes too long."""

from stepwell._pool.dispatch import Dispatch
from stepwell._pool.rows import Rows
from stepwell._transport.status import Limit


class WorkerControl:
    def __init__(self, dispatch: Dispatch) -> None:
        self._dispatch, self._supervisor = dispatch, dispatch.supervisor
        self.kills = dispatch.supervisor.kills  # By row: how often its worker was late.

    def kill(self, rows: Rows) -> None:
        """End these envs' workers at once. No warning follows, and a reset starts them again."""
        blocks = self._supervisor.blocks
        for worker, _ in blocks.split(rows.index):
            self._supervisor.kill(worker, self._dispatch)
            if fault := self._dispatch.ledger.lost.get(blocks.ranges[worker].start):
                fault.reported = True

    def limit(self, rows: Rows, limit: Limit | None) -> None:
        """Set a limit for each reset and step of these envs, beside the pool's own.

        None takes it away, except from the requests that are still unanswered.
        """
        limits, dispatch = self._supervisor.call_limits, self._dispatch
        with self._supervisor.critical:
            if limit is not None:
                limits.set(rows.numbers.tolist(), limit)
            elif self._supervisor.refusal is None:
                limits.lift(rows.numbers.tolist(), dispatch.ledger.tickets * (dispatch.owed() > 0))
