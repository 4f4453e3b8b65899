"""Reproduces the hang of `ray.remote` inside an env under RLlib, and shows its cause.

Run it with `python -m benchmarks.nested_ray_hang`. It starts a cluster of its own with two CPUs.
"""

import argparse
import sys
import threading

import numpy as np
from gymnasium import spaces

from benchmarks.local_ray import local_cluster
from stepwell._system.ray_starvation import explain_cluster

AGENTS = ["north", "east", "south", "west"]
RECOVERY_SECONDS = 300


def build_ppo():
    import ray
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    @ray.remote
    def reward(action):
        return float(action)

    class Team(MultiAgentEnv):
        def __init__(self, config):
            super().__init__()
            self.agents = self.possible_agents = AGENTS
            self.observation_spaces = dict.fromkeys(AGENTS, spaces.Box(0, 1, (1,)))
            self.action_spaces = dict.fromkeys(AGENTS, spaces.Discrete(2))
            self.obs = dict.fromkeys(AGENTS, np.zeros(1, np.float32))

        def reset(self, *, seed=None, options=None):
            return self.obs, {}

        def step(self, actions):
            rewards = ray.get([reward.remote(action) for action in actions.values()])
            paid = dict(zip(actions, rewards, strict=True))
            return self.obs, paid, {"__all__": True}, {"__all__": False}, {}

    return (
        PPOConfig()
        .environment(Team, disable_env_checking=True)
        .env_runners(num_env_runners=2, sample_timeout_s=None)
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        .training(train_batch_size_per_learner=8, minibatch_size=8, num_epochs=1)
        .build_algo()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--watchdog", type=float, default=15, help="seconds that count as a hang")
    watchdog = parser.parse_args().watchdog
    with local_cluster(2) as cluster:
        algorithm, trained = build_ppo(), threading.Event()

        def train():
            algorithm.train()
            trained.set()

        threading.Thread(target=train, daemon=True).start()
        if trained.wait(watchdog):
            sys.exit("Not reproduced: the iteration ended.")
        print(f"PPO has not sampled 8 steps in {watchdog:g} s.\n{explain_cluster()}", flush=True)
        cluster.add_node(num_cpus=1)
        if not trained.wait(RECOVERY_SECONDS):
            sys.exit("One more CPU did not help, so the cause is another.")
        print("With one more CPU and no other change, the same iteration ends.")
        algorithm.stop()


if __name__ == "__main__":
    main()
