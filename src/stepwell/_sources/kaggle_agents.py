"""The agents that come with Kaggle's games."""

import copy
import inspect
import random
from collections.abc import Callable
from types import FunctionType
from typing import Any

Agent = Callable[..., Any]

_FOOTBALL_ACTIONS = 19


def _random_football(observation: Any, configuration: Any) -> list[int]:
    return [random.randrange(_FOOTBALL_ACTIONS) for _ in range(observation.controlled_players)]


def _random_sign(observation: Any, configuration: Any) -> int:
    return random.randrange(configuration.signs)


_FOR_GAMES_WITH_NONE: dict[str, Agent] = {"football": _random_football, "rps": _random_sign}


def random_agent_of(game: Any) -> Agent | None:
    return game.agents.get("random") or _FOR_GAMES_WITH_NONE.get(game.name)


def act(agent: Agent, observation: Any, configuration: Any) -> Any:
    """An agent takes as many of the two arguments as it likes."""
    count = agent.__code__.co_argcount if hasattr(agent, "__code__") else 2
    return agent(*(observation, configuration)[:count])


def with_own_memory(agent: Agent) -> Agent:
    """A copy of an agent that shares no state with the original.

    Several built-in agents remember their last move in a global of their module. The games of one
    worker would share it, and so depend on the number of workers.
    """
    if not inspect.isfunction(agent):
        return agent
    variables = dict(agent.__globals__)
    for name in agent.__code__.co_names:
        if type(variables.get(name)) in (dict, list, set):
            variables[name] = copy.deepcopy(variables[name])
    twin = FunctionType(agent.__code__, variables, None, agent.__defaults__, agent.__closure__)
    twin.__kwdefaults__ = agent.__kwdefaults__
    twin.__dict__.update(agent.__dict__)
    return twin
