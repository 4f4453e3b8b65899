"""TextArena's games, in which one player moves at a time and all are scored at the end."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from stepwell._engines.python.async_env import make_blocking
from stepwell._engines.python.generators import Generators
from stepwell._errors import SeveralAgents, UsageError
from stepwell._sources.pristine import Pristine, is_equal
from stepwell._sources.proxy import class_names
from stepwell._sources.rllib import DictGame
from stepwell._sources.text import TEXT_KEY, TextEnv, random_text, reset_arguments
from stepwell._state.copying.copier import layers
from stepwell._values.spaces import ObjectSpace

PLAYERS_WANTED = "_stepwell_players"  # On a game that was made by its id.
_SETTINGS = "_stepwell_settings"  # On a game: what the user has set, which outlasts an episode.
_NOT_THE_GAMES = ("env", _SETTINGS)
_SEVERAL = range(2, 16)


def is_textarena(made: Any) -> bool:
    return "Env" in class_names(made, "textarena")


def name_of(game: Any) -> str:
    """Return the game's id, or the name of the class under its wrappers."""
    return str(getattr(game, "env_id", type([*layers(game)][-1]).__name__))


class _Players:
    """A game as a dict env. The agents are "0", "1" and so on."""

    _stored = ("_real",)

    def __init__(self, game: Any, count: int) -> None:
        self._real = game
        self.possible_agents = [str(player) for player in range(count)]
        self.observation_space = self.action_space = ObjectSpace()
        self.metadata = {TEXT_KEY: "textarena"}
        self._pristine = {
            place: Pristine(layer, _NOT_THE_GAMES)
            for place, layer in enumerate(layers(game))
            if _is_played_once(layer)
        }

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Any]:
        count = len(self.possible_agents)
        arguments = {"num_players": count} | reset_arguments(seed, options)
        if arguments["num_players"] != count:
            raise UsageError(f"num_players is {count} for as long as the pool lives.")
        self._make_new()
        self._real.reset(**arguments)
        return self._observe(), {}

    def _make_new(self) -> None:
        """Put the game back as it was built. Its own reset keeps the last deck or messages."""
        every = list(layers(self._real))
        for place, pristine in self._pristine.items():
            pristine.put_back(every[place])
            settings = vars(every[place]).get(_SETTINGS, {})
            vars(every[place]).update({name: _copy(value) for name, value in settings.items()})

    def keep_setting(self, name: str) -> None:
        """Have an attribute that was just set hold in later episodes too."""
        for layer in layers(self._real):
            if name in vars(layer):
                _keep(layer, name)
                return

    @contextmanager
    def keeping_edits(self) -> Iterator[None]:
        """Have what a call sets hold in later episodes too.

        So does an edit in place, unless play had changed that value, as it does a deck.
        """
        every = list(layers(self._real))
        games = [(every[place], pristine) for place, pristine in self._pristine.items()]
        before = [(dict(vars(game)), _unplayed(game, pristine)) for game, pristine in games]
        try:
            yield
        finally:
            for (game, pristine), (fields, unplayed) in zip(games, before, strict=True):
                now = vars(game)
                assigned = {n for n in now if n not in fields or now[n] is not fields[n]}
                edited = (unplayed - _unplayed(game, pristine)) & now.keys()
                for name in (assigned | edited) - {"state", *_NOT_THE_GAMES}:
                    _keep(game, name)

    _keeping_edits = keeping_edits  # `call` looks for this name.

    @property
    def game(self) -> Any:
        return self._real

    def step(self, actions: dict[str, Any]) -> tuple[Any, Any, Any, Any, Any]:
        ((mover, action),) = actions.items()
        done, info = self._real.step(action)
        if not done:
            obs = self._observe()
            return obs, {}, {}, {}, dict.fromkeys(obs, info)
        obs, state = {}, self._real.state
        for agent in self.possible_agents:  # A game shows only what its current player sees.
            state.current_player_id = int(agent)
            obs |= self._observe()
        state.current_player_id = int(mover)
        scores, verdicts = self._real.close()
        rewards = {str(player): score for player, score in (scores or {}).items()}
        infos = {agent: {**(info or {}), **verdicts[int(agent)]} for agent in obs}
        return obs, rewards, {"__all__": True}, {}, infos

    def _observe(self) -> dict[str, Any]:
        player, obs = self._real.get_observation()
        return {str(player): obs}

    def random_action(self, seed: int, position: int) -> str:
        return random_text(seed)

    def __str__(self) -> str:
        return name_of(self._real)


