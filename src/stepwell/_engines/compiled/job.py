"""A compiled function that steps and resets a block's envs, and the threads that run it."""

import numpy as np

from stepwell._engines.compiled.threads import Threads
from stepwell._transport.messages import Op
from stepwell._values.spaces import Array

# The places of `Job.cells`. HAS_RUN is for a request that `_server.c` has run but not answered.
OP, HAS_FAILURES, HAS_RUN = range(3)


class Job:
    """The function does the op in `cells` for a range of `rows`, and writes those of the board.

    It goes on after an env has failed, and notes that in `cells`.
    """

    function = context = 0  # Addresses, for `Threads.run`.

    def __init__(self, count: int, threads: int, chunk: int) -> None:
        self.threads, self.chunk = Threads(threads), chunk
        self.rows = np.arange(count)
        self.cells = np.zeros(3, np.int64)

    def run(self, op: Op, rows: Array) -> bool:
        """Return whether any env has failed."""
        cells = self.cells
        if not cells[HAS_RUN]:
            cells[OP], cells[HAS_FAILURES], self.rows[: len(rows)] = op, False, rows
            self._call(len(rows))
        cells[HAS_RUN] = False
        return bool(cells[HAS_FAILURES])

    def _call(self, count: int) -> None:
        self.threads.run(self.function, self.context, count, self.chunk)
