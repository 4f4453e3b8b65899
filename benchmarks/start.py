"""What a small pool takes to start and to keep, and what a large one keeps of the rate."""

from time import perf_counter

import psutil

import stepwell
from benchmarks.tables import Figure, beside
from stepwell._bench.contenders import pool_contender
from stepwell._bench.race import race


def start() -> tuple[float, float]:
    started = perf_counter()
    with stepwell.Pool("CartPole-v1", 32) as pool:
        pool.reset()
        seconds, caller = perf_counter() - started, psutil.Process()
        family = [caller, *caller.children(recursive=True)]
        return seconds, sum(process.memory_info().rss for process in family) / 1e6


def report() -> list[Figure]:
    seconds, megabytes = sorted(start() for _ in range(5))[2]
    rates = race({count: pool_contender("CartPole-v1", count) for count in (256, 4096)})
    return [
        Figure(
            "32 CartPoles: start and first reset; resident memory of all processes",
            f"{seconds:.2f} s; {megabytes:.0f} MB",
        ),
        beside("CartPole x 4,096", rates[4096], "256 of them", rates[256]),
    ]