class TextArenaEnv(TextEnv):
    def __init__(self, real: Any) -> None:
        super().__init__(real)
        count = _first_accepted(real, _wanted(real) or (1, *_SEVERAL))
        if count > 1:
            raise SeveralAgents(f"this game has {count} players. Use a MultiAgentPool.")
        self._players = _Players(real, 1)
        self.metadata = self._players.metadata

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        return self._players.reset(seed, options)[0]["0"], {}

    def step(self, action: Any) -> Any:
        obs, rewards, ended, _, infos = self._players.step({"0": action})
        return obs["0"], rewards.get("0", 0.0), bool(ended), False, infos["0"] or {}

    def close(self) -> None:
        if hasattr(self._real, "state"):  # A game's `close` scores it, and fails before a reset.
            super().close()

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if is_set := super().set_wrapper_attr(name, value, force=force):
            self._players.keep_setting(name)
        return is_set

    def _keeping_edits(self) -> AbstractContextManager[None]:
        return self._players.keeping_edits()


class TextArenaGame(DictGame):
    needs_isolation = True

    def __init__(self, game: Any, count: int | None) -> None:
        """`count` is the number of agents that the caller's roles name, if it gave any."""
        counts = _wanted(game) or ((count,) if count else (*_SEVERAL, 1))
        super().__init__(_Players(game, _first_accepted(game, counts)))

    @property
    def real_env(self) -> Any:
        return self.env.game

    def note_setting(self, name: str) -> None:
        self.env.keep_setting(name)


def _keep(layer: Any, name: str) -> None:
    vars(layer).setdefault(_SETTINGS, {})[name] = _copy(vars(layer)[name])


def _copy(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except TypeError:  # It has no copy, as the client of a service has none.
        return value


def _unplayed(layer: Any, pristine: Pristine) -> set[str]:
    """Return the names of the values that are still as an episode begins with them."""
    fields = vars(layer)
    settings: dict[str, Any] = fields.get(_SETTINGS, {})
    as_set = {name for name in settings if _is_alike(fields.get(name), settings[name])}
    return pristine.unchanged(layer) - set(settings) | as_set


def _is_alike(value: Any, kept: Any) -> bool:
    return is_equal(getattr(value, "__dict__", value), getattr(kept, "__dict__", kept))


def _wanted(game: Any) -> tuple[int, ...]:
    count = getattr(game, PLAYERS_WANTED, None)
    return () if count is None else (count,)


def _first_accepted(game: Any, counts: Iterable[int]) -> int:
    """Return the first number of players that a reset accepts, and undo those resets."""
    make_blocking(game)
    refusals: list[tuple[int, Exception]] = []
    pristine = [(layer, Pristine(layer, _NOT_THE_GAMES)) for layer in layers(game)]
    for count in counts:
        try:
            Generators(0).around(game.reset)(num_players=count)
            # Some games take any number, and then seat their own.
            if (seated := getattr(game.state, "num_players", count)) == count:
                return count
            refusals.append((count, ValueError(f"it has {seated} players")))
        except (AssertionError, ValueError) as refusal:
            refusals.append((count, refusal))
        finally:
            for layer, each in pristine:
                each.put_back(layer)
    count, reason = refusals[0]
    raise UsageError(f"this game cannot be reset with num_players={count}: {reason}") from reason


def _is_played_once(layer: Any) -> bool:
    """Whether it is the library's own class. A user's may keep something on purpose."""
    modules = (kind.__module__ for kind in type(layer).__mro__)
    return any(name.startswith(("textarena.envs.", "textarena.wrappers.")) for name in modules)
