"""Stable-Baselines3's SAC on Pendulum, with plain factories, so that no worker imports torch.

Trains until 32 evaluation episodes reach `--target` on average, and fails if they never do.
"""

import argparse

import gymnasium
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecMonitor

from stepwell.compat.sb3 import VecEnv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", type=float, default=-200)
parser.add_argument("--max-steps", type=int, default=80_000)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.set_num_threads(1)  # The networks are small, and the envs need the other cores.


def make_envs(count):
    # The one line that differs: this was SubprocVecEnv.
    return VecMonitor(VecEnv([lambda: gymnasium.make("Pendulum-v1")] * count))


envs, test_envs = make_envs(8), make_envs(32)
test_envs.seed(args.seed + 1000)
model = SAC(
    "MlpPolicy",
    envs,
    learning_rate=3e-3,
    learning_starts=1600,
    batch_size=128,
    gradient_steps=2,
    gamma=0.98,
    tau=0.02,
    policy_kwargs={"net_arch": [64, 64]},
    seed=args.seed,
    device="cpu",
)
reached = False
while not reached and model.num_timesteps < args.max_steps:
    model.learn(1600, reset_num_timesteps=False)
    mean_return, _ = evaluate_policy(model, test_envs, n_eval_episodes=32)
    print(f"steps {model.num_timesteps}: mean return {mean_return:.1f}")
    reached = mean_return >= args.target

envs.close()
test_envs.close()
if not reached:
    raise SystemExit(f"{args.target} was not reached in {model.num_timesteps} steps")
