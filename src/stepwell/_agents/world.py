"""A multi-agent env as one Gymnasium env, so that an ordinary pool can run it. Lives in a worker.

Its observation is the bytes of every agent's record, and then any pickled leaves. Its action is
the roles' action leaves, each with an axis for the agents. Its info holds theirs, encoded, by slot.
An agent's part changes only when the agent is due or ends, so it is always that agent's latest row.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from stepwell._agents.cast import Casting, Role
from stepwell._agents.records import Status, lay_out
from stepwell._errors import UsageError
from stepwell._sources.game import Agent, Game, Outcome
from stepwell._sources.multi_agent import as_game
from stepwell._sources.proxy import Proxy
from stepwell._transport.board import cells
from stepwell._transport.pickling import encode_info
from stepwell._transport.spaces import (
    Array,
    Layout,
    ObjectSpace,
    conform_flag,
    conform_observation,
    conform_reward,
)

# The entries of a world's metadata.
ROLES, OWN_METADATA, NEEDS_ISOLATION = "roles", "own metadata", "needs isolation"

_DUE, _TERMINATED, _TRUNCATED = int(Status.DUE), int(Status.TERMINATED), int(Status.TRUNCATED)


def build_world(
    factory: Callable[[], Any], wrappers: Sequence[Callable[[Any], Any]], casting: Casting
) -> "World":
    env = factory()
    for wrapper in wrappers:
        env = wrapper(env)
    game = as_game(env)
    return World(game, casting.cast(game))


class World(Proxy):
    def __init__(self, game: Game, roles: Sequence[Role]) -> None:
        super().__init__(game.env)
        self._game = game
        self.render_mode = getattr(game.env, "render_mode", None)
        self.metadata = {
            ROLES: roles,
            OWN_METADATA: dict(getattr(game.env, "metadata", None) or {}),
            NEEDS_ISOLATION: game.needs_isolation,
        }
        self._players: dict[Agent, _Player] = {}
        self._due: list[_Player] = []
        self._infos: dict[int, bytes] = {}

        records = lay_out(roles)
        data = np.zeros(records[-1].span.stop, np.uint8)
        pickled: list[Array] = []
        actions: list[Space[Any]] = []
        for role, own in zip(roles, records, strict=True):
            columns, first_action = own.columns(data[own.span]), len(actions)
            pickled += [column for column in columns if column.dtype.kind == "O"]
            actions += [
                ObjectSpace() if leaf.pickled else _box((len(role.agents), *leaf.shape), leaf.dtype)
                for leaf in Layout(role.action_space).leaves
            ]
            for place, agent in enumerate(role.agents):
                self._players[agent] = _Player(role, place, columns, first_action)
        # Bytes alone would let worlds with different agents or shapes into one pool.
        self._obs = {_signature(roles): data} | dict(
            zip(map(str, range(len(pickled))), pickled, strict=True)
        )
        self.observation_space = spaces.Dict(
            [
                (k, _box(data.shape, data.dtype) if v is data else ObjectSpace())
                for k, v in self._obs.items()
            ]
        )
        self.action_space = spaces.Tuple(actions)

    @property
    def uses_global_rng(self) -> bool:
        return bool(getattr(self._real, "uses_global_rng", self._game.uses_global_rng))

    def get_wrapper_attr(self, name: str) -> Any:
        is_ours_only = name in ("observation_space", "action_space", "metadata")
        return getattr(self._real, name) if is_ours_only else super().get_wrapper_attr(name)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[Any, Any]]:
        for player in self._players.values():
            player.begin_episode()
        self._infos.clear()
        if self._play_on(self._game.reset(seed, options)):
            raise ValueError("the episode ended before any agent could act")
        return self._obs, self._infos

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[Any, Any]]:
        actions = {player.agent: player.act(action) for player in self._due}
        over = self._play_on(self._game.step(actions))
        # A world has no reward of its own, but this one gets the pool's warning.
        has_nan = over and any(math.isnan(each.total) for each in self._players.values())
        return self._obs, math.nan if has_nan else 0.0, over, False, self._infos

    def _play_on(self, outcome: Outcome) -> bool:
        """Step with no actions while nobody is due. Return whether the episode is over."""
        self._record(outcome)
        while not self._due and not outcome.over:
            outcome = self._game.step({})
            self._record(outcome)
        return outcome.over

    def _record(self, outcome: Outcome) -> None:
        due, obs, infos, rewards, terminated, truncated, over = outcome
        if not all(map(self._players.__contains__, due)):
            self._game.refuse_unlisted(due)
            raise UsageError(
                f"the agents {[a for a in due if a not in self._players]} appeared, but have no "
                "role. List all that can ever appear in the env's possible_agents, or in roles=."
            )
        self._due.clear()
        for agent, player in self._players.items():
            if player.ended:
                continue
            status = 0
            if (flag := terminated.get(agent)) and conform_flag(flag, f"terminated[{agent!r}]"):
                status = _TERMINATED
            if (flag := truncated.get(agent)) and conform_flag(flag, f"truncated[{agent!r}]"):
                status |= _TRUNCATED
            if status or over:
                status, player.ended = status or _TERMINATED, True
            elif agent in due:
                status = _DUE
                self._due.append(player)
            try:
                if not player.record(status, obs.get(agent), rewards.get(agent, 0.0)):
                    continue
                if info := infos.get(agent):
                    self._infos[player.slot] = encode_info(info)
                else:
                    self._infos.pop(player.slot, None)
            except (TypeError, ValueError) as error:
                raise ValueError(f"agent {agent!r}: {error}") from None


class _Player:
    """One agent: its record, and its part of the world's action."""

    def __init__(self, role: Role, place: int, columns: list[Array], first_action: int) -> None:
        self.agent, self.slot, self._place = role.agents[place], role.slots[place], place
        self._observations, self._actions = (
            Layout(role.observation_space),
            Layout(role.action_space),
        )
        self._first_action = first_action
        status, tally, *targets = (column[place, ...] for column in columns)
        self._status, self._tally = cells(status.reshape(1)), cells(tally)
        self._cells = list(zip(targets, self._observations.leaves, strict=True))
        self.begin_episode()

    def begin_episode(self) -> None:
        self.ended = self._appeared = False
        self._earned = self.total = self._length = 0.0
        self._status[0] = 0
        self._tally[0] = self._tally[1] = self._tally[2] = 0.0

    def act(self, action: Sequence[Any]) -> Any:
        if self._actions.is_one_array:
            return action[self._first_action][self._place]
        parts = zip(self._actions.leaves, action[self._first_action :], strict=False)
        return self._actions.join(
            [
                part[self._place].open() if leaf.pickled else part[self._place]
                for leaf, part in parts
            ]
        )

    def record(self, status: int, obs: Any, reward: Any) -> bool:
        """Return whether this makes a row."""
        self._earned += float(reward) if isinstance(reward, float) else _as_number(reward)
        self._status[0] = status
        if not (status == _DUE or (status and self._appeared)):
            return False
        if obs is not None:
            self._write(obs)
        elif not self._appeared:
            raise ValueError("it is due, but has no observation")
        # A first row has no reward, so what was earned before it waits for the second.
        if self._appeared:
            self.total += self._earned
            self._length += 1
            tally = self._tally
            tally[0], tally[1], tally[2] = self._earned, self.total, self._length
            self._earned = 0.0
        self._appeared = True
        return True

    def _write(self, obs: Any) -> None:
        parts = self._observations.split(obs, "obs")
        for (cell, leaf), part in zip(self._cells, parts, strict=True):
            if type(part) is np.ndarray and part.dtype is leaf.dtype and part.shape == leaf.shape:
                cell[()] = part
            else:
                cell[()] = part if leaf.pickled else conform_observation(leaf, part)


def _as_number(reward: Any) -> float:
    if isinstance(reward, int | np.floating | np.integer):
        return float(reward)
    return conform_reward(reward)


def _signature(roles: Sequence[Role]) -> str:
    def shapes(role: Role) -> str:
        leaves = Layout(role.observation_space).leaves
        return ", ".join(f"{leaf.label('obs')} {leaf.dtype} {leaf.shape}" for leaf in leaves)

    return "; ".join(f"agents {list(role.agents)} with {shapes(role)}" for role in roles)


def _box(shape: tuple[int, ...], dtype: Any) -> spaces.Box:
    return spaces.Box(0, 1, shape, dtype)  # The transport reads only the shape and the dtype.
