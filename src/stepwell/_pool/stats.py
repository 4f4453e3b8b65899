"""What a pool has done so far, and where the time went."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stepwell._pool.exchange import Exchange


@dataclass(frozen=True)
class Stats:
    """The arrays have one entry per env, but for `worker_load`, which has one per worker."""

    steps: NDArray[np.int64]
    episodes: NDArray[np.int64]
    step_seconds: NDArray[np.float64]
    reset_seconds: NDArray[np.float64]
    restarts: NDArray[np.int64]
    worker_load: NDArray[np.float64]  # The share of `seconds` that a worker spent in its envs.
    wait_seconds: float
    seconds: float


def read_stats(exchange: Exchange, seconds: float) -> Stats:
    board = exchange.board
    starts = [block.start for block in exchange.crew.blocks.ranges]
    return Stats(
        steps=exchange.harvester.steps.copy(),
        episodes=exchange.harvester.episodes.copy(),
        step_seconds=board.step_seconds.copy(),
        reset_seconds=board.reset_seconds.copy(),
        restarts=exchange.recovery.restarts.copy(),
        worker_load=np.add.reduceat(board.step_seconds + board.reset_seconds, starts) / seconds,
        wait_seconds=exchange.crew.seconds_waited,
        seconds=seconds,
    )
