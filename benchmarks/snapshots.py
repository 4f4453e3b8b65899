"""How large snapshots are, and how many a pool takes and restores per second."""

from collections.abc import Callable
from time import perf_counter

import stepwell
from benchmarks.tables import Figure

ENVS = ["stepwell/HalfCheetah-v5", "HalfCheetah-v5", "ALE/Pong-v5"]
NUM_ENVS, SECONDS = 8, 1.5


def per_second(call: Callable[[], object], between: Callable[[], object]) -> str:
    count, seconds = 0, 0.0
    while seconds < SECONDS:
        between()
        started = perf_counter()
        call()
        count, seconds = count + NUM_ENVS, seconds + perf_counter() - started
    return f"{float(f'{count / seconds:.2g}'):,.0f}"


def measure(env: str) -> Figure:
    with stepwell.Pool(env, NUM_ENVS, seed=0) as pool:
        steps = stepwell.rollouts(pool, None, steps=1, seed=0)
        for _ in range(50):
            next(steps)
        saved = pool.snapshot()
        pool.restore(saved)
        saving = per_second(pool.snapshot, steps.__next__)
        restoring = per_second(lambda: pool.restore(saved), steps.__next__)
    job = f"`{env}`: size; snapshots and restores a second"
    return Figure(job, f"{len(saved[0]) / 1000:.3g} kB; {saving}; {restoring}")


def report() -> list[Figure]:
    return [measure(env) for env in ENVS]
