"""The Ray backend beside the process backend, on two nodes that share this machine."""

import statistics
from contextlib import contextmanager
from functools import partial
from time import perf_counter, process_time

from benchmarks.in_workers import CHEETAH, cheetahs_in_workers, compare
from benchmarks.local_ray import local_cluster
from benchmarks.tables import Figure
from stepwell._bench.contenders import pool_contender

PEER = "The process backend"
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


def report() -> list[Figure]:
    loads = []
    with local_cluster(1, 1):
        pool = partial(pool_contender, CHEETAH, 64, 32, workers=2)
        ours, theirs = pool(backend="ray"), pool(backend="process")
        stepping = compare("HalfCheetah x 64, async use", ours, PEER, theirs, rounds=9)
        ours = noting_the_load(cheetahs_in_workers(STEPS, backend="ray"), loads)
        playing = compare("", ours, PEER, cheetahs_in_workers(STEPS), rounds=9)
    job = f"`in_workers` on 32; the caller uses {statistics.median(loads):.0%} of a core"
    return [stepping, playing._replace(job=job)]
