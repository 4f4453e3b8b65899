"""Gives a player one interface for pools and seats.

An episode is played in a world. On a pool each env is a world, with one row; on a seat a world
has a row for each agent.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepwell._batch import Batch
from stepwell._envs.base import Envs
from stepwell._envs.internals import Outline, SeatInternals, internals
from stepwell._episodes.plan import Start
from stepwell._episodes.tasks import copy_task
from stepwell._errors import EnvError
from stepwell._pool.faults import Fault
from stepwell._values.spaces import Array


class Part(NamedTuple):
    """What one row played of an episode. On a pool that is all of it."""

    env: int
    length: int
    terminated: bool
    truncated: bool
    interrupted: bool  # Whether its last request had no effect, or it never got to move.
    agent: Any
    earned: Any = None  # The reward of an agent whose episode was cut before its first move.


class Setback(NamedTuple):
    """Why an episode did not reach its end."""

    text: str
    blamed: bool  # False if it only shared a worker with the env that failed.
    error: EnvError | None  # None if the pool restarted the env, and raised nothing.
    by_fault: bool = False  # An env or a worker failed, so the next try repeats this one's actions.

    @classmethod
    def of(cls, fault: Fault, blamed: bool, error: EnvError | None) -> "Setback":
        headline = fault.tell(lambda _: "the env")  # The text is the same on any env.
        return cls(f"{headline}\n\n{fault.detail}".rstrip(), blamed, error, by_fault=True)


class Worlds(ABC):
    """The worlds in which a player plays. The default methods suit worlds of one row."""

    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self.takes_seeds = outline.origin.source.takes_seeds
        self.world_of: Sequence[int] = range(outline.num_envs)  # By row.

    def rows_of(self, world: int) -> Sequence[int]:
        return (world,)

    def agent_of(self, row: int) -> Any:
        return None

    @abstractmethod
    def send(self, actions: Any, ids: Array, starts: Mapping[int, Start]) -> None:
        """Step the rows `ids`, if any, and begin an episode in each world of `starts`."""

    @abstractmethod
    def receive(self, least: int | None) -> Batch:
        """Wait for `least` rows, or for all that are in flight."""

    @abstractmethod
    def play_on(self, ids: Array) -> None:
        """Reset envs that are done, though their episodes are not over."""

    @abstractmethod
    def setback(self, world: int, error: EnvError | None) -> Setback:
        """Say why the world's episode broke off."""

    def cut(self, ids: Array, late: Array) -> Array:
        """End the episodes of the rows of the mask `late`. Return all the rows that this stops."""
        return late

    def finished(self, with_ended_rows: Collection[int]) -> Iterable[int]:
        """Return the worlds whose every row has had its last reply."""
        return list(with_ended_rows)

    def settle(self, parts: list[Part]) -> list[Part]:
        """Correct the parts of a finished episode to what the env really played."""
        return parts

    def seed_of(self, world: int, start: Start) -> int | None:
        """Return the seed of the world's reset, which another seat may have chosen."""
        return start.seed if self.takes_seeds else None

    def is_to_be_replayed(self, world: int, interrupted: bool) -> bool:
        return interrupted

    def spoil(self, row: int) -> None:  # noqa: B027
        """Tell whoever shares this row's world that its episode is to be played again."""

    def hit_by(self, error: EnvError) -> set[int]:
        return {self.world_of[row] for row in error.ids}


class DrivenWorlds(Worlds):
    """Worlds that the caller plays through a view of its own."""

    def __init__(self, envs: Envs) -> None:
        self.envs, self.internals = envs, internals(envs)
        super().__init__(self.internals)

    def receive(self, least: int | None) -> Batch:
        return self.envs.recv() if least is None else self.internals.recv_at_least(least)

    def receive_unless(self, until: Callable[[], bool]) -> Batch:
        return self.internals.recv_unless(until)

    def play_on(self, ids: Array) -> None:
        self.envs.async_reset(ids)

    def setback(self, world: int, error: EnvError | None) -> Setback:
        return Setback.of(*self.internals.fault_of(world), error)


