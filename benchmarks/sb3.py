"""The SB3 adapter beside `SubprocVecEnv`: start-up time, memory and speed. Needs 6 GB."""

from contextlib import ExitStack, closing, nullcontext
from functools import partial
from time import perf_counter

import gymnasium
import psutil
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from benchmarks.tables import table
from stepwell._bench.contenders import random_actions
from stepwell._bench.race import lap_of, race
from stepwell.compat.sb3 import VecEnv

ENV_ID, NUM_ENVS = "CartPole-v1", 32


def start(make):
    """The envs, the seconds until their first observation, and their processes' megabytes."""
    before, started = set(psutil.Process().children(recursive=True)), perf_counter()
    envs = make()
    envs.reset()
    seconds = perf_counter() - started
    workers = set(psutil.Process().children(recursive=True)) - before
    # The proportional set size counts a shared page once, whoever shares it.
    return envs, seconds, sum(worker.memory_full_info().pss for worker in workers) / 1e6


def lap(envs):
    actions = random_actions(envs.action_space, envs.num_envs)
    return nullcontext(lap_of(lambda: len(envs.step(next(actions))[1])))


def report() -> str:
    env_fns = [partial(gymnasium.make, ENV_ID)] * NUM_ENVS
    makers = {
        "SubprocVecEnv, `start_method='fork'`": partial(SubprocVecEnv, env_fns, "fork"),
        "stepwell": partial(VecEnv, env_fns),
        "stepwell in `make_vec_env`": partial(make_vec_env, ENV_ID, NUM_ENVS, vec_env_cls=VecEnv),
        "DummyVecEnv": partial(DummyVecEnv, env_fns),
        "SubprocVecEnv": partial(SubprocVecEnv, env_fns),
    }
    laps, seconds, megabytes = {}, {}, {}
    with ExitStack() as stack:
        for name, make in makers.items():
            envs, seconds[name], megabytes[name] = start(make)
            laps[name] = lap(stack.enter_context(closing(envs)))
        rates = race(laps)

    fastest = max(rate.median for name, rate in rates.items() if name.startswith("Subproc"))
    rows = [
        (
            name,
            rates[name],
            f"{rates[name].median / fastest:.1f}",
            f"{seconds[name]:.2f} s ({seconds[name] / seconds['SubprocVecEnv']:.1%})",
            f"{megabytes[name]:,.0f} MB ({megabytes[name] / megabytes['SubprocVecEnv']:.1%})",
        )
        for name in sorted(makers, reverse=True)
    ]
    header = [
        f"{ENV_ID} x {NUM_ENVS}",
        "Steps per second",
        "Ratio to the faster SubprocVecEnv (goal 5)",
        "Start (goal 10%)",
        "Workers' memory (goal 10%)",
    ]
    return table(header, rows)
