"""Stable-Baselines3's PPO on CartPole, with stepwell as the `vec_env_cls` of `make_vec_env`.

Trains until the last 20 episodes reach `--target` on average, and fails if they never do.
"""

import argparse

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from stepwell.compat.sb3 import VecEnv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", type=float, default=475)
parser.add_argument("--max-steps", type=int, default=500_000)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.set_num_threads(1)  # The networks are small, and the envs need the other cores.

# The one line that differs: this was vec_env_cls=SubprocVecEnv.
envs = make_vec_env("CartPole-v1", n_envs=16, vec_env_cls=VecEnv)

model = PPO(
    "MlpPolicy",
    envs,
    n_steps=32,
    batch_size=512,
    n_epochs=20,
    learning_rate=1e-3,
    gamma=0.98,
    gae_lambda=0.8,
    stats_window_size=20,
    seed=args.seed,
    device="cpu",
)
reached = False
while not reached and model.num_timesteps < args.max_steps:
    model.learn(2048, reset_num_timesteps=False)
    returns = [episode["r"] for episode in model.ep_info_buffer]
    print(f"steps {model.num_timesteps}: mean return {np.mean(returns):.1f}")
    reached = np.mean(returns) >= args.target

envs.close()
if not reached:
    raise SystemExit(f"{args.target} was not reached in {model.num_timesteps} steps")
