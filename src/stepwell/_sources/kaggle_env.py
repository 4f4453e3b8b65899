"""What the adapters of Kaggle's games have in common. Nothing here imports the library."""

import math
import random
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from stepwell._engines.python.generators import Generators
from stepwell._errors import UsageError
from stepwell._sources.kaggle_agents import (
    Agent,
    act,
    random_agent_of,
    with_own_memory,
    with_own_module,
)
from stepwell._sources.proxy import class_names

UNSAFE_IN_THREADS = "Kaggle's games replace the process's sys.stdout during each call"
GAME_KEY = "kaggle_game"  # In the metadata of a trainer or of a whole game: its name.
OPEN_SPIEL = "open_spiel_"  # The names of those games begin so.

_FAILED = ("INVALID", "ERROR", "TIMEOUT")
_SCALARS = frozenset({int, float, bool, str, type(None)})
_SEED_KEYS = ("randomSeed", "seed")
_LUX, _LUX_ENGINE = "lux_ai_2021", "dimension_process"


def is_game(value: Any) -> bool:
    return "Environment" in class_names(value, "kaggle_environments")


class Record(dict[str, Any]):
    """A dict whose items are attributes too, as Kaggle's are. Unpickling theirs imports them."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def as_json(value: Any, mapping: type[dict[str, Any]]) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, np.ndarray | np.generic) or hasattr(type(value), "detach"):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [as_json(each, mapping) for each in value]
    if isinstance(value, Mapping):
        return mapping({key: as_json(each, mapping) for key, each in value.items()})
    return value


class Referee:
    """Makes each episode of a game a fresh one, and tells how it went for each player."""

    def __init__(self, game: Any) -> None:
        self.game = game
        self._agents = dict(game.agents)
        self._seed_keys = [key for key in _SEED_KEYS if self._is_left_to_chance(key)]
        self._complaints: list[str] = []
        self._failed: set[int] = set()
        # The reason for a refusal goes to this method and nowhere else.
        game.debug_print = partial(self._overhear, game.debug_print)
        if game.name == _LUX:
            # Its module has one engine for all games: the one that this game has just started.
            shared = game.interpreter.__globals__
            game.interpreter = with_own_module(game.interpreter)
            shared[_LUX_ENGINE] = None
        elif game.name == "mab":  # It draws from the system's generator, which follows no seed.
            game.interpreter = with_own_module(game.interpreter)
            game.interpreter.__globals__["random"] = random

    def __getstate__(self) -> dict[str, Any]:
        """These fields are stored in snapshots."""
        if self.game.name in ("football", _LUX):
            raise TypeError(f"{self.game.name} runs in an engine outside of Python")
        return vars(self)

    def _is_left_to_chance(self, key: str) -> bool:
        # A game that draws its own seed adds it after all other settings, and a user's is before.
        declared = self.game.specification.configuration
        keys = [each for each in self.game.configuration if each in declared]
        return key in declared and key not in keys[:-1]

    def _overhear(self, debug_print: Any, message: str) -> None:
        if message.startswith("Invalid Action: "):
            self._complaints.append(message.removeprefix("Invalid Action: ").split("\n")[0])
        debug_print(message)

    def prepare(self, generator: np.random.Generator) -> None:
        game = self.game
        self._release()  # Football takes a seed only with a new engine.
        game.logs.clear()
        self._complaints.clear()
        self._failed.clear()
        game.agents.update({name: with_own_memory(agent) for name, agent in self._agents.items()})
        if game.name.startswith(OPEN_SPIEL):  # Its reset would go on with the last game.
            game.info.clear()
            for name in ("os_game", "os_state", "chance_rng"):
                vars(game).pop(name, None)
        for key in self._seed_keys:  # Otherwise every reset gives the first board again.
            game.info.pop("seed", None)
            setattr(game.configuration, key, int(generator.integers(2**31 - 1)))

    def new_failures(self) -> dict[int, str]:
        """By position, why players were thrown out since the last call."""
        reasons = {
            position: self._why(position, player)
            for position, player in enumerate(self.game.state)
            if player.status in _FAILED and position not in self._failed
        }
        self._failed.update(reasons)
        self._complaints.clear()
        return reasons

    def report(self, position: int, reasons: dict[int, str], *, ended: bool) -> dict[str, Any]:
        """What a player's info should say about a step, and about the game if it is its last."""
        info: dict[str, Any] = {"reason": reasons[position]} if position in reasons else {}
        if others := [f"player {key}: {why}" for key, why in reasons.items() if key != position]:
            info["failed_opponents"] = others
        return info | {"player": position, **self.standings()} if ended else info

    def standings(self) -> dict[str, list[Any]]:
        """Return the statuses, scores and ranks. A player who was thrown out ranks last."""
        scores = [as_json(player.reward, dict) for player in self.game.state]
        ranked = [-math.inf if score is None else score for score in scores]
        return {
            "statuses": [player.status for player in self.game.state],
            "scores": scores,
            "ranks": [1 + sum(other > own for other in ranked) for own in ranked],
        }

    def _why(self, position: int, player: Any) -> str:
        if player.status == "TIMEOUT":
            return "out of time"
        if player.status == "ERROR":
            logs = (step[position] for step in reversed(self.game.logs) if position < len(step))
            traceback = next((log["stderr"] for log in logs if log.get("stderr")), "")
            return "error: " + traceback.strip().split("\n")[-1]
        detail = "; ".join(self._complaints) or player.info.get("debug_info")
        return f"invalid action: {detail or f'the game refused {player.action!r:.80}'}"

    def _release(self) -> None:
        """Close Football's engine, which its module would keep in a table for ever."""
        if self.game.name == "football":
            engines = self.game.interpreter.__globals__["m_envs"]
            if (engine := engines.pop(self.game.configuration.get("id"), None)) is not None:
                engine.close()
            self.game.configuration.id = None

    def close(self) -> None:
        self._release()
        if self.game.name == _LUX and (engine := self.game.interpreter.__globals__[_LUX_ENGINE]):
            engine.kill()
            engine.wait()


