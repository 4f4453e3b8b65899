"""Envs of every kind with `async def` methods. A worker imports this, so it stays light."""

import asyncio
import time
from typing import NamedTuple

from gymnasium import spaces

from tests.support.envs import Counter

GO_ON, HANG, SWALLOW, IGNORE, BLOCK, BLOCK_BRIEFLY, BLOCK_IN_TURNS = range(7)


async def behave(action):
    await asyncio.sleep(0)
    if action == BLOCK:
        time.sleep(600)
    if action == BLOCK_BRIEFLY:
        time.sleep(0.3)
        await asyncio.sleep(0.03)
    while action == BLOCK_IN_TURNS:
        time.sleep(0.25)
        await asyncio.sleep(0)
    while action in (HANG, SWALLOW, IGNORE):
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            if action == HANG:
                raise
            if action == SWALLOW:
                return


class Obedient(Counter):
    """Its action, or the option `do`, says how it behaves."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Discrete(7)

    async def reset(self, *, seed=None, options=None):
        await behave((options or {}).get("do"))
        return super().reset(seed=seed)

    async def step(self, action):
        await behave(action)
        return super().step(0)

    async def grade(self, action):
        await behave(action)
        return self.t


class Patient(Counter):
    """Says that it has begun, and then waits for the file `go`."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    async def step(self, action):
        (self.folder / "begun").touch()
        while not (self.folder / "go").exists():
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.1)
        return super().step(action)


class Plain:
    """In old Gym's manner. It counts from its seed, and stays with the event loop that it met."""

    loop, start = None, 0

    def __init__(self, folder=None):
        self.folder = folder

    async def pause(self, action=GO_ON):
        self.loop = self.loop or asyncio.get_running_loop()
        assert self.loop is asyncio.get_running_loop()
        await behave(action)

    async def seed(self, seed):
        await self.pause()
        self.start = seed

    async def reset(self):
        await self.pause()
        self.t = self.start
        return self.t

    async def step(self, action):
        await self.pause(action)
        self.t += 1
        return self.t, 1.0, self.t == self.start + 2, {}

    async def again(self):
        return await self.reset()

    async def close(self):
        await asyncio.sleep(0)
        if self.folder:
            (self.folder / "closed").touch()


class Forgetful(Plain):
    """It keeps no event loop, which could not be copied."""

    async def pause(self, action=GO_ON):
        await behave(action)


class TimeStep(NamedTuple):
    observation: int
    reward: float | None = None
    discount: float = 1.0

    def last(self):
        return self.discount == 0


class DeepMind(Plain):
    def observation_spec(self):
        return None

    action_spec = observation_spec

    async def reset(self):
        return TimeStep(await super().reset())

    async def step(self, action):
        obs, reward, done, _ = await super().step(action)
        return TimeStep(obs, reward, float(not done))


class Dicts(Plain):
    """It declares neither agents nor spaces, so it is reset while it is built."""

    async def reset(self):
        return {"a": await super().reset()}

    async def step(self, actions):
        obs, reward, done, _ = await super().step(actions["a"])
        return {"a": obs}, {"a": reward}, {"__all__": done}, {}

    async def state(self):
        await self.pause()
        return -self.t


class Parallel(Dicts):
    possible_agents = agents = ("a",)

    def observation_space(self, agent):
        return spaces.Discrete(99)

    action_space = observation_space

    async def reset(self, seed=None, options=None):
        await self.seed(seed or 0)
        return await super().reset(), {}

    async def step(self, actions):
        obs, rewards, done, infos = await super().step(actions)
        return obs, rewards, {"a": done["__all__"]}, {}, infos


class InTurns(Parallel):
    agent_iter, agent_selection = None, "a"

    async def reset(self, seed=None, options=None):
        await super().reset(seed)
        self.agents = ["a"]

    async def step(self, action):
        if action is None:
            self.agents = []
        else:
            await Plain.step(self, action)

    async def last(self):
        await self.pause()
        return self.t, float(self.t > self.start), self.t == self.start + 2, False, {}
