"""The Gymnasium adapter beside the plain loop that it replaces."""

from functools import partial

import gymnasium
from gymnasium.vector import SyncVectorEnv

from benchmarks.tables import Figure, beside
from stepwell._bench.contenders import vector_contender
from stepwell._bench.race import race
from stepwell.compat.gymnasium import VectorEnv


def measure(env_id: str, count: int) -> Figure:
    env_fns = [partial(gymnasium.make, env_id)] * count
    makers = {"ours": partial(VectorEnv, env_fns), "sync": partial(SyncVectorEnv, env_fns, False)}
    contenders = {name: vector_contender(make) for name, make in makers.items()}
    ours, theirs = race(contenders, rounds=25, seconds=0.08).values()
    job = f"Gymnasium's interface, {env_id.partition('-')[0]} x {count}"
    return beside(job, ours, "`SyncVectorEnv(copy=False)`", theirs)


def report() -> list[Figure]:
    return [measure("CartPole-v1", 16), measure("HalfCheetah-v5", 32)]