class PoolWorlds(DrivenWorlds):
    def __init__(self, view: Envs) -> None:
        super().__init__(view)
        self._flags = np.arange(2 * view.num_envs) >= view.num_envs  # Each mask is a slice of this.

    def send(self, actions: Any, ids: Array, starts: Mapping[int, Start]) -> None:
        if not starts:
            if len(ids):
                self.envs.send(actions, ids)
            return
        seeds: Any = [start.seed for start in starts.values()] if self.takes_seeds else None
        options = _options(starts.values())
        if len(ids):
            middle = self.envs.num_envs
            resetting = self._flags[middle - len(ids) : middle + len(starts)]
            rows = np.concatenate((ids, list(starts)))
            self.internals.base.send_or_reset(rows, actions, resetting, seeds, options)
        else:
            self.envs.async_reset(list(starts), seed=seeds, options=options)


class SeatWorlds(DrivenWorlds):
    def __init__(self, view: Envs, seat: SeatInternals) -> None:
        super().__init__(view)
        self._seat = seat
        seat.begin_collecting()
        self.world_of = [world for world, _ in seat.agents]
        self._worlds = np.array(self.world_of)
        self._rows: dict[int, list[int]] = {}
        for row, world in enumerate(self.world_of):
            self._rows.setdefault(world, []).append(row)

    def rows_of(self, world: int) -> Sequence[int]:
        return self._rows[world]

    def agent_of(self, row: int) -> Any:
        return self._seat.agents[row][1]

    def send(self, actions: Any, ids: Array, starts: Mapping[int, Start]) -> None:
        if len(ids):
            self.envs.send(actions, ids)
        if starts:
            by_row = {row: start for world, start in starts.items() for row in self._rows[world]}
            seeds = [start.seed for start in by_row.values()]
            self.envs.async_reset(list(by_row), seed=seeds, options=_options(by_row.values()))

    def cut(self, ids: Array, late: Array) -> Array:
        # A world cannot go on without the agent that has had its steps, so it ends for all.
        worlds = self._worlds[ids]
        for world in np.unique(worlds[late]).tolist():
            self._seat.quit(world)
        return np.isin(worlds, worlds[late])

    def finished(self, with_ended_rows: Collection[int]) -> Iterable[int]:
        return self._seat.finished_worlds()

    def settle(self, parts: list[Part]) -> list[Part]:
        return [self._as_cut(part) if part.interrupted else part for part in parts]

    def _as_cut(self, part: Part) -> Part:
        """Ask the seat for the totals, since a cut may drop an action or an unreported reward."""
        total, length = self._seat.totals_at_cut(part.env)
        return part._replace(length=length, earned=total if not length and np.any(total) else None)

    def seed_of(self, world: int, start: Start) -> int | None:
        return self._seat.seed_of(world)

    def is_to_be_replayed(self, world: int, interrupted: bool) -> bool:
        # An episode that another collector's `max_episode_steps` has cut stands as truncated.
        return self._seat.spoiled(world) is not None

    def setback(self, world: int, error: EnvError | None) -> Setback:
        spoiled = self._seat.spoiled(world)
        if spoiled is None or spoiled.by == "fault":
            return super().setback(world, error)
        if spoiled.by == "failure":
            text = f"the seat {spoiled.role!r} gave the episode up as failed"
            return Setback(text, True, EnvError(text, self._rows[world]))
        if spoiled.by == "reset":
            return Setback(f"the seat {spoiled.role!r} reset the world in mid-episode", True, None)
        return Setback("the seats agreed to play it again", False, None)

    def spoil(self, row: int) -> None:
        self._seat.spoil(self.world_of[row])

    def hit_by(self, error: EnvError) -> set[int]:
        # A world that died after it had answered fails only at its next step, for all seats.
        return {world for world in super().hit_by(error) if self._seat.has_failed(world)}


def own_view(envs: Envs, *, autoreset: bool) -> Envs:
    """Return a view for a collector. Its errors do not tell the user to reset envs."""
    view = envs.view(autoreset=autoreset)
    internals(view).set_advice("")
    return view


def worlds_of(envs: Envs) -> DrivenWorlds:
    own = own_view(envs, autoreset=False)
    return SeatWorlds(own, seat) if (seat := internals(own).seat) else PoolWorlds(own)


def _options(starts: Collection[Start]) -> list[Any] | None:
    return None if next(iter(starts)).task is None else [options_of(start) for start in starts]


def options_of(start: Start) -> dict[str, Any] | None:
    """Return a copy of the episode's task, since an env in this process may change its options."""
    return None if start.task is None else copy_task(start.task, start.number, "that of episode {}")
