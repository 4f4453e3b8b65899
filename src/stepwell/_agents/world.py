"""A multi-agent env as one Gymnasium env, so that an ordinary pool can run it. Lives in a worker.

Its observation is the bytes of every agent's record, and then any pickled leaves. Its action is
the roles' action leaves, each with an axis for the agents. Its info holds theirs, encoded, by slot.
An agent's record is its latest row: it changes when the agent is due, ends, or is paid after that.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from stepwell._agents.cast import Casting, Role
from stepwell._agents.records import OWED, Records, Status, lay_out
from stepwell._errors import UsageError
from stepwell._sources.game import Agent, Game, Turn
from stepwell._sources.multi_agent import as_game
from stepwell._sources.proxy import Proxy
from stepwell._transport.board import cells
from stepwell._values.records import decode_info, encode_info
from stepwell._values.spaces import (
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
_UNMOVED, _PAID_LATE = int(Status.UNMOVED), int(Status.PAID_LATE)
_MOST_IDLE_STEPS = 100_000
_NUMBERS = (float, int, np.floating, np.integer)


def build_world(
    factory: Callable[[], Any], wrappers: Sequence[Callable[[Any], Any]], casting: Casting
) -> "World":
    env = factory()
    for wrapper in wrappers:
        env = wrapper(env)
    game = as_game(env, sum(map(len, casting.roles.values())) if casting.roles else None)
    return World(game, casting.cast(game))


class World(Proxy):
    _stored = ("_real", "_agents")

    def __init__(self, game: Game, roles: Sequence[Role]) -> None:
        super().__init__(game.env)
        self._game, self._has_state = game, roles[0].state_space is not None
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
                self._players[agent] = _Player(role, own, place, columns, first_action)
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
        self._identity = f"a world of {_signature(roles)}"

    @property
    def real_env(self) -> Any:
        return self._game.real_env

    @property
    def _agents(self) -> dict[str, Any]:
        """Return all that a snapshot needs besides the env. The keys are stored."""
        data, *objects = self._obs.values()
        return {
            "records": data,
            "objects": objects,
            "infos": {slot: decode_info(info) for slot, info in self._infos.items()},
            "due": [player.agent for player in self._due],
            "players": [player.save() for player in self._players.values()],
            "game": self._game.save(),
        }

    @_agents.setter
    def _agents(self, saved: dict[str, Any]) -> None:
        for own, kept in zip(
            self._obs.values(), [saved["records"], *saved["objects"]], strict=True
        ):
            own[...] = kept
        self._infos = {slot: encode_info(info) for slot, info in saved["infos"].items()}
        self._due = [self._players[agent] for agent in saved["due"]]
        for player, kept in zip(self._players.values(), saved["players"], strict=True):
            player.load(kept)
        self._game.load(self._real, saved["game"])

    def get_wrapper_attr(self, name: str) -> Any:
        is_ours_only = name in ("observation_space", "action_space", "metadata")
        return getattr(self._real, name) if is_ours_only else super().get_wrapper_attr(name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if is_set := super().set_wrapper_attr(name, value, force=force):
            self._game.note_setting(name)
        return is_set

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[Any, Any]]:
        for player in self._players.values():
            player.begin_episode()
        self._infos.clear()
        over, info = self._play_on(self._game.reset(seed, options))
        if over:
            raise ValueError("the episode ended before any agent could act")
        return self._obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[Any, Any]]:
        actions = {player.agent: player.act(action) for player in self._due}
        over, info = self._play_on(self._game.step(actions))
        # A world has no reward of its own, but this one gets the pool's warning.
        has_nan = over and any(np.isnan(p.total + p.earned).any() for p in self._players.values())
        return self._obs, math.nan if has_nan else 0.0, over, False, info

    def _play_on(self, turn: Turn) -> tuple[bool, dict[Any, Any]]:
        """Step with no actions while nobody is due. Return whether it is over, and the info."""
        owed, idle_steps = self._record(turn, is_further=False), 0
        while not self._due and not turn.over:
            if (idle_steps := idle_steps + 1) > _MOST_IDLE_STEPS:
                raise ValueError(
                    f"no agent has been due for {_MOST_IDLE_STEPS:,} steps, but the episode is "
                    "not over. Have the env set '__all__' when it is."
                )
            turn = self._game.step({})
            owed = self._record(turn, is_further=True)
        return turn.over, {**self._infos, OWED: owed} if owed else self._infos

    def _record(self, turn: Turn, *, is_further: bool) -> dict[int, Any]:
        """Write the agents' records. Return, by slot, what they have earned that is in no row."""
        due, obs, infos, rewards, terminated, truncated, over, pending = turn
        if not all(map(self._players.__contains__, due)):
            self._game.refuse_unlisted(due)
            raise UsageError(
                f"the agents {[a for a in due if a not in self._players]} appeared, but have no "
                "role. List all that can ever appear in the env's possible_agents, or in roles=."
            )
        self._due.clear()
        state, owed = self._real.state() if self._has_state else None, dict[int, Any]()
        for agent, player in self._players.items():
            status = 0
            if (flag := terminated.get(agent)) and conform_flag(flag, f"terminated[{agent!r}]"):
                status = _TERMINATED
            if (flag := truncated.get(agent)) and conform_flag(flag, f"truncated[{agent!r}]"):
                status |= _TRUNCATED
            if status or over:
                status = status or _TERMINATED
            elif agent in due:
                status = _DUE
                self._due.append(player)
            try:
                if player.ended and status != _DUE:
                    player.pay_late(rewards.get(agent, 0.0), is_further)
                    continue
                if player.record(status, obs.get(agent), rewards.get(agent, 0.0), state):
                    if info := infos.get(agent):
                        self._infos[player.slot] = encode_info(info)
                    else:
                        self._infos.pop(player.slot, None)
                if status <= _DUE and (player.is_owed or (not status and agent in pending)):
                    owed |= player.owed(0.0 if status else pending.get(agent, 0.0))
            except (TypeError, ValueError) as error:
                raise ValueError(f"agent {agent!r}: {error}") from None
        return owed


