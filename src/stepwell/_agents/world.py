"""A multi-agent env as one Gymnasium env, so that an ordinary pool can run it. Lives in a worker.

Its observation is a flat tuple: each agent's status, each agent's tally, and then every leaf of
every role with an axis for the role's agents. Its action is the roles' action leaves likewise.
An agent's part changes only when the agent is due or ends, so it is always that agent's latest row.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntFlag
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from stepwell._agents.cast import Casting, Role
from stepwell._errors import UsageError
from stepwell._sources.game import Agent, Game, Outcome
from stepwell._sources.multi_agent import as_game
from stepwell._sources.proxy import Proxy
from stepwell._transport.spaces import Array, Layout, Leaf, ObjectSpace, conform_observation

# The entries of a world's metadata.
ROLES, OWN_METADATA, NEEDS_ISOLATION = "roles", "own metadata", "needs isolation"


class Status(IntFlag):
    DUE = 1
    TERMINATED = 2
    TRUNCATED = 4
    ENDED = TERMINATED | TRUNCATED


_DUE, _TERMINATED, _TRUNCATED = int(Status.DUE), int(Status.TERMINATED), int(Status.TRUNCATED)


def build_world(
    factory: Callable[[], Any], wrappers: Sequence[Callable[[Any], Any]], casting: Casting
) -> "World":
    env = factory()
    for wrapper in wrappers:
        env = wrapper(env)
    game = as_game(env)
    return World(game, casting.cast(game))


@dataclass(slots=True)
class _Player:
    slot: int
    place: int  # Within its role.
    observations: Layout
    columns: list[Array]  # Its role's observations.
    actions: Layout
    action_leaves: slice  # Its role's part of the world's action.
    appeared: bool = False
    ended: bool = False
    earned: float = 0.0  # Since its latest row.
    # The reward of its latest row, and its episode's return and length.
    tally: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])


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
        self._columns: list[Array] = []
        self._due: list[Agent] = []
        self._infos: dict[Agent, Any] = {}

        observed: list[Space[Any]] = []
        acted: list[Space[Any]] = []
        for role in roles:
            count = len(role.agents)
            seen, done = Layout(role.observation_space), Layout(role.action_space)
            columns = [np.zeros((count, *leaf.shape), leaf.dtype) for leaf in seen.leaves]
            part = slice(len(acted), len(acted) + len(done.leaves))
            for place, agent in enumerate(role.agents):
                self._players[agent] = _Player(role.slots[place], place, seen, columns, done, part)
            self._columns += columns
            observed += [_stacked(leaf, count) for leaf in seen.leaves]
            acted += [_stacked(leaf, count) for leaf in done.leaves]
        self._status = np.zeros(len(self._players), np.uint8)
        self._tallies = np.zeros((len(self._players), 3))
        own = [_box(array.shape, array.dtype) for array in (self._status, self._tallies)]
        self.observation_space = spaces.Tuple([*own, *observed])
        self.action_space = spaces.Tuple(acted)

    @property
    def uses_global_rng(self) -> bool:
        return bool(getattr(self._real, "uses_global_rng", self._game.uses_global_rng))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[Any, Any]]:
        for player in self._players.values():
            player.appeared = player.ended = False
            player.earned, player.tally = 0.0, [0.0, 0.0, 0.0]
        self._status[:] = self._tallies[:] = 0
        self._infos = {}
        if self._play_on(self._game.reset(seed, options)):
            raise ValueError("the episode ended before any agent could act")
        return (self._status, self._tallies, *self._columns), self._infos

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[Any, Any]]:
        actions = {}
        for agent in self._due:
            player = self._players[agent]
            parts = [column[player.place] for column in action[player.action_leaves]]
            if player.actions.has_pickled:
                pairs = zip(player.actions.leaves, parts, strict=True)
                parts = [part.open() if leaf.pickled else part for leaf, part in pairs]
            actions[agent] = player.actions.join(parts)
            self._status[player.slot] = 0
        over = self._play_on(self._game.step(actions))
        return (self._status, self._tallies, *self._columns), 0.0, over, False, self._infos

    def _play_on(self, outcome: Outcome) -> bool:
        """Step with no actions while nobody is due. Return whether the episode is over."""
        self._record(outcome)
        while not self._due and not outcome.over:
            outcome = self._game.step({})
            self._record(outcome)
        return outcome.over

    def _record(self, outcome: Outcome) -> None:
        players, due = self._players, outcome.due
        if strangers := [agent for agent in due if agent not in players]:
            raise UsageError(
                f"the agents {strangers} appeared, but have no role. List every agent that can "
                "ever appear in the env's possible_agents, or in roles=."
            )
        self._due = []
        for agent, player in players.items():
            if player.ended:
                continue
            status = _TERMINATED if outcome.terminated.get(agent) else 0
            if outcome.truncated.get(agent):
                status |= _TRUNCATED
            if not status and outcome.over:
                status = _TERMINATED
            try:
                player.earned += _as_number(outcome.rewards.get(agent, 0.0))
                if status:
                    player.ended = True
                    self._status[player.slot] = status
                    if player.appeared:
                        self._write_row(agent, player, outcome)
                elif agent in due:
                    self._due.append(agent)
                    self._status[player.slot] = _DUE
                    self._write_row(agent, player, outcome)
            except (TypeError, ValueError) as error:
                raise ValueError(f"agent {agent!r}: {error}") from None

    def _write_row(self, agent: Agent, player: _Player, outcome: Outcome) -> None:
        if (obs := outcome.obs.get(agent)) is not None:
            parts = player.observations.split(obs, "obs")
            leaves = player.observations.leaves
            for column, leaf, part in zip(player.columns, leaves, parts, strict=True):
                column[player.place] = part if leaf.pickled else conform_observation(leaf, part)
        elif not player.appeared:
            raise ValueError("it is due, but has no observation")
        if info := outcome.infos.get(agent):
            if not isinstance(info, Mapping):
                raise TypeError(f"info must be a dict, not {info!r:.80}")
            self._infos[agent] = dict(info)
        else:
            self._infos.pop(agent, None)
        # A first row has no reward, so what was earned before it waits for the second.
        if player.appeared:
            _, total, length = player.tally
            player.tally = [player.earned, total + player.earned, length + 1]
            self._tallies[player.slot], player.earned = player.tally, 0.0
        player.appeared = True

    def get_wrapper_attr(self, name: str) -> Any:
        is_ours_only = name in ("observation_space", "action_space", "metadata")
        return getattr(self._real, name) if is_ours_only else super().get_wrapper_attr(name)


def _as_number(reward: Any) -> float:
    if isinstance(reward, float | int):
        return reward
    if np.size(reward) != 1 or np.asarray(reward).dtype.kind not in "biuf":
        raise TypeError(f"the reward must be one number, not {reward!r:.80}")
    return float(np.asarray(reward).item())


def _stacked(leaf: Leaf, count: int) -> Space[Any]:
    return ObjectSpace() if leaf.pickled else _box((count, *leaf.shape), leaf.dtype)


def _box(shape: tuple[int, ...], dtype: Any) -> spaces.Box:
    return spaces.Box(0, 1, shape, dtype)  # The transport reads only the shape and the dtype.
