"""Which faults each pool survives, and how soon stepwell reports and replaces a dead worker."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import stepwell
from benchmarks.tables import table
from tests.faults.thirty_faults import SCENARIOS, Env, play
from tests.support.system import die

POOLS = "Stepwell", "AsyncVectorEnv"


def recovery_times() -> str:
    reported, replaced = [], []
    with stepwell.Pool(partial(Env, die), 2) as pool:
        pool.reset()
        for _ in range(20):
            started = time.perf_counter()
            with suppress(stepwell.WorkerDied):
                pool.step([0, 1])
            reported.append(time.perf_counter() - started)
            pool.reset()
            replaced.append(time.perf_counter() - started)
    rows = [
        [name, f"{statistics.median(times) * 1e3:.0f} ms", f"{max(times) * 1e3:.0f} ms"]
        for name, times in (("reported", reported), ("replaced and reset", replaced))
    ]
    return table(["A dead worker is", "Median of 20", "Slowest"], rows)


def report() -> str:
    times = recovery_times()
    with ThreadPoolExecutor(3) as threads:  # Most of the time goes on waiting for a watchdog.
        columns = [list(threads.map(partial(play, pool), SCENARIOS)) for pool in POOLS]
    totals = [f"**{c.count('passes')} of {len(c) - c.count('n/a')}**" for c in columns]
    rows = [*zip(SCENARIOS, *columns, strict=True), ["**Passed**", *totals]]
    return f"{table(['Fault', 'stepwell', 'Gymnasium AsyncVectorEnv'], rows)}\n\n{times}"
