"""The agents that come with Kaggle's games, and who sits where."""

import copy
import inspect
import os
import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

from stepwell._errors import UsageError, did_you_mean
from stepwell._state.copying.own_code import names_in

Agent = Callable[..., Any]

_FOOTBALL_ACTIONS = 19
_MOST_PLAYERS = 4  # By default. Hungry Geese allows eight, and its competition had four.


def _random_football(observation: Any, configuration: Any) -> list[int]:
    return [random.randrange(_FOOTBALL_ACTIONS) for _ in range(observation.controlled_players)]


def _random_sign(observation: Any, configuration: Any) -> int:
    return random.randrange(configuration.signs)


_FOR_GAMES_WITH_NONE: dict[str, Agent] = {"football": _random_football, "rps": _random_sign}


def random_agent_of(game: Any) -> Agent | None:
    own = game.agents.get("random") or game.agents.get("random_agent")
    return own or _FOR_GAMES_WITH_NONE.get(game.name)


def default_count(game: Any) -> int:
    """Return how many players a game has unless the caller says."""
    counts: list[int] = game.specification.agents
    return max((each for each in counts if each <= _MOST_PLAYERS), default=min(counts))


def line_up(game: Any, opponents: Any) -> list[Any]:
    """Return Kaggle's list of agents, in which None is the learner."""
    opponents = "random" if opponents is None else opponents
    if isinstance(opponents, str) or not isinstance(opponents, Sequence):
        opponents = [opponents] * (default_count(game) - 1)
    players = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in opponents]
    if None not in players:
        players.insert(0, None)
    if players.count(None) > 1:
        raise UsageError("opponents may hold one None, for the learner's seat, but has several.")
    if len(players) not in game.specification.agents:
        allowed = " or ".join(str(count - 1) for count in game.specification.agents)
        raise UsageError(f"{game.name} takes {allowed} opponents, but got {len(players) - 1}.")
    for player in players:
        is_name = isinstance(player, str) and player.isidentifier()
        if is_name and player not in game.agents and not os.path.exists(player):
            raise UsageError(
                f"{game.name} has no agent {player!r}. {advice(player, list(game.agents))} "
                "An opponent may also be a function, or the path of an agent's file."
            )
    return list(map(with_own_memory, players))


def advice(name: str, known: Iterable[str]) -> str:
    return did_you_mean(name, known) or f"Choose from {', '.join(known)}."


def act(agent: Agent, observation: Any, configuration: Any) -> Any:
    """Call an agent, with as many of the two arguments as it takes."""
    count = agent.__code__.co_argcount if hasattr(agent, "__code__") else 2
    return agent(*(observation, configuration)[:count])


class SeededRandom:
    """Stands in for the module `random`. A `Random()` with no seed draws one from the game's."""

    def Random(self, seed: Any = None) -> random.Random:
        return random.Random(random.getrandbits(64) if seed is None else seed)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(random, name)


def with_own_memory(agent: Any) -> Any:
    """Copy a function, with the functions and variables of its module that it uses.

    Many agents remember something in a global. The games of one worker would share it, and so
    depend on the number of workers.
    """
    if not inspect.isfunction(agent):
        return agent
    shared, variables, memo = agent.__globals__, dict(agent.__globals__), dict[int, Any]()
    twin = memo[id(agent)] = _rebound(agent, variables)
    pending, seen = names_in(agent.__code__), set[str]()
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        if inspect.isfunction(value := shared.get(name)) and value.__globals__ is shared:
            variables[name] = memo.setdefault(id(value), _rebound(value, variables))
            pending += names_in(value.__code__)
        elif name in shared and not name.startswith("__"):
            with suppress(TypeError):  # A module, a lock or a connection has to be shared.
                variables[name] = copy.deepcopy(value, memo)
    if shared.get("random") is random and "Random" in seen:
        variables["random"] = SeededRandom()
    return twin


def with_own_module(function: Any) -> Any:
    """Copy a function and its module's others, so that a global which they assign is their own."""
    shared, variables = function.__globals__, dict(function.__globals__)
    for name, value in shared.items():
        if inspect.isfunction(value) and value.__globals__ is shared:
            variables[name] = _rebound(value, variables)
    return _rebound(function, variables)


def _rebound(function: FunctionType, variables: dict[str, Any]) -> Agent:
    code, defaults, closure = function.__code__, function.__defaults__, function.__closure__
    twin = FunctionType(code, variables, None, defaults, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    twin.__dict__.update(function.__dict__)
    return twin
