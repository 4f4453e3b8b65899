"""Python envs on the thread backend, which pays only where the interpreter has no GIL."""

import sys

from benchmarks.pool import CARTPOLE
from benchmarks.tables import Figure, beside
from stepwell._bench.contenders import pool_contender
from stepwell._bench.race import race


def report() -> list[Figure]:
    pools = {kind: pool_contender(CARTPOLE, 64, backend=kind) for kind in ("thread", "process")}
    threads, processes = race(pools, rounds=15, seconds=0.15).values()
    assert not sys._is_gil_enabled()
    job = "CartPole x 64 on threads, Python {}.{} with no GIL".format(*sys.version_info)
    return [beside(job, threads, "On processes", processes)]