class _Player:
    """One agent: its record, what it has earned, and its part of the world's action."""

    def __init__(
        self, role: Role, records: Records, place: int, columns: list[Array], first_action: int
    ) -> None:
        self.agent, self.slot, self._place = role.agents[place], role.slots[place], place
        self._actions, self._first_action = Layout(role.action_space), first_action
        self._reward_shape = role.reward_shape
        status, tally, *targets = (column[place, ...] for column in columns)
        self._status = cells(status.reshape(1))
        self._tally = tally if role.reward_shape else cells(tally)
        count, states = len(records.layout.leaves), records.state_layout
        self._obs = _Cells("obs", records.layout, targets[:count])
        self._state = states and _Cells("state", states, targets[count:])
        self.begin_episode()

    def begin_episode(self) -> None:
        self.ended = self._has_moved = self.is_owed = False
        self.earned = self.total = self._length = 0.0
        self._status[0] = 0
        self._tally[0] = self._tally[1] = self._tally[2] = 0.0

    def save(self) -> tuple[Any, ...]:
        return self.ended, self._has_moved, self.earned, self.total, self._length

    def load(self, saved: tuple[Any, ...]) -> None:
        self.ended, self._has_moved, self.earned, self.total, self._length = saved
        self.is_owed = bool(np.any(self.earned))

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

    def record(self, status: int, obs: Any, reward: Any, state: Any) -> bool:
        """Take in a step, and return whether it makes a row."""
        self._earn(reward)
        self.ended = status > _DUE
        if not self._has_moved and status != _DUE:
            was_in_it = self._status[0] & _UNMOVED
            self._status[0] = status
            if not (was_in_it or self.is_owed or (status and obs is not None)):
                return False
            self._join(obs, state)
            self._write_tally()
            return True
        self._status[0] = status
        if not status:
            return False
        if obs is not None:
            self._obs.write(obs)
        elif not self._has_moved:
            raise ValueError("it is due, but has no observation")
        if self._state:
            self._state.write(state)
        if self.ended:
            self._write_tally()
        elif self._has_moved:
            self.total += self.earned
            self._length += 1
            tally = self._tally
            tally[0], tally[1], tally[2] = self.earned, self.total, self._length
            self.earned, self.is_owed = 0.0, False
        else:  # A first row has no reward, so what was earned before it waits for the second.
            self._tally[0] = self._tally[1] = 0.0
            self._has_moved = True
        return True

    def pay_late(self, reward: Any, is_further: bool) -> None:
        """Add to its last row. `is_further` if this is not the first step of the request."""
        if not is_further:
            self._status[0] &= ~_PAID_LATE
        if self._earn(reward):
            self._status[0] |= _PAID_LATE
            if not (self._has_moved or self._status[0] & _UNMOVED):
                self._join(None, None)
            self._write_tally()

    def owed(self, pending: Any) -> dict[int, Any]:
        """Return, under its slot, what it would get if the episode were cut now."""
        amount = self.earned + self._as_reward(pending)
        if not (amount.any() if isinstance(amount, np.ndarray) else amount):
            return {}
        if not (self._has_moved or self._status[0] & _UNMOVED):
            self._join(None, None)
        return {self.slot: amount}

    def _earn(self, reward: Any) -> bool:
        """Return whether it is more than nothing."""
        is_paid: object
        if isinstance(reward, float) and not self._reward_shape:
            reward = float(reward)
            is_paid = reward != 0.0
        else:
            reward = self._as_reward(reward)
            is_paid = bool(reward.any() if isinstance(reward, np.ndarray) else reward)
        if not is_paid:
            return False
        self.earned, self.is_owed = self.earned + reward, True
        return True

    def _as_reward(self, reward: Any) -> Any:
        # A plain 0 stands for no reward in any shape: PettingZoo's turns begin with it.
        is_plain = isinstance(reward, _NUMBERS) and not (self._reward_shape and reward)
        return float(reward) if is_plain else _as_floats(reward, self._reward_shape)

    def _join(self, obs: Any, state: Any) -> None:
        """Note that it takes part without a move. Nothing of an earlier episode may show."""
        self._status[0] |= _UNMOVED
        self._obs.write_or_clear(obs)
        if self._state:
            self._state.write_or_clear(state)

    def _write_tally(self) -> None:
        """Write a last row. The totals stay open, since the env may pay it more or revive it."""
        tally, length = self._tally, self._length + self._has_moved
        tally[0], tally[1], tally[2] = self.earned, self.total + self.earned, length


