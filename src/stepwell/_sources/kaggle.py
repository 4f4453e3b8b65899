"""The ids `kaggle/<name>`. Only workers import kaggle-environments, which is slow and large."""

import shutil
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stepwell._engines.python.generators import Generators
from stepwell._errors import UsageError, did_you_mean, missing_extra
from stepwell._sources.base import PythonSource, Recipe
from stepwell._sources.kaggle_agents import advice, line_up, random_agent_of
from stepwell._sources.kaggle_env import OPEN_SPIEL, UNSAFE_IN_THREADS
from stepwell._sources.kaggle_players import KagglePlayers

PREFIX = "kaggle/"


def resolve(env_id: str, recipe: Recipe) -> PythonSource:
    factory = _factory(env_id, recipe.env_kwargs, "opponents", _trainer)
    return PythonSource([factory], unsafe_in_threads=UNSAFE_IN_THREADS)


def players_factory(env_id: str, env_kwargs: Mapping[str, Any]) -> Callable[[], Any]:
    """Return the factory of a whole game, for a `MultiAgentPool`."""
    return _factory(env_id, env_kwargs, "players", _players)


def _factory(
    env_id: str, env_kwargs: Mapping[str, Any], who: str, seat: Callable[[Any, Any], Any]
) -> Callable[[], Any]:
    """Return a factory that makes the game, and gives `seat` it and the kwarg named `who`."""
    name = env_id.removeprefix(PREFIX)
    _check_game(name)
    if unknown := sorted(env_kwargs.keys() - {who, "configuration"}):
        hints = {
            "players": "To control every player, use a MultiAgentPool.",
            "opponents": "In a MultiAgentPool, an opponent is another seat or a fallback.",
        }
        hint = hints.get(unknown[0], "The game's own settings go into 'configuration'.")
        raise UsageError(
            f"{env_id!r} takes the env_kwargs {who!r} and 'configuration', not {unknown}. {hint}"
        )
    configuration = env_kwargs.get("configuration") or {}
    if not isinstance(configuration, Mapping):
        raise UsageError(f"configuration must be a dict, not {configuration!r:.80}.")
    return partial(_make, name, dict(configuration), seat, env_kwargs.get(who))


def _check_game(name: str) -> None:
    package = find_spec("kaggle_environments")
    if package is None or package.origin is None:
        cause = ModuleNotFoundError("No module named 'kaggle_environments'")
        raise missing_extra(f"'kaggle/{name}'", "kaggle", cause)
    folders = Path(package.origin).parent.glob("envs/*")
    games = sorted(folder.name for folder in folders if (folder / f"{folder.name}.py").exists())
    if name not in games and not name.startswith(OPEN_SPIEL):
        raise UsageError(f"Kaggle has no game {name!r}. {advice(name, games)}")
    if name == "football" and find_spec("gfootball") is None:
        raise UsageError(
            "'kaggle/football' needs gfootball, which is built from source. "
            "See docs/kaggle.md for the commands."
        )
    if name == "lux_ai_2021" and shutil.which("node") is None:
        raise UsageError("'kaggle/lux_ai_2021' runs on Node.js. Install it, with `node` on PATH.")


def _make(
    name: str, configuration: dict[str, Any], seat: Callable[[Any, Any], Any], who: Any
) -> Any:
    # Making a game reseeds the global generators, which are the caller's on the inline backend.
    return Generators(None).around(lambda: seat(_game(name, configuration), who))()


def _game(name: str, configuration: dict[str, Any]) -> Any:
    import kaggle_environments

    if name.startswith(OPEN_SPIEL):  # Without them its random agent has no move.
        configuration = {"includeLegalActions": True} | configuration
    game = kaggle_environments.make(name, configuration)
    for key in configuration.keys() - game.specification.configuration.keys():
        # Kaggle takes any key in silence, and some games read ones that they do not declare.
        if guess := did_you_mean(key, game.specification.configuration, cutoff=0.75):
            raise UsageError(f"{name} has no setting {key!r}. {guess}")
    if agent := random_agent_of(game):
        game.agents["random"] = agent
    return game


def _trainer(game: Any, opponents: Any) -> Any:
    return game.train(line_up(game, opponents))


def _players(game: Any, count: Any) -> KagglePlayers:
    counts = game.specification.agents
    if count is not None and (isinstance(count, bool | float) or count not in counts):
        allowed = " or ".join(map(str, counts))
        raise UsageError(f"{game.name} takes {allowed} players, but players is {count!r:.80}.")
    return KagglePlayers(game, count)
