"""What `collect`, `evaluate` and `rollouts` keep of the rate of a bare lockstep loop."""

from contextlib import nullcontext

import stepwell
from benchmarks.tables import table
from stepwell._bench.contenders import random_actions
from stepwell._bench.race import lap_of, race

NUM_ENVS = 64
EPISODES = 2000
BARE = "`pool.step` in a loop"


def report() -> str:
    with stepwell.Pool("CartPole-v1", NUM_ENVS, seed=0) as pool:
        actions = random_actions(pool.action_space, NUM_ENVS)

        def policy(batch):
            return next(actions)[: len(batch)]

        def bare(seconds):
            pool.reset()
            return lap_of(lambda: len(pool.step(next(actions))))(seconds)

        def collect(policy):
            return lap_of(lambda: sum(map(len, stepwell.collect(pool, policy, episodes=EPISODES))))

        def evaluate():
            return int(stepwell.evaluate(pool, policy, episodes=EPISODES).lengths.sum())

        def rollouts(seconds):
            stream = stepwell.rollouts(pool, policy, steps=128)
            return lap_of(lambda: next(stream).rewards.size)(seconds)

        laps = {
            BARE: bare,
            "`collect`": collect(policy),
            "`collect`, `policy=None`": collect(None),
            "`evaluate`": lap_of(evaluate),
            "`rollouts`": rollouts,
        }
        rates = race({name: nullcontext(lap) for name, lap in laps.items()}, rounds=9, seconds=0.3)
    return table(
        [f"CartPole-v1 x {NUM_ENVS}", "Steps per second", "Of the bare loop"],
        [[name, rate, f"{rate.ratio_to(rates[BARE]):.0%}"] for name, rate in rates.items()],
    )
