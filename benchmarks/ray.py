"""The Ray backend beside the process backend, on two nodes that share this machine."""

import itertools
import statistics
from contextlib import contextmanager
from functools import partial
from time import perf_counter, process_time

from benchmarks.in_workers import CHEETAH, cheetah_rollouts, cheetahs_in_workers, compare
from benchmarks.local_ray import local_cluster
from benchmarks.tables import Figure
from stepwell._bench.contenders import pool_contender
from stepwell._bench.race import lap_of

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


@contextmanager
def bare_calls(rows):
    """Two actors that return their argument, each call counted as `rows` steps: a ceiling."""
    import ray

    @ray.remote(num_cpus=0, enable_task_events=False)
    class Echo:
        def echo(self, data):
            return data

    actors, data, turns = [Echo.remote(), Echo.remote()], bytes(300), itertools.cycle((0, 1))
    methods = [actor.echo for actor in actors]
    calls = [method.remote(data) for method in methods]
    ray.get(calls)

    def advance():
        turn = next(turns)
        ray.get(calls[turn])
        calls[turn] = methods[turn].remote(data)
        return rows

    yield lap_of(advance)


def in_workers(job, contender):
    loads = []
    ours = noting_the_load(contender(backend="ray"), loads)
    figure = compare("", ours, PEER, contender(), rounds=9)
    return figure._replace(job=f"{job}; the caller uses {statistics.median(loads):.0%} of a core")


def report() -> list[Figure]:
    with local_cluster(1, 1):
        pool = partial(pool_contender, CHEETAH, 64, 32, workers=2)
        ours, theirs = pool(backend="ray"), pool(backend="process")
        tiny = pool_contender("CartPole-v1", 8, 4, workers=2, backend="ray")
        return [
            compare("CartPole x 8, async use", tiny, "Bare actor calls", bare_calls(4), rounds=9),
            compare("HalfCheetah x 64, async use", ours, PEER, theirs, rounds=9),
            in_workers("`evaluate` in the workers, on 32", partial(cheetahs_in_workers, STEPS)),
            in_workers("`rollouts` in the workers, on 32", cheetah_rollouts),
        ]
