"""Python envs under stepwell, Gymnasium's two vector envs and the ceiling."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import gymnasium
import numpy as np
import psutil
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import stepwell
from benchmarks.bare_pool import bare_contender
from benchmarks.tables import table
from stepwell._bench.contenders import ceiling_contender, pool_contender, vector_contender
from stepwell._bench.race import race


class Picture(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.picture = self.np_random.integers(256, size=(4, 84, 84), dtype=np.uint8)
        return self.picture, {}

    def step(self, action):
        return self.picture, 0.0, False, False, {}


class Uneven(gymnasium.Env):
    """Burns 100 µs of processor time a step, but 5 ms on one step in fifty."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        until = time.thread_time() + (5e-3 if self.np_random.random() < 0.02 else 1e-4)
        while time.thread_time() < until:
            pass
        return 0, 0.0, False, False, {}


def pong() -> gymnasium.Env:
    env = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1)
    return FrameStackObservation(AtariPreprocessing(env), 4)


class Workload(NamedTuple):
    name: str
    factory: Callable[[], gymnasium.Env]
    num_envs: int
    recv: int | None  # None: lockstep only.


CARTPOLE = partial(gymnasium.make, "CartPole-v1")
WORKLOADS = [
    Workload("CartPole", CARTPOLE, 64, None),
    Workload("CartPole", CARTPOLE, 8, None),
    Workload("A 4x84x84 image", Picture, 32, None),
    Workload("HalfCheetah", partial(gymnasium.make, "HalfCheetah-v5"), 32, 20),
    Workload("Pong, wrapped", pong, 16, 8),
    Workload("100 µs, 2% at 5 ms", Uneven, 32, 12),
]


def measure(workload: Workload) -> list[str]:
    name, factory, count, recv = workload
    rates = race(
        {
            "bare": bare_contender(factory, count),
            "lockstep": pool_contender(factory, count),
            **({"async": pool_contender(factory, count, recv)} if recv else {}),
            "Sync": vector_contender(partial(SyncVectorEnv, [factory] * count)),
            "Async": vector_contender(partial(AsyncVectorEnv, [factory] * count)),
            "ceiling": ceiling_contender(factory, count),
        },
        rounds=25,
        seconds=0.3 if recv else 0.08,
    )
    best = max(rates[mode].median for mode in ("lockstep", "async") if mode in rates)
    return [
        f"{name} x {count}",
        *(
            str(rates.get(key, ""))
            for key in ("lockstep", "async", "Sync", "Async", "bare", "ceiling")
        ),
        *(f"{best / rates[peer].median:.2f}" for peer in ("Sync", "Async")),
        f"{best / rates['ceiling'].median:.0%}",
    ]


def start_and_memory() -> list[list[str]]:
    """Run first, while this process holds little besides stepwell."""
    started = time.perf_counter()
    with stepwell.Pool("CartPole-v1", 32) as pool:
        pool.reset()
        seconds, megabytes = time.perf_counter() - started, 0.0
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                megabytes += process.memory_info().rss / 1e6
    return [
        ["32 CartPoles: start and first reset", f"{seconds:.2f} s"],
        ["32 CartPoles: resident memory of all processes, the caller too", f"{megabytes:.0f} MB"],
    ]


def scaling() -> list[list[str]]:
    rates = race({str(count): pool_contender("CartPole-v1", count) for count in (256, 4096)})
    return [[f"CartPole x {count}, lockstep", str(rate)] for count, rate in rates.items()]


def report() -> str:
    others = start_and_memory() + scaling()
    header = ["Workload", "Lockstep", "Async use", "Gym Sync", "Gym Async", "Bare pool", "Ceiling"]
    speeds = table([*header, "÷ Sync", "÷ Async", "Of ceiling"], map(measure, WORKLOADS))
    return f"{speeds}\n\n{table(['Also', 'Measured'], others)}"