class _Cells:
    """Where the leaves of an observation, or of a state, lie in a record."""

    def __init__(self, name: str, layout: Layout, cells: Sequence[Array]) -> None:
        self._name, self._layout = name, layout
        self._cells = list(zip(cells, layout.leaves, strict=True))

    def write_or_clear(self, value: Any) -> None:
        if value is not None:
            self.write(value)
            return
        for cell, leaf in self._cells:
            cell[()] = None if leaf.pickled else 0

    def write(self, value: Any) -> None:
        parts = self._layout.split(value, self._name)
        for (cell, leaf), part in zip(self._cells, parts, strict=True):
            if type(part) is np.ndarray and part.dtype is leaf.dtype and part.shape == leaf.shape:
                cell[()] = part
            else:
                cell[()] = part if leaf.pickled else conform_observation(leaf, part, self._name)


def _as_floats(reward: Any, shape: tuple[int, ...]) -> Any:
    """Convert to float64, or the sums would be rounded as the env's rewards are."""
    return np.float64(conform_reward(reward, shape))


def _signature(roles: Sequence[Role]) -> str:
    def shapes(role: Role) -> str:
        parts = {"obs": role.observation_space, "state": role.state_space}
        return ", ".join(
            f"{leaf.label(name)} {leaf.dtype} {leaf.shape}"
            for name, space in parts.items()
            if space is not None
            for leaf in Layout(space).leaves
        )

    return "; ".join(f"agents {list(role.agents)} with {shapes(role)}" for role in roles)


def _box(shape: tuple[int, ...], dtype: Any) -> spaces.Box:
    return spaces.Box(0, 1, shape, dtype)  # The transport reads only the shape and the dtype.
