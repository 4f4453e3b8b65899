"""How large snapshots are, and how many a pool takes and restores per second."""

from collections.abc import Callable
from time import perf_counter

import stepwell
from benchmarks.tables import table

ENVS = [
    "stepwell/CartPole-v1",
    "stepwell/HalfCheetah-v5",
    "stepwell/Pong-v5",
    "CartPole-v1",
    "HalfCheetah-v5",
    "ALE/Pong-v5",
]
NUM_ENVS, SECONDS = 8, 0.7
HEADER = ["Env", "Size, kB", "Snapshots per second", "Restores per second"]


def per_second(call: Callable[[], object], between: Callable[[], object]) -> str:
    count, seconds = 0, 0.0
    while seconds < SECONDS:
        between()
        started = perf_counter()
        call()
        count, seconds = count + NUM_ENVS, seconds + perf_counter() - started
    return f"{float(f'{count / seconds:.2g}'):,.0f}"


def measure(env: str) -> list[object]:
    with stepwell.Pool(env, NUM_ENVS, seed=0) as pool:
        steps = stepwell.rollouts(pool, None, steps=1, seed=0)
        for _ in range(50):
            next(steps)
        saved = pool.snapshot()
        pool.restore(saved)
        saving = per_second(pool.snapshot, steps.__next__)
        restoring = per_second(lambda: pool.restore(saved), steps.__next__)
    return [f"`{env}`", f"{len(saved[0]) / 1000:.3g}", saving, restoring]


def report() -> str:
    return table(HEADER, map(measure, ENVS))
