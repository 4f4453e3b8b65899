"""Envs that an ordinary pickle gets wrong, and envs that cannot be copied. Workers import this."""

import asyncio
import ctypes
import itertools
import os
import queue
import random
import threading
import time
import weakref
from functools import cached_property
from types import MappingProxyType

import gymnasium
import numpy as np
from gymnasium.utils import EzPickle

from tests.support.envs import Walk
from tests.support.system import LIBC


class Pushed(Walk):
    """Each step adds what `push` returns."""

    def step(self, action):
        return super().step(action + self.push())


class Easy(Walk, EzPickle):
    def __init__(self):
        super().__init__()
        EzPickle.__init__(self)


class HoldsAnEasyOne(Pushed):
    def __init__(self):
        super().__init__()
        self.helpers = [Easy()]
        self.helpers[0].reset()

    def push(self):
        return self.helpers[0].step(0)[1]


class Views(Pushed):
    def __init__(self):
        super().__init__()
        self.grid = np.zeros((40, 40), order="F")
        self.corner, self.lock = self.grid[::-2, 3:][:2], threading.Lock()

    def push(self):
        with self.lock:
            self.corner += self.t
        return self.grid.sum()


class LiveViews(Pushed):
    def __init__(self):
        super().__init__()
        self.grid, self.seen = np.zeros(9), {}
        self.windows = np.lib.stride_tricks.sliding_window_view(self.grid, 3)
        self.views = self.seen.keys(), self.seen.items(), MappingProxyType(self.seen)

    def push(self):
        self.grid += 1
        self.seen[len(self.seen)] = self.t
        return self.windows.sum() + sum(map(len, self.views))


class LeavesOutItsCaches(Pushed):
    @cached_property
    def goal(self):
        return self.start

    def reset(self, *, seed=None, options=None):
        x, info = super().reset(seed=seed)
        self.start = x[0]
        for name in ("goal", "half"):
            vars(self).pop(name, None)
        return x, info

    def push(self):
        if not hasattr(self, "half"):
            self.half = self.start / 2
        return self.goal + self.half

    def __getstate__(self):
        return {name: each for name, each in vars(self).items() if name not in ("goal", "half")}


class Closure(Pushed):
    def __init__(self):
        super().__init__()
        total = 0

        def push():
            nonlocal total
            total += self.t
            return total

        self.push = push


class ManyGenerators(Pushed):
    def __init__(self):
        super().__init__()
        self.others = {"old": np.random.RandomState(), "python": random.Random()}

    def push(self):
        return self.others["old"].normal() + self.others["python"].gauss()

    def step(self, action):
        *result, _ = super().step(action)
        draws = {name: each.random() for name, each in self.others.items()}
        return *result, draws | {"own": self.np_random.random(), "space": self.space_draw()}

    def space_draw(self):
        return sum(self.action_space.sample() << bit for bit in range(40))


class Global(Pushed):
    uses_global_rng = True

    def __init__(self):
        super().__init__()
        self.draw = np.random.normal

    def push(self):
        return self.draw() + np.random.random() + random.gauss()


class Lazy(Pushed):
    """Has an attribute only in some steps."""

    def push(self):
        if self.t % 3 == 2:
            self.bonus = 5
            return 0
        return vars(self).pop("bonus", 0)


class Slotted(Pushed):
    __slots__ = ("pushes",)

    def push(self):
        self.pushes = getattr(self, "pushes", 0) + 1
        return self.pushes


class RemakesItself(Walk):
    def __reduce__(self):
        return RemakesItself, (), vars(self)


class NewTaskEachEpisode(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(Walk())

    def reset(self, *, seed=None, options=None):
        generator = np.random.default_rng(seed) if seed else self.env.np_random
        self.env = (Easy, Lazy, Closure)[generator.integers(3)]()
        return self.env.reset(seed=int(generator.integers(1000)))


class Awaits(Walk):
    async def step(self, action):
        await asyncio.sleep(0)
        return super().step(action)


class OldStyle:
    """In old Gym's manner, with no generator but the global ones."""

    def __init__(self):
        self.observation_space, self.action_space = Walk().observation_space, Walk().action_space

    def reset(self):
        self.x = np.random.normal(size=1)
        return self.x

    def step(self, action):
        self.x = self.x + action + random.random()
        return self.x, 1.0, self.x[0] > 4, {}


class WithFile(Walk):
    def __init__(self):
        super().__init__()
        self.logs = {"steps": open(os.devnull)}  # noqa: SIM115

    def close(self):
        self.logs["steps"].close()


class MindsItsFile(WithFile):
    def __getstate__(self):
        return {"kept": {name: each for name, each in vars(self).items() if name != "logs"}}

    def __setstate__(self, state):
        vars(self).update(state["kept"])

    def step(self, action):
        self.logs["steps"].read()
        return super().step(action)


class AwaitsWithFile(Awaits, WithFile):
    pass


class InC(Pushed):
    """Its state is a generator's, in memory that it gets from the C library."""

    def __init__(self):
        super().__init__()
        LIBC.malloc.restype = ctypes.c_void_p
        self.handle = ctypes.c_void_p(LIBC.malloc(4))

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        ctypes.c_uint.from_address(self.handle.value).value = self.np_random.integers(2**31)
        return result

    def push(self):
        state = ctypes.c_uint.from_address(self.handle.value)
        state.value = state.value * 69069 + 1
        return state.value

    def close(self):
        LIBC.free(self.handle)


class Levels(Pushed):
    def __init__(self):
        super().__init__()
        self.levels = (level % 7 for level in itertools.count())

    def reset(self, *, seed=None, options=None):
        self.level = next(self.levels)
        return super().reset(seed=seed)

    def push(self):
        return self.level


class Simulated(Pushed):
    """The part that cannot be copied has a generator of its own."""

    def __init__(self):
        super().__init__()
        self.simulator = {"owner": weakref.proxy(self), "noise": random.Random(0)}

    def push(self):
        return self.simulator["owner"].t + self.simulator["noise"].random()


class Served(Pushed):
    def __init__(self):
        super().__init__()
        self.questions, self.answers = questions, answers = queue.Queue(), queue.Queue()
        self.server = threading.Thread(
            target=lambda: [*map(answers.put, iter(questions.get, None))], daemon=True
        )
        self.server.start()

    def push(self):
        self.questions.put(self.t)
        return self.answers.get(timeout=10)

    def close(self):
        self.questions.put(None)
        self.server.join(10)


class OpensItsLogLate(Pushed):
    def reset(self, *, seed=None, options=None):
        if not hasattr(self, "log"):
            self.log = open(os.devnull, "w")  # noqa: SIM115
        return super().reset(seed=seed)

    def push(self):
        return self.log.write("step")

    def close(self):
        if hasattr(self, "log"):
            self.log.close()


class Unwilling(Walk):
    def __getstate__(self):
        raise TypeError("not for pickles")


class ReadsTheClock(Pushed):
    def push(self):
        return time.perf_counter()


class ReadsTheClockWithFile(ReadsTheClock, WithFile):
    pass
