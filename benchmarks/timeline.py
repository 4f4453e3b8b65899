"""Where the time of a lockstep call goes, by the clocks that the workers keep on the board."""

from time import monotonic

import numpy as np

import stepwell
from benchmarks.pool import WORKLOADS, Workload
from benchmarks.tables import table
from stepwell._bench.contenders import random_actions

SECONDS = 2.0


def measure(workload: Workload) -> list[str]:
    name, factory, count, *_ = workload
    with stepwell.Pool(factory, count, seed=0) as pool:
        pool.reset()
        board, actions = pool._driver.board, random_actions(pool.action_space, count)
        clocks = board.answered_at, board.step_seconds, board.reset_seconds
        calls, readings, end = [], [], monotonic() + SECONDS
        while (started := monotonic()) < end:
            pool.step(next(actions))
            calls.append((started, monotonic()))
            readings.append(b"".join(clocks))
        firsts = [block.start for block in pool._driver.supervisor.blocks.ranges]
    answered, stepping, resetting = (
        np.frombuffer(b"".join(readings)).reshape(-1, 3, count).swapaxes(0, 1)
    )
    began, returned = np.array(calls)[1:].T
    busy = np.add.reduceat(np.diff(stepping + resetting, axis=0), firsts, axis=1)
    finished = np.maximum.reduceat(answered[1:], firsts, axis=1)
    stages = [
        (finished - busy).mean(axis=1) - began,
        busy.mean(axis=1),
        finished.max(axis=1) - finished.mean(axis=1),
        returned - finished.max(axis=1),
        returned - began,
    ]
    return [f"{name} x {count}", *(f"{np.median(stage) * 1e6:,.0f}" for stage in stages)]


def report() -> str:
    stages = ["To the first env", "In the envs", "For the slower worker", "Back to the caller"]
    return table(["µs", *stages, "The call"], map(measure, WORKLOADS[:5]))
