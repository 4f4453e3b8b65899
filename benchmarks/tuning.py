"""The choice of `stepwell bench` against the best of a full grid, on three workloads."""

import time
from itertools import product

import gymnasium

from benchmarks.tables import table
from stepwell import Pool
from stepwell._bench.contenders import pool_contender, pool_lap
from stepwell._bench.race import race
from stepwell._bench.search import BACKENDS, Shape, most_workers, search

ENV_COUNTS = (4, 16, 64)
SEARCH_SECONDS = 9
GRID_LAP = 0.05
FINALISTS = 3


class Waiting(gymnasium.Wrapper):
    """Waits 0.3 ms a step, as for a simulator in another process."""

    def step(self, action):
        time.sleep(300e-6)
        return self.env.step(action)


class Straggling(gymnasium.Wrapper):
    """Computes for 100 us a step, but for 5 ms on 2% of steps."""

    def step(self, action):
        until = time.thread_time() + (5e-3 if self.np_random.random() < 0.02 else 100e-6)
        while time.thread_time() < until:
            pass
        return self.env.step(action)


# An env, and the seconds of a call of the policy.
WORKLOADS = {
    "CartPole-v1": ("CartPole-v1", 0.0),
    "Stragglers, 1 ms policy": (lambda: Straggling(gymnasium.make("CartPole-v1")), 1e-3),
    "Waits 0.3 ms a step": (lambda: Waiting(gymnasium.make("CartPole-v1")), 0.0),
}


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


def describe(setting):
    (backend, workers, num_envs), recv = setting
    return f"{num_envs} envs, {workers} x {backend}, {f'recv({recv})' if recv else 'lockstep'}"


def row(name, env, policy_seconds):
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
    best = max(final, key=lambda setting: final[setting].median)
    share = f"{final[choice].median / final[best].median:.0%}"
    return name, describe(choice), final[choice], describe(best), final[best], share, "90%"


def report() -> str:
    return table(
        ["Workload", "Choice", "Steps/s", "Best of the grid", "Steps/s", "Ratio", "Goal"],
        [row(name, *workload) for name, workload in WORKLOADS.items()],
    )
