"""`evaluate` with the policy in Ray's workers, what it costs the caller, and what that implies."""

import statistics
from contextlib import contextmanager
from time import perf_counter, process_time

import numpy as np

import stepwell
from benchmarks.in_workers import CHEETAH, HEADER, NUM_CHEETAHS, cheetahs_in_workers, compare
from benchmarks.local_ray import local_cluster
from benchmarks.ray import CORES, Idle
from benchmarks.tables import table
from stepwell._bench.race import abbreviate

STEPS = 250  # Short laps, so that the two backends meet the same machine.


@contextmanager
def noting_the_load(contender, loads):
    """Add the share of a core that this process uses in each lap, with all its threads."""

    def lap(seconds):
        wall, cpu = perf_counter(), process_time()
        rate = inner(seconds)
        loads.append((process_time() - cpu) / (perf_counter() - wall))
        return rate

    with contender as inner:
        yield lap


def seconds_per_episode():
    """Of the caller's CPU, where each episode comes back in a message of its own."""
    laps, count = [], 100
    with stepwell.Pool(Idle, 1, backend="ray") as pool:
        for _ in range(5):
            started = process_time()
            stepwell.evaluate(
                pool,
                lambda batch: np.zeros((1, 6), np.float32),
                episodes=count,
                max_episode_steps=1,
                in_workers=True,
            )
            laps.append((process_time() - started) / count)
    return statistics.median(laps)


def estimate():
    cost, rows = seconds_per_episode(), []
    for step, length in [(50e-6, 1000), (1e-3, 200), (1e-3, 1000), (10e-3, 1000), (100e-3, 20)]:
        rate, limit = min((CORES / step, "the workers"), (length / cost, "the caller"))
        rows.append(
            [f"{step * 1000:g} ms", length, abbreviate(rate), f"{rate * step / CORES:.0%}", limit]
        )
    header = [
        "Step and policy",
        "Episode length",
        "Steps/s, estimated",
        "Of the cores' own",
        "Limit",
    ]
    costs = f"Measured: e = {cost * 1e6:.0f} µs. **Estimated** from this for {CORES:,} workers:"
    return f"{costs}\n\n{table(header, rows)}"


def report() -> str:
    loads = []
    with local_cluster(1, 1):
        on_ray = noting_the_load(cheetahs_in_workers(STEPS, backend="ray"), loads)
        job = f"{CHEETAH} x {NUM_CHEETAHS} on Ray"
        row = compare(job, on_ray, "The process backend", cheetahs_in_workers(STEPS), rounds=11)
        load = f"The caller used {statistics.median(loads):.1%} of a core meanwhile."
        return f"{table(HEADER, [row])}\n\n{load}\n\n{estimate()}"
