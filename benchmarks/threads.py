"""Python envs on the thread backend, which pays only where the interpreter has no GIL."""

import platform
import sys

from benchmarks.pool import CARTPOLE, Uneven
from benchmarks.tables import table
from stepwell._bench.contenders import ceiling_contender, pool_contender
from stepwell._bench.race import race

WORKLOADS = [("CartPole", CARTPOLE, 64, None), ("100 µs, 2% at 5 ms, async use", Uneven, 32, 8)]


def report() -> str:
    rows = []
    for name, factory, count, recv in WORKLOADS:
        pools = {b: pool_contender(factory, count, recv, backend=b) for b in ("thread", "process")}
        rates = race({**pools, "ceiling": ceiling_contender(factory, count)})
        share = rates["thread"].median / rates["ceiling"].median
        rows.append([f"{name} x {count}", *rates.values(), f"{share:.0%}"])
    gil = "with" if getattr(sys, "_is_gil_enabled", lambda: True)() else "without"
    title = f"Python {platform.python_version()} {gil} the GIL"
    return table([title, "Threads", "Processes", "Ceiling", "Threads, of ceiling"], rows)
