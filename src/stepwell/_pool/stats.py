"""What a pool has done so far, and where the time went."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stepwell._pool.driver import Driver

_MOST_ROWS = 16


@dataclass(frozen=True, repr=False)
class Stats:
    """What a pool has done since it was made. It prints as a table.

    Attributes:
        steps: For each env, how many steps it has taken.
        episodes: For each env, how many episodes it has ended.
        step_seconds: For each env, the time inside its `step`.
        reset_seconds: For each env, the time inside its `reset`.
        restarts: For each env, how often it was built again.
        worker_load: For each worker, the share of `seconds` that it spent in its envs.
        wait_seconds: How long callers have waited for replies.
        seconds: How long the pool has run.
        native: Whether the pool's own work in a step is done in C.
    """

    steps: NDArray[np.int64]
    episodes: NDArray[np.int64]
    step_seconds: NDArray[np.float64]
    reset_seconds: NDArray[np.float64]
    restarts: NDArray[np.int64]
    worker_load: NDArray[np.float64]
    wait_seconds: float
    seconds: float
    native: bool = False

    def __repr__(self) -> str:
        """Return a table. Of a large pool it shows the envs that took the most time."""
        count, costs = len(self.steps), self.step_seconds + self.reset_seconds
        shown = np.sort(np.argsort(-costs, kind="stable")[:_MOST_ROWS])
        rows = [("env", "steps", "episodes", "in step", "per step", "in reset", "restarts")]
        rows += [self._row(str(env), slice(env, env + 1)) for env in shown]
        rows.append(self._row("all", slice(None)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        if count > _MOST_ROWS:
            lines.insert(-1, f"(and {count - _MOST_ROWS:,} envs that took less time)")
        loads = " ".join(f"{load:.0%}" for load in self.worker_load)
        waited = f"{_duration(self.wait_seconds)} of {_duration(self.seconds)}"
        return "\n".join([*lines, f"Callers waited {waited}. Load of each worker: {loads}"])

    def _row(self, name: str, envs: slice) -> tuple[str, str, str, str, str, str, str]:
        steps, stepping = self.steps[envs].sum(), self.step_seconds[envs].sum()
        return (
            name,
            f"{steps:,}",
            f"{self.episodes[envs].sum():,}",
            _duration(stepping),
            _duration(stepping / steps) if steps else "-",
            _duration(self.reset_seconds[envs].sum()),
            f"{self.restarts[envs].sum():,}",
        )


def _duration(seconds: float) -> str:
    for scale, unit in ((1, "s"), (1e-3, "ms"), (1e-6, "us")):
        if seconds >= scale:
            return f"{seconds / scale:,.1f} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def read_stats(driver: Driver, seconds: float) -> Stats:
    board, ledger = driver.board, driver.ledger
    starts = [block.start for block in driver.supervisor.blocks.ranges]
    with driver.supervisor.critical:
        driver.supervisor.check_open()
        return Stats(
            steps=ledger.steps.copy(),
            episodes=ledger.episodes.copy(),
            step_seconds=board.step_seconds.copy(),
            reset_seconds=board.reset_seconds.copy(),
            restarts=ledger.restarts.copy(),
            worker_load=np.add.reduceat(board.step_seconds + board.reset_seconds, starts) / seconds,
            wait_seconds=driver.wait_loop.seconds_waited[0],
            seconds=seconds,
            native=driver.is_native,
        )
