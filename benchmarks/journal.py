"""What the journal costs, and how soon a worker is back under `on_error="replay"`."""

import os
import random
import signal
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import stepwell
from benchmarks.tables import Figure
from stepwell._bench.race import Lap, abbreviate, lap_of, race


def actions_for(pool: stepwell.Pool) -> np.ndarray:
    pool.action_space.seed(0)
    return np.array([pool.action_space.sample() for _ in range(pool.num_envs)])


@contextmanager
def lockstep(env: str, num_envs: int, on_error: str) -> Iterator[Lap]:
    with stepwell.Pool(env, num_envs, seed=0, on_error=on_error) as pool:
        actions = actions_for(pool)
        pool.reset()
        yield lap_of(lambda: len(pool.step(actions)))


def cost(env: str, num_envs: int, seconds: float) -> Figure:
    """By the mean of all laps, since most have no checkpoint in them."""
    contenders = {name: lockstep(env, num_envs, name) for name in ("raise", "replay")}
    rates = race(contenders, rounds=round(seconds / 0.1), seconds=0.05)
    without, ours = (np.mean(rate.laps) for rate in rates.values())
    job = f"With the journal, {env.partition('-')[0]} x {num_envs}"
    return Figure(job, abbreviate(ours), "Without", abbreviate(without), f"{ours / without:.2f}")


def recovery() -> Figure:
    times = []
    options = {"workers": 1, "seed": 0, "on_error": "replay"}
    with stepwell.Pool("HalfCheetah-v5", 16, **options) as pool:
        actions = actions_for(pool)
        pool.reset()
        for _ in range(7):
            lap_of(lambda: len(pool.step(actions)))(random.uniform(0.5, 2.0))
            os.kill(pool.call(lambda env: os.getpid(), ids=[0])[0], signal.SIGKILL)
            started = time.perf_counter()
            with warnings.catch_warnings(action="ignore"):
                assert not pool.step(actions).interrupted.any()
            times.append(time.perf_counter() - started)
    job = "From a kill to the next rows, 16 HalfCheetahs in a worker: median; slowest of 7"
    return Figure(job, f"{np.median(times):.1f} s; {max(times):.1f} s")


def report() -> list[Figure]:
    return [cost("CartPole-v1", 64, 6), cost("HalfCheetah-v5", 16, 14), recovery()]
