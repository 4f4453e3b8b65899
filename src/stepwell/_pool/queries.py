"""The requests that a worker answers by a message, and not by a row."""

from collections.abc import Sequence

from stepwell._pool.calls import Function, PendingCall
from stepwell._pool.dispatch import Dispatch
from stepwell._pool.rows import Rows, Scope
from stepwell._pool.snapshots import Codec, PendingSnapshots
from stepwell._pool.wait_loop import WaitLoop
from stepwell._transport.messages import Call, Query, Rebuild, TakeSnapshot


class Queries:
    """Each query runs after the env's step in flight. Its answer arrives during any later wait."""

    def __init__(self, dispatch: Dispatch, wait_loop: WaitLoop, codec: Codec) -> None:
        self._dispatch, self._ledger = dispatch, dispatch.ledger
        self._supervisor, self._wait_loop, self.codec = dispatch.supervisor, wait_loop, codec

    def call(
        self,
        rows: Rows,
        functions: Sequence[Function],
        sets: str | None = None,
        only_reads: bool = False,
    ) -> PendingCall:
        """Have a function run on each env. `sets` names the attribute that they set."""
        blocks, by_row = (
            self._supervisor.blocks,
            dict(zip(rows.numbers.tolist(), functions, strict=True)),
        )
        with self._supervisor.critical:
            self._supervisor.check_open()
            # A new env must not answer for one that was lost. What is set holds for both, though.
            may_rebuild = self._ledger.restarts_envs and sets is not None
            call = PendingCall() if may_rebuild else self._dispatch.new_call(rows)
            if not call.faults:
                ticket, queries = next(self._ledger.numbers), dict[int, Query]()
                for worker, own in blocks.by_worker(by_row).items():
                    theirs = {row: by_row[blocks.ranges[worker][row]] for row in own}
                    queries[worker] = Call(ticket, own, theirs, sets, only_reads)
                self._dispatch.post_queries(call, queries)
        return call

    def snapshot(self, scope: Scope, rows: Rows) -> PendingSnapshots:
        """Have the workers copy envs that are idle or ended."""
        numbers, dispatch = rows.numbers.tolist(), self._dispatch
        with self._supervisor.critical:
            self._supervisor.check_open()
            self._ledger.check_savable(rows)
            if (call := dispatch.new_call(rows)).faults:
                return PendingSnapshots(self.codec, scope, rows, call, [], None)
            last_rows = [*map(dispatch.last_row, numbers)]
            recipes = dispatch.recovery.recipes(numbers) if dispatch.recovery else None
            dispatch.post_query(call, numbers, TakeSnapshot)
        return PendingSnapshots(self.codec, scope, rows, call, last_rows, recipes)

    def rebuild(self, row: int) -> PendingCall:
        """Have an env built again without a reset, since that might need a task's options."""
        call = PendingCall()
        with self._supervisor.critical:
            self._supervisor.check_open()
            self._dispatch.carry_out(self._ledger.post_rebuild(row))
            self._dispatch.post_query(call, [row], Rebuild)
        return call

    def wait(self, scope: Scope, call: PendingCall, rows: Rows | None = None) -> None:
        """Wait until a call is over, and take no row. Only the output of `rows` is issued."""
        self._wait_loop.until(scope, call.is_over, rows)
