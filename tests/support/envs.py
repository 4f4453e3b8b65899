"""Small envs whose every value can be predicted."""

import collections
import os
import signal
import subprocess
import sys
import time

import cloudpickle
import gymnasium
import numpy as np
from gymnasium import spaces

from tests.support.system import LINUX, WINDOWS, crash, die, hold_the_gil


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


class Scripted(Counter):
    """A counter that calls `script(env)` in its constructor, or in its `nth` reset or step.

    With `once`, the name of a file, it does so only if the file is not there yet, and makes it.
    """

    def __init__(self, script, at="step", nth=1, once=None, length=None):
        super().__init__(length)
        self.script, self.at, self.nth, self.once = script, at, nth, once
        self.calls = collections.Counter()
        self._play("init")

    def _play(self, moment):
        self.calls[moment] += 1
        if moment == self.at and self.nth in (self.calls[moment], "every"):
            if self.once is None or not self.once.exists():
                if self.once is not None:
                    self.once.touch()
                self.script(self)

    def reset(self, *, seed=None, options=None):
        self._play("reset")
        return super().reset(seed=seed, options=options)

    def step(self, action):
        self._play("step")
        return super().step(action)

    def close(self):
        self._play("close")


class Gate:
    """A script that holds its env until the test opens it."""

    def __init__(self, folder, name="gate"):
        self._reached, self._opened = folder / f"{name}.reached", folder / f"{name}.opened"

    def __call__(self, env):
        self._reached.touch()
        while not self._opened.exists():
            time.sleep(0.002)

    def wait_until_reached(self):
        from tests.support.processes import wait_until  # Spares each worker the import of psutil.

        wait_until(self._reached.exists)

    def open(self):
        self._opened.touch()


def send_by_value(test_module):
    """Have its envs travel as a script's do. To import it, and pytest, costs a worker half more."""
    cloudpickle.register_pickle_by_value(sys.modules[test_module])


def throw(env):
    raise KeyError("level")


def segfault(env):
    crash()


def kill_own_process(env):
    die()


def freeze(env):
    """Sit in C code with the GIL, deaf to polite signals."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    hold_the_gil()


def pid(env):
    return os.getpid()


def start_children(env):
    """The portable path cannot find a child that has left its worker's session."""
    sleep = [sys.executable, "-S", "-c", "import time; time.sleep(1000)"]
    bare = {name: value for name, value in os.environ.items() if name == "SYSTEMROOT"}
    apart = {"start_new_session": LINUX}
    if WINDOWS:
        apart = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    env.children = [subprocess.Popen(sleep, env=bare, **options) for options in ({}, apart)]
    daemon = f"import subprocess as s; print(s.Popen({sleep!a}, stdout=s.DEVNULL).pid)"
    orphan = subprocess.check_output([*sleep[:3], daemon], env=bare, **apart)
    return [int(orphan), *(child.pid for child in env.children)]
