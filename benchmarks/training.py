"""The wall time of a whole run of PPO on HalfCheetah, from making the envs to closing them."""

from contextlib import closing
from functools import partial
from statistics import median
from time import perf_counter

import gymnasium
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from benchmarks.tables import table
from stepwell.compat.sb3 import VecEnv

ENV_ID, NUM_ENVS, STEPS, ROUNDS = "HalfCheetah-v5", 16, 49_152, 3


def train(make, steps):
    """The seconds that it took to start, and those of the rest."""
    started = perf_counter()
    with closing(make()) as envs:
        envs.reset()
        ready = perf_counter()
        settings = {"n_steps": 128, "batch_size": 512, "n_epochs": 4}
        PPO("MlpPolicy", envs, seed=0, device="cpu", **settings).learn(steps)
    return ready - started, perf_counter() - ready


def report() -> str:
    torch.set_num_threads(1)
    env_fns = [partial(gymnasium.make, ENV_ID)] * NUM_ENVS
    makers = {
        "stepwell": partial(VecEnv, env_fns),
        "stepwell in `make_vec_env`": partial(make_vec_env, ENV_ID, NUM_ENVS, vec_env_cls=VecEnv),
        "stepwell, compiled engine": partial(VecEnv, f"stepwell/{ENV_ID}", num_envs=NUM_ENVS),
        "DummyVecEnv": partial(DummyVecEnv, env_fns),
        "SubprocVecEnv": partial(SubprocVecEnv, env_fns),
    }
    train(makers["DummyVecEnv"], 1)  # Pays for torch's lazy imports.
    rounds = [{name: train(make, STEPS) for name, make in makers.items()} for _ in range(ROUNDS)]
    totals = {name: [sum(times[name]) for times in rounds] for name in makers}
    rows = [
        (
            name,
            f"{median(totals[name]):.1f} s ({min(totals[name]):.1f} to {max(totals[name]):.1f})",
            f"{median(times[name][0] for times in rounds):.1f} s",
            f"{median(times[name][1] for times in rounds):.1f} s",
        )
        for name in makers
    ]
    return table(
        [f"PPO, {STEPS:,} steps of {ENV_ID} x {NUM_ENVS}", "Whole run", "Start", "Training"], rows
    )