class GameProxy:
    """What a game offers besides its steps, in plain values. `layers` finds the game under it."""

    def __init__(self, game: Any) -> None:
        self.env = game
        # Football's renderer wants a notebook and a video.
        modes = ["json"] if game.name == "football" else ["ansi", "html", "json"]
        self.metadata: dict[str, Any] = {"render_modes": modes, GAME_KEY: game.name}
        self._random_agents: dict[int, Agent] = {}
        self._identity = f"Kaggle's {game.name}"

    def _begin_episode(self) -> None:
        self._random_agents.clear()

    def _awaits_setup(self) -> bool:
        """Whether OpenSpiel's first step is next, which only sets the game up."""
        return bool(self.env.name.startswith(OPEN_SPIEL) and len(self.env.steps) == 1)

    def _observe(self, position: int) -> Any:
        # Kaggle has no public way to what one player sees of the shared and the hidden parts.
        return as_json(self.env._Environment__get_shared_state(position).observation, Record)  # noqa: SLF001

    def render(self, mode: str | None = None, **options: Any) -> Any:
        return self.env.render(mode=mode, **options) if mode else None

    def random_action(self, seed: int, position: int) -> Any:
        if position not in self._random_agents:
            if (agent := random_agent_of(self.env)) is None:
                raise UsageError(f"{self.env.name} has no random agent. Pass a policy.")
            self._random_agents[position] = with_own_memory(agent)
        # Its own generators, or asking for an action would change what the opponents do.
        play = Generators(seed).around(act)
        return play(self._random_agents[position], self._observe(position), self.env.configuration)

    def __getattr__(self, name: str) -> Any:
        if name == "env":  # Of a copy that is still empty.
            raise AttributeError(name)
        return getattr(self.env, name)

    def __str__(self) -> str:
        return f"Kaggle's {self.env.name}"
