"""Kaggle's trainers, and old Gym envs that hold a Kaggle game, as envs of one learner."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from stepwell._engines.python.generators import Generators
from stepwell._sources.kaggle_agents import line_up
from stepwell._sources.kaggle_env import GameProxy, Record, Referee, as_json, is_game
from stepwell._sources.old_gym import OldGymEnv
from stepwell._sources.proxy import class_names
from stepwell._state.copying.copier import layers


class Learner(NamedTuple):
    """A game, and the learner's place in it."""

    game: Any  # What `kaggle_environments.make` returns.
    position: int | None  # The learner's, if it is known.


def learner_of_trainer(value: Any) -> Learner | None:
    """Find the game of a trainer, which is nothing but two closures. None for other values."""
    is_struct = "Struct" in class_names(value, "kaggle_environments")
    if not is_struct or not inspect.isfunction(value.get("reset")):
        return None
    captured = _captured_by(value)
    games = [each for each in captured.values() if is_game(each)]
    return Learner(games[0], captured.get("position")) if games else None


def _captured_by(trainer: Any) -> Mapping[str, Any]:
    return inspect.getclosurevars(trainer["reset"]).nonlocals


def learner_held_by(env: Any) -> Learner | None:
    """Find the trainer, or else the game, that an env or a wrapper has as an attribute."""
    if "kaggle_environments" not in sys.modules:
        return None
    values = [value for layer in layers(env) for value in getattr(layer, "__dict__", {}).values()]
    games = (Learner(value, None) for value in values if is_game(value))
    return next(filter(None, map(learner_of_trainer, values)), None) or next(games, None)


class KaggleGymEnv(OldGymEnv):
    """An old Gym env around a Kaggle game."""

    _stored = (*OldGymEnv._stored, "_referee", "_position")

    def __init__(self, real: Any, learner: Learner) -> None:
        super().__init__(real)
        self._referee, self._position = Referee(learner.game), learner.position

    def _reset_real(self, keywords: dict[str, Any]) -> Any:
        if isinstance(self._real, _Trainer):
            self._real.seat_new_opponents()  # First, because it plays a reset of its own.
        self._referee.prepare(self.np_random)
        result = super()._reset_real(keywords)
        if (learner := learner_held_by(self._real)) is not None:
            self._position = learner.position
            if learner.game is not self._referee.game:  # It makes one per episode.
                self._referee.close()
                self._referee = Referee(learner.game)
        return result

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(action)
        referee, ended = self._referee, terminated or truncated
        reasons = referee.new_failures()
        if self._position is not None:
            report = referee.report(self._position, reasons, ended=ended)
        else:
            report = {"reason": "; ".join(reasons.values())} if reward is None and reasons else {}
            report |= referee.standings() if ended else {}
        return obs, 0.0 if reward is None else reward, terminated, truncated, {**info, **report}

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._referee.close()


class _Trainer(GameProxy):
    """A trainer as an old Gym env."""

    _stored = ("env", "_random_agents", "_trainer", "_position", "_players", "_has_new_players")

    def __init__(self, trainer: Any, learner: Learner) -> None:
        super().__init__(learner.game)
        self._trainer, self._position = trainer, learner.position or 0
        self._players = list(_captured_by(trainer)["agents"])
        self._has_new_players = False
        if any(map(_has_the_globals_of_a_module, self._players)):
            self.opponents = self._players

    @property
    def opponents(self) -> list[Any]:
        """Those of the next episode, with None for the learner."""
        return list(self._players)

    @opponents.setter
    def opponents(self, opponents: Any) -> None:
        self._players, self._has_new_players = line_up(self.env, opponents), True

    def seat_new_opponents(self) -> None:
        if self._has_new_players:
            # With other generators, so that a seed gives the same episode now as later.
            self._trainer = Generators(None).around(self.env.train)(self.opponents)
            self._position, self._has_new_players = self._players.index(None), False

    def reset(self) -> Any:
        self._begin_episode()
        observation = as_json(self._trainer.reset(), Record)
        return self.step(None)[0] if self._awaits_setup() else observation

    def step(self, action: Any) -> tuple[Any, Any, bool, Any]:
        """Step, and reward all since the learner's last turn. Kaggle pays only the last move."""
        game, position = self.env, self._position
        has_moved = any(step[position].status == "ACTIVE" for step in game.steps[:-1])
        before = game.steps[-1 if has_moved else 0][position].reward or 0
        observation, steps = None, len(game.steps)
        if game.state[position].status == "ACTIVE":  # Else the game ended before its first move.
            try:
                # The game's schema would call a NumPy integer an invalid action.
                observation = as_json(self._trainer.step(as_json(action, dict))[0], Record)
            except TypeError:  # It subtracts the score before, which OpenSpiel leaves at None.
                if len(game.steps) == steps or game.steps[-2][position].reward is not None:
                    raise
        player = game.state[position]
        reward = None if player.reward is None else player.reward - before
        observation = observation or self._observe(position)
        return observation, reward, player.status != "ACTIVE", as_json(player.info, dict)

    def random_action(self, seed: int, position: int | None = None) -> Any:
        return super().random_action(seed, self._position)


def _has_the_globals_of_a_module(agent: Any) -> bool:
    module = sys.modules.get(agent.__module__) if inspect.isfunction(agent) else None
    return module is not None and agent.__globals__ is vars(module)


def from_trainer(trainer: Any, learner: Learner) -> KaggleGymEnv:
    return KaggleGymEnv(_Trainer(trainer, learner), learner)
