"""What `collect` and `rollouts` keep of the rate of a bare lockstep loop."""

from contextlib import nullcontext

import stepwell
from benchmarks.tables import Figure, beside
from stepwell._bench.contenders import random_actions
from stepwell._bench.race import lap_of, race

NUM_ENVS = 64
EPISODES = 1500
BARE = "`pool.step` in a loop"


def report() -> list[Figure]:
    with stepwell.Pool("CartPole-v1", NUM_ENVS, seed=0) as pool:
        actions = random_actions(pool.action_space, NUM_ENVS)

        def policy(batch):
            return next(actions)[: len(batch)]

        def bare(seconds):
            pool.reset()
            return lap_of(lambda: len(pool.step(next(actions))))(seconds)

        def collect():
            return sum(map(len, stepwell.collect(pool, policy, episodes=EPISODES)))

        def rollouts(seconds):
            stream = stepwell.rollouts(pool, policy, steps=128)
            return lap_of(lambda: next(stream).rewards.size)(seconds)

        laps = {BARE: bare, "`collect`": lap_of(collect), "`rollouts`": rollouts}
        rates = race({name: nullcontext(lap) for name, lap in laps.items()}, rounds=9, seconds=0.3)
    loop = rates.pop(BARE)
    return [beside(f"{name}, CartPole x {NUM_ENVS}", r, BARE, loop) for name, r in rates.items()]
