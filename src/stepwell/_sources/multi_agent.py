"""Recognises a multi-agent env, without importing the library that it comes from."""

from typing import Any

import gymnasium

from stepwell._engines.python.async_env import make_blocking
from stepwell._errors import UsageError
from stepwell._sources import ai_economist, pettingzoo
from stepwell._sources.game import Game
from stepwell._sources.kaggle_env import is_game
from stepwell._sources.kaggle_players import KagglePlayers
from stepwell._sources.proxy import class_names
from stepwell._sources.rllib import DictGame
from stepwell._sources.textarena import TextArenaGame, is_textarena


def has_several_agents(made: Any) -> bool:
    """Whether it is a multi-agent env, as far as that shows before a reset."""
    if class_names(made, "pettingzoo"):
        return True
    if isinstance(made, gymnasium.Env):
        return any(kind.__name__ == "MultiAgentEnv" for kind in type(made.unwrapped).__mro__)
    kinds = pettingzoo.is_turn_based, pettingzoo.is_parallel, ai_economist.is_economy
    return any(is_kind(made) for is_kind in kinds) or (
        hasattr(made, "possible_agents") and not hasattr(made, "observation_space")
    )


def as_game(made: Any, count: int | None) -> Game:
    """Adapt a multi-agent env. `count` is the number of agents that the caller has named."""
    make_blocking(made)  # Finding its agents and spaces can take a reset.
    if is_game(made):
        return DictGame(KagglePlayers(made))
    if is_textarena(made):
        return TextArenaGame(made, count)
    if pettingzoo.is_turn_based(made):
        return pettingzoo.TurnBasedGame(made)
    if pettingzoo.is_parallel(made):
        return pettingzoo.ParallelGame(made)
    if ai_economist.is_economy(made):
        return ai_economist.Economy(made)
    if hasattr(made, "reset") and hasattr(made, "step"):
        return DictGame(made)
    raise UsageError(
        f"the factory returned {made!r:.80}, which is not a multi-agent env. It must return a "
        "PettingZoo env, or one whose reset() and step() deal in dicts by agent."
    )
