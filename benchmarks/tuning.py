"""The choice of `stepwell bench` against the best of a full grid."""

from itertools import product

from benchmarks.pool import Uneven
from benchmarks.tables import Figure, beside
from stepwell import Pool
from stepwell._bench.contenders import pool_contender, pool_lap
from stepwell._bench.race import race
from stepwell._bench.search import BACKENDS, Shape, most_workers, search

ENV_COUNTS = (4, 16, 64)
SEARCH_SECONDS = 9
GRID_LAP = 0.05
FINALISTS = 3


def grid(env, policy_seconds):
    """One short lap of every setting."""
    worker_counts = [2**power for power in range(most_workers().bit_length())]
    rates = {}
    for shape in map(Shape._make, product(BACKENDS, worker_counts, ENV_COUNTS)):
        if shape.workers <= (1 if shape.backend == "inline" else shape.num_envs):
            with Pool(env, seed=0, **shape._asdict()) as pool:
                pool.reset()
                for recv in shape.recv_sizes():
                    rates[shape, recv] = pool_lap(pool, recv, policy_seconds)(GRID_LAP)
    return rates


def report() -> list[Figure]:
    env, policy_seconds = Uneven, 1e-3
    found = search(
        env, {}, policy_seconds=policy_seconds, max_envs=max(ENV_COUNTS), seconds=SEARCH_SECONDS
    )
    choice, rates = (found.best.shape, found.best.recv), grid(env, policy_seconds)
    # The fastest of many short laps is partly the luckiest, so the leaders race again.
    finalists = {choice, *sorted(rates, key=rates.get)[-FINALISTS:]}
    contenders = {
        (shape, recv): pool_contender(
            env, recv=recv, policy_seconds=policy_seconds, **shape._asdict()
        )
        for shape, recv in finalists
    }
    final = race(contenders, rounds=5, seconds=0.12)
    best = max(final.values(), key=lambda rate: rate.median)
    job = "What `stepwell bench` chooses for uneven steps"
    return [beside(job, final[choice], "The best of a full grid", best)]
