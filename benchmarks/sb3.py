"""A whole run of SB3's PPO on the adapter and on SB3's own classes, and what their starts cost."""

from contextlib import closing, nullcontext
from functools import partial
from time import perf_counter

import gymnasium
import psutil
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from benchmarks.tables import Figure, beside
from stepwell._bench.race import lap_of, race
from stepwell.compat.sb3 import VecEnv

ENV_FNS, STEPS = [partial(gymnasium.make, "HalfCheetah-v5")] * 16, 32_768


def train(make, steps=STEPS) -> int:
    with closing(make(ENV_FNS)) as envs:
        settings = {"n_steps": 128, "batch_size": 512, "n_epochs": 4}
        PPO("MlpPolicy", envs, seed=0, device="cpu", **settings).learn(steps)
    return steps


def start(make) -> str:
    before, started = set(psutil.Process().children(recursive=True)), perf_counter()
    with closing(make(ENV_FNS)) as envs:
        envs.reset()
        seconds = perf_counter() - started
        workers = set(psutil.Process().children(recursive=True)) - before
        # The proportional set size counts a shared page once, whoever shares it.
        megabytes = sum(worker.memory_full_info().pss for worker in workers) / 1e6
    return f"{seconds:.1f} s; {megabytes:,.0f} MB"


def report() -> list[Figure]:
    torch.set_num_threads(1)
    train(DummyVecEnv, 1)  # Pays for torch's lazy imports.
    runs = {make: nullcontext(lap_of(partial(train, make))) for make in (VecEnv, DummyVecEnv)}
    ours, theirs = race(runs, rounds=3, warm_up=False).values()
    job = "Its envs' start, and their workers' memory"
    return [
        beside(f"PPO, {STEPS:,} steps of HalfCheetah x 16", ours, "`DummyVecEnv`", theirs),
        Figure(job, start(VecEnv), "`SubprocVecEnv`", start(SubprocVecEnv)),
    ]
