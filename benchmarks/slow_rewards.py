"""The env of the `parallel` and `ray_rewards` suites: four agents with a slow reward each."""

import time
from contextlib import contextmanager

import gymnasium
import numpy as np

import stepwell
from stepwell._bench.race import lap_of

AGENTS, SECONDS = range(4), 0.2


def slow_reward(agent):
    time.sleep(SECONDS)
    return float(agent)


def one_by_one():
    return [slow_reward(agent) for agent in AGENTS]


def with_parallel_map():
    return stepwell.parallel_map(slow_reward, AGENTS, workers=len(AGENTS))


def with_ray_remote():
    import ray

    task = ray.remote(slow_reward)
    return ray.get([task.remote(agent) for agent in AGENTS])


class Team(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, config):
        self.rewards, self.t = config["rewards"], 0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), sum(self.rewards()), self.t == 100, False, {}


@contextmanager
def in_a_pool(rewards, **options):
    with stepwell.Pool(Team, 1, env_kwargs={"config": {"rewards": rewards}}, **options) as pool:
        pool.reset()
        yield lap_of(lambda: len(pool.step([0])))


def milliseconds(rate):
    return f"{1000 / rate.median:.3g} ms ±{rate.spread:.0%}"
