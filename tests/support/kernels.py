"""A kernel env that uses all that a kernel is given, and the same env written for Gymnasium."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from stepwell import kernels

POISON = 2  # The action that makes `step` raise.


def _observe(state, obs):
    obs[0, 0], obs[0, 1] = state[0], state[1]


def _reset(state, obs, params, rng):
    if params.start < -100:
        raise ValueError("too far to the left")
    state[0] = params.start + rng.integers(-2, 3)
    _observe(state, obs)


def _step(state, action, obs, params, rng):
    if action == POISON:
        raise ValueError("poisoned")
    state[0] += params.stride * (2 * action - 1) + rng.standard_normal()
    state[1] += 1
    _observe(state, obs)
    return rng.uniform(0.0, 1.0), abs(state[0]) > 4


DRIFT = kernels.Env(
    _reset,
    _step,
    state_size=2,
    observation_space=Box(-np.inf, np.inf, (1, 2), np.float64),
    action_space=Discrete(3),
    max_episode_steps=6,
    params={"stride": 1.0},
    reset_options={"start": 0},
)


class Drift(gymnasium.Env):
    observation_space, action_space = DRIFT.observation_space, DRIFT.action_space

    def __init__(self, stride=1.0):
        self.stride = stride

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = (options or {}).get("start", 0) + self.np_random.integers(-2, 3), 0
        return np.array([[self.x, 0.0]]), {}

    def step(self, action):
        self.x += self.stride * (2 * action - 1) + self.np_random.standard_normal()
        self.steps += 1
        obs, reward = np.array([[self.x, self.steps]]), self.np_random.uniform()
        return obs, reward, abs(self.x) > 4, self.steps == 6, {}
