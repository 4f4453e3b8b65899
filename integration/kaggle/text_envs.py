"""Envs written as the users of OpenEnv write them."""

import asyncio
import random

from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State


class Say(Action):
    message: str


class Move(Action):
    row: int
    column: int


class Heard(Observation):
    text: str


class Echo(Environment):
    state = State()

    def reset(self, seed=None, episode_id=None, greeting="ready", **kwargs):
        return Heard(text=greeting, metadata={"seed": seed, "drawn": random.random()})

    def step(self, action: Say, timeout_s=None, **kwargs):
        return Heard(text=action.message, reward=len(action.message), done=action.message == "7")


class Board(Environment[Move, Heard, State]):
    state = State()

    def reset(self):
        return Heard(text="empty")

    def step(self, action):
        return Heard(text=f"{action.row + action.column}")


class Grader(Echo):
    async def step_async(self, action, timeout_s=None, **kwargs):
        await asyncio.sleep(600 if action.message == "hang" else 0)
        return Heard(text="awaited", reward=True)


class Tools(MCPEnvironment):
    state = State()

    def __init__(self):
        server = FastMCP("tools")

        @server.tool
        def add(a: int, b: int) -> int:
            return a + b

        super().__init__(server)

    def reset(self, seed=None, episode_id=None, **kwargs):
        return Observation()

    def _step_impl(self, action, timeout_s=None, **kwargs):
        raise NotImplementedError
