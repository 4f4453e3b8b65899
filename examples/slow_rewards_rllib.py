"""RLlib's PPO with parallel work in an env and in an action distribution, and no CPU to spare.

With `ray.remote` in place of either `parallel_map`, this program hangs.
"""

import argparse
import time
from functools import partial

import numpy as np
import ray
import torch
from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical
from ray.rllib.core.rl_module import MultiRLModuleSpec, RLModuleSpec
from ray.rllib.env.multi_agent_env import MultiAgentEnv

import stepwell

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--iterations", type=int, default=5)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--seconds", type=float, default=0.2, help="what one reward takes")
args = parser.parse_args()

AGENTS = ["north", "east", "south", "west"]


def slow_reward(wanted, seconds, action):
    time.sleep(seconds)
    return float(action == wanted)


class Guessing(MultiAgentEnv):
    """Every agent sees a bit, and is paid for repeating it."""

    def __init__(self, config):
        super().__init__()
        self.seconds, self.t = config["seconds"], 0
        self.agents = self.possible_agents = AGENTS
        self.observation_spaces = dict.fromkeys(AGENTS, spaces.Box(0, 1, (1,)))
        self.action_spaces = dict.fromkeys(AGENTS, spaces.Discrete(2))

    def observe(self):
        return dict.fromkeys(AGENTS, np.array([self.t % 2], np.float32))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def step(self, actions):
        reward = partial(slow_reward, self.t % 2, self.seconds)
        rewards = stepwell.parallel_map(reward, actions.values(), workers=len(AGENTS))
        self.t += 1
        paid = dict(zip(actions, rewards, strict=True))
        return self.observe(), paid, {"__all__": self.t == 4}, {"__all__": False}, {}


def draw(logits):
    """Stands for a costly way to choose one agent's action, such as a search."""
    return int(np.argmax(logits + np.random.default_rng().gumbel(size=len(logits))))


class ParallelCategorical(TorchCategorical):
    def sample(self, **kwargs):
        return torch.tensor(stepwell.parallel_map(draw, self.logits.detach().numpy()))


class Policy(DefaultPPOTorchRLModule):
    def get_exploration_action_dist_cls(self):
        return ParallelCategorical


ray.init()
cpus = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
algorithm = (
    PPOConfig()
    .environment(Guessing, env_config={"seconds": args.seconds}, disable_env_checking=True)
    .env_runners(num_env_runners=2, num_cpus_per_env_runner=sum(cpus) // 2, sample_timeout_s=600)
    .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    .rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs={"shared": RLModuleSpec(Policy)}))
    .training(train_batch_size_per_learner=args.batch_size, minibatch_size=16, num_epochs=4)
    .build_algo()
)
for iteration in range(args.iterations):
    mean = algorithm.train()["env_runners"]["episode_return_mean"]
    free = ray.available_resources().get("CPU", 0)
    print(f"iteration {iteration}: mean return {mean:.1f} of 16, with {free:g} CPUs free")
algorithm.stop()
