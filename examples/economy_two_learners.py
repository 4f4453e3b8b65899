"""Two Stable-Baselines3 PPO learners, one thread each, train on the same AI Economist economies.

One plays the four workers and the other the planner who taxes them. Neither knows of the other.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecExtractDictObs, VecMonitor

import stepwell
from stepwell.compat.sb3 import VecEnv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--worlds", type=int, default=4)
parser.add_argument("--updates", type=int, default=20)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.set_num_threads(1)  # The networks are small, and the economies need the other cores.
STEPS = 100  # Of each world between two updates: one episode.


def make_economy():
    from ai_economist import foundation

    return foundation.make_env_instance(
        "layout_from_file/simple_wood_and_stone",
        components=[
            ("Build", {}),
            ("ContinuousDoubleAuction", {"max_num_orders": 5}),
            ("Gather", {}),
            ("PeriodicBracketTax", {"period": 10}),
        ],
        env_layout_file="quadrant_25x25_20each_30clump.txt",
        n_agents=4,
        world_size=[25, 25],
        episode_length=100,
        starting_agent_coin=10,
        multi_action_mode_agents=False,
        multi_action_mode_planner=True,
        flatten_observations=True,
        flatten_masks=True,
    )


def train(role):
    # However this block is left, the other learner hears of it and does not wait for ever.
    with pool.seat(role) as seat:
        envs = VecMonitor(VecExtractDictObs(VecEnv(seat), "flat"))
        rows = seat.num_envs
        model = PPO(
            "MlpPolicy",
            envs,
            n_steps=STEPS,
            batch_size=STEPS * rows // 4,
            stats_window_size=rows,
            seed=args.seed,
            device="cpu",
        )
        for _ in range(args.updates):
            model.learn(STEPS * rows, reset_num_timesteps=False)
            mean = np.mean([episode["r"] for episode in model.ep_info_buffer])
            print(f"{role}: steps {model.num_timesteps}, mean return {mean:.2f}\n", end="")
        return model


roles = {"workers": ["0", "1", "2", "3"], "planner": ["p"]}
with (
    ThreadPoolExecutor(2) as threads,
    # Closed first, so that Ctrl-C ends both learners.
    stepwell.MultiAgentPool(make_economy, args.worlds, roles=roles, seed=args.seed) as pool,
):
    workers, planner = threads.map(train, roles)
