"""An env that does what its action says, and ways to watch an event loop."""

import asyncio
import os
import time

import gymnasium
from gymnasium import spaces

from tests.support.envs import throw


class Obedient(gymnasium.Env):
    """Observes the task of its latest reset, its steps since, and the action.

    An action is text, or a function that is called with the env first.
    """

    def __init__(self):
        self.observation_space = self.action_space = spaces.Text(100)
        self.task, self.t, self.has_failed = None, 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.task, self.t = options and options["task"], 0
        return f"{self.task}:0", {"seed": seed}

    def step(self, action):
        self.t += 1
        if callable(action):
            action = action(self)
        return f"{self.task}:{self.t}:{action}", 1.0, action == "end", False, {"t": self.t}


def nap(seconds, env):
    time.sleep(seconds)
    return seconds


def fail(env):
    env.has_failed = True
    throw(env)


def where(env):
    return os.getpid()


async def turns(count=5):
    for _ in range(count):
        await asyncio.sleep(0)


async def reached(gate):
    await asyncio.to_thread(gate.wait_until_reached)
