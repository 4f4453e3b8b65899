"""Small envs whose every value can be predicted."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes its steps since the reset, pays `gain` a step, and ends on step `length`."""

    def __init__(self, length=None, truncates=False):
        self.observation_space = spaces.Box(0, np.iinfo(np.int64).max, (), np.int64)
        self.action_space = spaces.Discrete(2)
        self.length, self.truncates = length, truncates
        self.gain, self.t, self.resets, self.given_seed = 1, 0, 0, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.resets, self.given_seed = 0, self.resets + 1, seed
        return np.array(0), {"t": 0}

    def step(self, action):
        self.t += 1
        ended = self.t == self.length
        terminated, truncated = ended and not self.truncates, ended and self.truncates
        return np.array(self.t), self.gain, terminated, truncated, {"t": self.t}


class Echo(gymnasium.Env):
    """Observes its last action."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return action, 0.0, False, False, {}


class Walk(gymnasium.Env):
    """A random walk on its own generator, pushed by the action."""

    def __init__(self, length=5):
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.action_space = spaces.Discrete(2)
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x = 0, self.np_random.normal(size=1)
        return self.x, {}

    def step(self, action):
        self.t, self.x = self.t + 1, self.x + action + self.np_random.normal(size=1)
        return self.x, float(self.x[0]), self.t == self.length, False, {}
