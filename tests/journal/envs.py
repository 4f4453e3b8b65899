"""Envs with a future that is hard to hit by chance, and ways to compare it."""

import time

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.support.envs import Walk

FIELDS = (
    "obs", "step_obs", "rewards", "terminated", "truncated", "first", "interrupted",
    "episode_returns", "episode_lengths",
)  # fmt: skip


class Drift(Walk):
    """`script(env)` runs at the start of step `at`, as long as `marks` has files to use up."""

    def __init__(self, script=None, at=None, marks=None, length=5):
        super().__init__(length)
        self.script, self.at, self.marks = script, at, marks
        self.wind, self.age = 0.0, 0

    def reset(self, *, seed=None, options=None):
        x, _ = super().reset(seed=seed)
        self.x = x + (options or {}).get("start", 0.0)
        return self.x, {"age": self.age}

    def step(self, action):
        self.age += 1
        if self.age == self.at and (mark := next(self.marks.iterdir(), None)):
            mark.unlink()
            self.script(self)
        self.x = self.x + self.wind
        return *super().step(action)[:4], {"age": self.age}

    def blow(self, wind):
        self.wind += wind


class Handle:
    """As an object of a C library's is."""

    def __init__(self):
        self.total = 0.0

    def __reduce__(self):
        raise TypeError("cannot pickle a Handle")


class BehindHandle(Drift):
    """Keeps part of its episode where no copy reaches."""

    def reset(self, *, seed=None, options=None):
        self.handle = Handle()
        return super().reset(seed=seed, options=options)

    def step(self, action):
        x, reward, *rest = super().step(action)
        self.handle.total += reward
        return x, self.handle.total, *rest


class Clock(BehindHandle):
    def step(self, action):
        x, _, *rest = super().step(action)
        return x, float(time.monotonic_ns()), *rest


class Chat(gymnasium.Env):
    """Observes all that was said, as objects that share their parts."""

    def __init__(self):
        self.observation_space = spaces.Sequence(spaces.Dict({"text": spaces.Text(9)}))
        self.action_space = spaces.Text(9)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.said = ()
        return self.said, {}

    def step(self, action):
        self.said += ({"text": f"{action}{self.np_random.integers(99)}"},)
        return self.said, 0.0, False, False, {}


def marks(folder, count):
    (folder / "marks").mkdir()
    for number in range(count):
        (folder / "marks" / str(number)).touch()
    return folder / "marks"


def rows(batch):
    """A list per env of all that a batch says."""
    columns = [np.asarray(getattr(batch, name)).tolist() for name in FIELDS]
    return [list(row) for row in zip(*columns, batch.infos, batch.step_infos, strict=True)]


def play(envs, steps, start=0):
    ids = np.arange(envs.num_envs)
    return [rows(envs.step((ids + t) % 3 % 2)) for t in range(start, start + steps)]
