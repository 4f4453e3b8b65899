"""The Gymnasium and EnvPool adapters beside the classes that they replace."""

import warnings
from functools import partial

import envpool
import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from benchmarks.tables import table
from stepwell._bench.contenders import vector_contender
from stepwell._bench.race import race
from stepwell.compat import envpool as our_envpool
from stepwell.compat.gymnasium import VectorEnv

WORKLOADS = [("CartPole-v1", 16), ("CartPole-v1", 64), ("HalfCheetah-v5", 32)]


def gymnasium_rows(env_id, count):
    env_fns = [partial(gymnasium.make, env_id)] * count
    makers = {
        # It forks, so it goes first, before this process has other workers' pipes to pass on.
        "async": partial(AsyncVectorEnv, env_fns, copy=False),
        "sync": partial(SyncVectorEnv, env_fns, copy=False),
        "NextStep": partial(VectorEnv, env_fns),
        "SameStep": partial(VectorEnv, env_fns, autoreset_mode="SameStep"),
    }
    contenders = {name: vector_contender(make) for name, make in makers.items()}
    rates = race(contenders, rounds=15, seconds=0.1)
    for mode in ("NextStep", "SameStep"):
        yield (
            f"{env_id} x {count}, {mode}",
            rates[mode],
            rates["async"],
            f"{rates[mode].ratio_to(rates['async']):.1f}",
            rates["sync"],
            f"{rates[mode].ratio_to(rates['sync']):.2f}",
        )


def envpool_row(task, count):
    makers = {
        "ours": partial(our_envpool.make_gymnasium, task, num_envs=count),
        **{
            f"{threads} threads": partial(
                envpool.make_gymnasium, task, num_envs=count, num_threads=threads
            )
            for threads in (1, 0)  # With 0 it takes all cores.
        },
    }
    contenders = {name: vector_contender(make) for name, make in makers.items()}
    rates = race(contenders, rounds=25, seconds=0.15)
    ours = rates.pop("ours")
    theirs = max(rates.values(), key=lambda rate: rate.median)
    return f"{task} x {count}", ours, theirs, f"{ours.median / theirs.median:.2f}"


def report() -> str:
    warnings.filterwarnings("ignore", ".*seeds are fixed")
    header = ["Steps per second", "stepwell", "AsyncVectorEnv", "Ratio", "SyncVectorEnv", "Ratio"]
    first = table(header, [row for workload in WORKLOADS for row in gymnasium_rows(*workload)])
    tasks = [("CartPole-v1", 64), ("CartPole-v1", 1024), ("HalfCheetah-v5", 32)]
    header = ["Steps per second", "stepwell.compat.envpool", "EnvPool", "Ratio"]
    return f"{first}\n\n{table(header, [envpool_row(*task) for task in tasks])}"
