"""Kaggle trainers, and old Gym envs that hold a Kaggle game. Nothing here imports the library."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stepwell._engines.global_rng import IsolatedGlobals
from stepwell._errors import UsageError
from stepwell._sources.kaggle_agents import act, random_agent_of, with_own_memory
from stepwell._sources.old_gym import OldGymEnv
from stepwell._sources.proxy import class_names, layers

UNSAFE_IN_THREADS = "Kaggle's games replace the process's sys.stdout during each call"
GAME_KEY = "kaggle_game"  # In the metadata of a trainer: the name of its game.

_FAILED = ("INVALID", "ERROR", "TIMEOUT")
_SCALARS = frozenset({int, float, bool, str, type(None)})
_SEED_KEYS = ("randomSeed", "seed")


class Seat(NamedTuple):
    game: Any  # What `kaggle_environments.make` returns.
    position: int | None  # The learner's, if it is known.


def is_game(value: Any) -> bool:
    return "Environment" in class_names(value, "kaggle_environments")


def seat_of_trainer(value: Any) -> Seat | None:
    """A trainer is two closures and nothing else, so its game is found in them."""
    is_struct = "Struct" in class_names(value, "kaggle_environments")
    if not is_struct or not inspect.isfunction(value.get("reset")):
        return None
    captured = inspect.getclosurevars(value["reset"]).nonlocals
    games = [each for each in captured.values() if is_game(each)]
    return Seat(games[0], captured.get("position")) if games else None


def seat_held_by(env: Any) -> Seat | None:
    """The trainer, or else the game, that an env or one of its wrappers has as an attribute."""
    if "kaggle_environments" not in sys.modules:
        return None
    values = [value for layer in layers(env) for value in getattr(layer, "__dict__", {}).values()]
    games = (Seat(value, None) for value in values if is_game(value))
    return next(filter(None, map(seat_of_trainer, values)), None) or next(games, None)


class Record(dict[str, Any]):
    """A dict whose items are attributes too, as Kaggle's are. Unpickling theirs imports them."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def _as_json(value: Any, mapping: type[dict[str, Any]]) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, np.ndarray | np.generic) or hasattr(type(value), "detach"):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_as_json(each, mapping) for each in value]
    if isinstance(value, Mapping):
        return mapping({key: _as_json(each, mapping) for key, each in value.items()})
    return value


class _Referee:
    """Makes each episode of a game a fresh one, and learns why a player was thrown out."""

    def __init__(self, seat: Seat) -> None:
        self.game, self._position = seat
        self._agents = dict(self.game.agents)
        self._seed_keys = [key for key in _SEED_KEYS if self._is_left_to_chance(key)]
        self._complaints: list[str] = []
        self._failed: set[int] = set()
        # The reason for a refusal goes to this method and nowhere else.
        self.game.debug_print = partial(self._overhear, self.game.debug_print)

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
        self.release()  # Football takes a seed only with a new engine.
        game.logs.clear()
        self._complaints.clear()
        self._failed.clear()
        game.agents.update({name: with_own_memory(agent) for name, agent in self._agents.items()})
        for key in self._seed_keys:  # Otherwise every reset gives the first board again.
            game.info.pop("seed", None)
            setattr(game.configuration, key, int(generator.integers(2**31 - 1)))

    def report(self, reward: Any) -> dict[str, Any]:
        """What a step's info should say about the players that were thrown out in it."""
        reasons = {
            position: self._why(position, player)
            for position, player in enumerate(self.game.state)
            if player.status in _FAILED and position not in self._failed
        }
        self._failed.update(reasons)
        self._complaints.clear()
        if self._position is None:
            return {"reason": "; ".join(reasons.values())} if reward is None and reasons else {}
        info: dict[str, Any] = {}
        if self._position in reasons:
            info["reason"] = reasons.pop(self._position)
        if reasons:
            info["failed_opponents"] = [f"player {key}: {why}" for key, why in reasons.items()]
        return info

    def _why(self, position: int, player: Any) -> str:
        if player.status == "TIMEOUT":
            return "out of time"
        if player.status == "ERROR":
            logs = (step[position] for step in reversed(self.game.logs) if position < len(step))
            traceback = next((log["stderr"] for log in logs if log.get("stderr")), "")
            return "error: " + traceback.strip().split("\n")[-1]
        detail = "; ".join(self._complaints) or player.info.get("debug_info")
        return f"invalid action: {detail or f'the game refused {player.action!r:.80}'}"

    def release(self) -> None:
        """Football keeps every game's engine in a table of its module, for ever."""
        if self.game.name == "football":
            engines = self.game.interpreter.__globals__["m_envs"]
            if (engine := engines.pop(self.game.configuration.get("id"), None)) is not None:
                engine.close()
            self.game.configuration.id = None


class KaggleGymEnv(OldGymEnv):
    """An old Gym env around a Kaggle game."""

    def __init__(self, real: Any, seat: Seat) -> None:
        super().__init__(real)
        self._uses_global_rng = True
        self._referee = _Referee(seat)

    def _reset_real(self, keywords: dict[str, Any]) -> Any:
        self._referee.prepare(self.np_random)
        result = super()._reset_real(keywords)
        seat = seat_held_by(self._real)
        if seat is not None and seat.game is not self._referee.game:  # It makes one per episode.
            self._referee = _Referee(seat)
        return result

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(action)
        info = {**info, **self._referee.report(reward)}
        return obs, 0.0 if reward is None else reward, terminated, truncated, info

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._referee.release()


class _Trainer:
    """A trainer as an old Gym env, in plain values. `layers` finds the game under it."""

    def __init__(self, trainer: Any, game: Any) -> None:
        self.env, self._trainer = game, trainer
        self._observation: Any = None
        # Football's renderer wants a notebook and a video.
        modes = ["json"] if game.name == "football" else ["ansi", "html", "json"]
        self.metadata = {"render_modes": modes, GAME_KEY: game.name}

    def reset(self) -> Any:
        self._observation = self._trainer.reset()
        return _as_json(self._observation, Record)

    def step(self, action: Any) -> tuple[Any, Any, bool, Any]:
        # The game's schema would call a NumPy integer an invalid action.
        self._observation, reward, done, info = self._trainer.step(_as_json(action, dict))
        return _as_json(self._observation, Record), reward, done, _as_json(info, dict)

    def render(self, mode: str | None = None, **options: Any) -> Any:
        return self.env.render(mode=mode, **options) if mode else None

    def random_action(self, seed: int) -> Any:
        agent = random_agent_of(self.env)
        if agent is None:
            raise UsageError(f"{self.env.name} has no random agent. Pass a policy.")
        # In the trainer's own observation, what the players share is no attribute.
        observation = _as_json(self._observation, Record)
        # Its own generators, or asking for an action would change what the opponents do.
        return IsolatedGlobals(seed).around(act)(agent, observation, self.env.configuration)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def __str__(self) -> str:
        return f"Kaggle's {self.env.name}"


def from_trainer(trainer: Any, seat: Seat) -> KaggleGymEnv:
    return KaggleGymEnv(_Trainer(trainer, seat.game), seat)


def random_actions(envs: Any, batch: Any, generators: Sequence[np.random.Generator]) -> list[Any]:
    """What each game's random agent would play. It runs in the worker, which has the library."""
    seeds = (int(generator.integers(2**31)) for generator in generators)
    calls = [partial(_random_action, seed) for seed in seeds]
    actions: list[Any] = envs._apply(calls, batch.ids, "the game's random agent")
    return actions


def _random_action(seed: int, env: Any) -> Any:
    return env.get_wrapper_attr("random_action")(seed)
