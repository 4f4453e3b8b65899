"""Parallel work inside an env, on one machine."""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext

import gymnasium

import stepwell
from benchmarks.tables import Figure, beside
from stepwell._bench.contenders import pool_contender
from stepwell._bench.race import Rate, lap_of, race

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


def report() -> list[Figure]:
    mapping = calls_of(lambda: stepwell.parallel_map(abs, ITEMS, workers=WORKERS))
    ours, theirs = race({"ours": nullcontext(mapping), "theirs": executor()}).values()
    contender = pool_contender(Waiting, WAITING_ENVS, workers=WORKERS)
    (waiting,) = race({"ours": contender}, seconds=1.0).values()
    most = Rate([WAITING_ENVS / WAIT] * len(waiting.laps))
    return [
        beside("Calls of `parallel_map` on 8 trivial items", ours, "`ProcessPoolExecutor`", theirs),
        beside("64 `async def` envs whose steps await 50 ms", waiting, "The most possible", most),
    ]
