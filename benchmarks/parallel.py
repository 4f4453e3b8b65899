"""Parallel work inside an env, on one machine."""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext

import gymnasium
import joblib

import stepwell
from benchmarks.slow_rewards import in_a_pool, milliseconds, one_by_one, with_parallel_map
from benchmarks.tables import table
from stepwell._bench.contenders import pool_contender
from stepwell._bench.race import lap_of, race

ITEMS, WORKERS = range(8), 2
WAITING_ENVS, WAIT = 64, 0.05


class Waiting(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    async def reset(self, *, seed=None, options=None):
        return 0, {}

    async def step(self, action):
        await asyncio.sleep(WAIT)
        return 0, 0.0, False, False, {}


def calls_of(function):
    return lap_of(lambda: bool(function()))


@contextmanager
def executor():
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as children:
        yield calls_of(lambda: list(children.map(abs, ITEMS)))


@contextmanager
def joblib_parallel():
    with joblib.Parallel(WORKERS) as parallel:
        yield calls_of(lambda: parallel(map(joblib.delayed(abs), ITEMS)))


def report() -> str:
    rewards = race(
        {"`parallel_map`": in_a_pool(with_parallel_map), "A loop": in_a_pool(one_by_one)}
    )
    ours = calls_of(lambda: stepwell.parallel_map(abs, ITEMS, workers=WORKERS))
    trivial = race(
        {
            "`parallel_map`": nullcontext(ours),
            "`ProcessPoolExecutor`": executor(),
            "joblib": joblib_parallel(),
        }
    )
    limited = [lambda env: gymnasium.wrappers.TimeLimit(env, 1000)]
    waiting = race(
        {
            "Lockstep": pool_contender(Waiting, WAITING_ENVS, workers=WORKERS),
            "Lockstep, wrapped": pool_contender(
                Waiting, WAITING_ENVS, workers=WORKERS, wrappers=limited
            ),
            "Async, 16 at a time": pool_contender(Waiting, WAITING_ENVS, 16, workers=WORKERS),
        },
        seconds=1.0,
    )
    rows = []
    for job, rates, goal in [
        ("A step with four rewards of 200 ms", rewards, "under 300 ms"),
        ("8 trivial items, warm", trivial, "under 5 ms"),
    ]:
        for name, rate in rates.items():
            rows.append([job, name, milliseconds(rate), goal if "parallel_map" in name else ""])
    for name, rate in waiting.items():
        result = f"{rate} steps/s, {rate.median * WAIT / WAITING_ENVS:.0%} of the most possible"
        rows.append(["64 envs that await 50 ms", name, result, "1k steps/s"])
    return table(["Job", "Run as", "Result", "Goal"], rows)
