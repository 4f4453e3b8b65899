"""The ids `kaggle/<name>`. Only workers import kaggle-environments, which is slow and large."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stepwell._engines.global_rng import IsolatedGlobals
from stepwell._errors import UsageError, did_you_mean, missing_extra
from stepwell._sources.base import PythonSource, Recipe
from stepwell._sources.kaggle_agents import random_agent_of
from stepwell._sources.kaggle_env import UNSAFE_IN_THREADS

_MOST_PLAYERS = 4  # By default. Hungry Geese allows eight, and its competition had four.


def resolve(env_id: str, recipe: Recipe) -> PythonSource:
    name = env_id.removeprefix("kaggle/")
    _check_game(name)
    if unknown := sorted(recipe.env_kwargs.keys() - {"opponents", "configuration"}):
        raise UsageError(
            f"{env_id!r} takes the env_kwargs 'opponents' and 'configuration', not {unknown}. "
            "The game's own settings go into 'configuration'."
        )
    configuration = recipe.env_kwargs.get("configuration") or {}
    if not isinstance(configuration, Mapping):
        raise UsageError(f"configuration must be a dict, not {configuration!r:.80}.")
    factory = partial(_make, name, recipe.env_kwargs.get("opponents"), dict(configuration))
    return PythonSource([factory], unsafe_in_threads=UNSAFE_IN_THREADS)


def _check_game(name: str) -> None:
    package = find_spec("kaggle_environments")
    if package is None or package.origin is None:
        cause = ModuleNotFoundError("No module named 'kaggle_environments'")
        raise missing_extra(f"'kaggle/{name}'", "kaggle", cause)
    folders = Path(package.origin).parent.glob("envs/*")
    games = sorted(folder.name for folder in folders if (folder / f"{folder.name}.py").exists())
    if name not in games and not name.startswith("open_spiel_"):
        raise UsageError(f"Kaggle has no game {name!r}. {_advice(name, games)}")
    if name == "football" and find_spec("gfootball") is None:
        raise UsageError(
            "'kaggle/football' needs gfootball, which is built from source. "
            "See docs/kaggle.md for the commands."
        )


def _advice(name: str, known: Iterable[str]) -> str:
    return did_you_mean(name, known) or f"Choose from {', '.join(known)}."


def _make(name: str, opponents: Any, configuration: dict[str, Any]) -> Any:
    # Making a game reseeds the global generators, which are the caller's on the inline backend.
    return IsolatedGlobals(None).around(_make_trainer)(name, opponents, configuration)


def _make_trainer(name: str, opponents: Any, configuration: dict[str, Any]) -> Any:
    import kaggle_environments

    game = kaggle_environments.make(name, configuration)
    for key in configuration.keys() - game.specification.configuration.keys():
        # Kaggle takes any key in silence, and some games read ones that they do not declare.
        if guess := did_you_mean(key, game.specification.configuration, cutoff=0.75):
            raise UsageError(f"{name} has no setting {key!r}. {guess}")
    if agent := random_agent_of(game):
        game.agents["random"] = agent
    return game.train(_players(game, "random" if opponents is None else opponents))


def _players(game: Any, opponents: Any) -> list[Any]:
    """Kaggle's list of agents, in which None is the learner."""
    counts = list(game.specification.agents)
    if isinstance(opponents, str) or not isinstance(opponents, Sequence):
        count = max((each for each in counts if each <= _MOST_PLAYERS), default=min(counts))
        opponents = [opponents] * (count - 1)
    players = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in opponents]
    if None not in players:
        players.insert(0, None)
    if players.count(None) > 1:
        raise UsageError("opponents may hold one None, for the learner's seat, but has several.")
    if len(players) not in counts:
        allowed = " or ".join(str(count - 1) for count in counts)
        raise UsageError(f"{game.name} takes {allowed} opponents, but got {len(players) - 1}.")
    for player in players:
        is_name = isinstance(player, str) and player.isidentifier()
        if is_name and player not in game.agents and not os.path.exists(player):
            raise UsageError(
                f"{game.name} has no agent {player!r}. {_advice(player, list(game.agents))} "
                "An opponent may also be a function, or the path of an agent's file."
            )
    return players
