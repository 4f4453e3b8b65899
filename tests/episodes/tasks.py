"""An env that does as its task says."""

from collections.abc import Sequence
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.support.envs import freeze, kill_own_process, throw
from tests.support.processes import wait_until

FAULTS = {"throw": throw, "die": kill_own_process, "freeze": freeze}


class Errand(gymnasium.Env):
    """Observes its step and a number drawn at the reset, and pays the action plus 1.

    A task may have a `length`; a `fault` that strikes `at` a step, or at the reset if that is 0,
    and only `once` if that names a file; and a file that its first step `waits_for`.
    """

    observation_space = spaces.Box(0, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(5)

    def __init__(self, name=None):
        self.name = name

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.task, self.t, self.drawn = options or {}, 0, self.np_random.random()
        self.length = self.task.get("length") or int(self.np_random.integers(1, 9))
        return self._observe(), {"name": self.name, "task": options}

    def step(self, action):
        self.t += 1
        if "waits_for" in self.task:
            wait_until(Path(self.task["waits_for"]).exists)
        ended = self.t == self.length
        return self._observe(), action + 1.0, ended, False, {"t": self.t, "success": ended}

    def _observe(self):
        if self.task.get("at") == self.t:
            once = self.task.get("once")
            if not (once and Path(once).exists()):
                if once:
                    Path(once).touch()
                FAULTS[self.task["fault"]](self)
        return np.array([self.t, self.drawn])


def steady(batch):
    return (batch.obs.sum(1) * 10).astype(int) % 5


def assert_same(these, those):
    for this, that in zip(these, those, strict=True):
        np.testing.assert_equal(vars(this), vars(that))


def assert_same_rollouts(these, those):
    for this, that in zip(these, those, strict=True):
        assert _plain(vars(this)) == _plain(vars(that))


def _plain(value):
    """Nested lists, with the dtype of each array."""
    if isinstance(value, np.ndarray):
        return value.dtype, _plain(value.tolist())
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    is_nested = isinstance(value, Sequence) and not isinstance(value, str)
    return [*map(_plain, value)] if is_nested else value
