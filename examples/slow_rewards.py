"""A multi-agent env that computes a slow reward per agent in parallel, run in a pool."""

import argparse
import time

import ray
from gymnasium import spaces

import stepwell

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backend", choices=["process", "ray"], default="process")
parser.add_argument("--num-envs", type=int, default=1)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--seconds", type=float, default=0.2, help="what one reward takes")
args = parser.parse_args()

AGENTS = ["north", "east", "south", "west"]


@ray.remote
def slow_reward(action, wanted, seconds):
    time.sleep(seconds)
    return float(action == wanted)


class Guessing:
    """Every agent sees a bit, and is paid for repeating it."""

    def __init__(self, seconds):
        self.seconds, self.t, self.possible_agents = seconds, 0, AGENTS
        self.observation_spaces = self.action_spaces = dict.fromkeys(AGENTS, spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return dict.fromkeys(AGENTS, 0), {}

    def step(self, actions):
        tasks = [slow_reward.remote(actions[agent], self.t % 2, self.seconds) for agent in AGENTS]
        rewards = dict(zip(AGENTS, ray.get(tasks), strict=True))
        self.t += 1
        obs = dict.fromkeys(AGENTS, self.t % 2)
        return obs, rewards, {"__all__": self.t == 20}, {"__all__": False}, {}


ray.init()  # Before the pool is made, so that its workers join this cluster.

with stepwell.MultiAgentPool(
    Guessing,
    args.num_envs,
    env_kwargs={"seconds": args.seconds},
    roles={"players": AGENTS},
    backend=args.backend,
) as pool:
    players = pool.seat("players")
    batch = players.reset()
    for step in range(args.steps):
        started = time.perf_counter()
        batch = players.step(batch.obs, batch.ids)
        print(f"step {step}: paid {batch.rewards.sum():g} in {time.perf_counter() - started:.2f} s")
