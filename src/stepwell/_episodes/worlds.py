"""What differs between a pool and a seat, for one who plays episodes on them.

An episode is played in a world. On a pool each env is a world, with one row; on a seat a world
has a row for each agent.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepwell._agents.seat import Seat
from stepwell._batch import Batch
from stepwell._episodes.plan import Start
from stepwell._errors import EnvError
from stepwell._pool.envs import Envs
from stepwell._pool.view import View
from stepwell._transport.spaces import Array


class Setback(NamedTuple):
    """Why an episode did not reach its end."""

    text: str
    blamed: bool  # False if it only shared a worker with the env that failed.
    error: EnvError | None  # None if the pool restarted the env, and raised nothing.


class Worlds(ABC):
    """The defaults are for worlds of one row."""

    def __init__(self, envs: Envs) -> None:
        self.envs = envs
        self.takes_seeds = envs._origin.source.takes_seeds
        self.world_of: Sequence[int] = range(envs.num_envs)  # By row.

    def rows_of(self, world: int) -> Sequence[int]:
        return (world,)

    def agent_of(self, row: int) -> Any:
        return None

    def receive(self, least: int | None) -> Batch:
        return self.envs.recv(least)

    @abstractmethod
    def send(self, actions: Any, ids: Array, starts: Mapping[int, Start]) -> None:
        """Step the rows `ids`, if any, and begin an episode in each world of `starts`."""

    def cut(self, ids: Array, late: Array) -> Array:
        """End the episodes of the rows of the mask `late`. Return all the rows that this stops."""
        return late

    def finished(self, with_ended_rows: Collection[int]) -> Iterable[int]:
        """The worlds whose every row has had its last reply."""
        return list(with_ended_rows)

    def seed_of(self, world: int, start: Start) -> int | None:
        """What the world was really reset with."""
        return start.seed if self.takes_seeds else None

    def is_to_be_replayed(self, world: int, interrupted: bool) -> bool:
        return interrupted

    def setback(self, world: int, error: EnvError | None) -> Setback:
        return Setback(str(error or "it was interrupted"), True, error)


class PoolWorlds(Worlds):
    envs: View

    def send(self, actions: Any, ids: Array, starts: Mapping[int, Start]) -> None:
        if not starts:
            if len(ids):
                self.envs.send(actions, ids)
            return
        worlds = sorted(starts)
        seeds = [starts[world].seed for world in worlds] if self.takes_seeds else None
        if starts[worlds[0]].task is not None:
            self.send(actions, ids, {})
            for world in worlds:
                seed = [self.seed_of(world, starts[world])]
                self.envs.async_reset([world], seed=seed, options=options_of(starts[world]))
        elif not len(ids):
            self.envs.async_reset(worlds, seed=seeds)
        else:
            resetting = np.zeros(self.envs.num_envs, np.bool_)
            resetting[worlds] = True
            asked = resetting.copy()
            asked[ids] = True
            (rows,) = asked.nonzero()
            self.envs._send_or_reset(rows, actions, resetting[rows], seeds)


class SeatWorlds(Worlds):
    envs: Seat

    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        self.world_of = [world for world, _ in seat.agents]
        self._worlds = np.array(self.world_of)
        self._rows: dict[int, list[int]] = {}
        for row, world in enumerate(self.world_of):
            self._rows.setdefault(world, []).append(row)

    def rows_of(self, world: int) -> Sequence[int]:
        return self._rows[world]

    def agent_of(self, row: int) -> Any:
        return self.envs.agents[row][1]

    def send(self, actions: Any, ids: Array, starts: Mapping[int, Start]) -> None:
        if len(ids):
            self.envs.send(actions, ids)
        for world, start in starts.items():
            rows = self._rows[world]
            self.envs.async_reset(rows, seed=[start.seed] * len(rows), options=options_of(start))

    def cut(self, ids: Array, late: Array) -> Array:
        # A world cannot go on without the agent that has had its steps, so it ends for all.
        worlds = self._worlds[ids]
        for world in np.unique(worlds[late]).tolist():
            self.envs._quit(world)
        return np.isin(worlds, worlds[late])

    def finished(self, with_ended_rows: Collection[int]) -> Iterable[int]:
        return self.envs._finished_worlds()

    def seed_of(self, world: int, start: Start) -> int | None:
        return self.envs._latest_episode(world)[0]  # That of another seat may have won.

    def is_to_be_replayed(self, world: int, interrupted: bool) -> bool:
        # Any other interrupted episode stands as truncated: some seat has gone on to its next.
        return self.envs._latest_episode(world)[1]


def worlds_of(envs: Envs) -> Worlds:
    own = envs.view(autoreset=False)._advising("")  # No advice: an error ends the run, or is kept.
    return SeatWorlds(own) if isinstance(own, Seat) else PoolWorlds(own)


def options_of(start: Start) -> dict[str, Any] | None:
    """A copy, since an env in this process may change it, and the task is needed again."""
    return None if start.task is None else copy.deepcopy(dict(start.task))
