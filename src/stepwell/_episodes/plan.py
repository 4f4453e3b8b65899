"""The group, seed and task of each episode of a run. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepwell._seeding import derive_seed, spread_seed

Task: TypeAlias = Mapping[str, Any]
Seeds: TypeAlias = int | np.integer[Any] | Sequence[int] | NDArray[np.integer[Any]] | None


class Start(NamedTuple):
    """How one episode begins. `number` is its index, and `member` its place in its group."""

    number: int
    group: int
    member: int
    seed: int
    task: Task | None

    @property
    def action_seed(self) -> int:
        """For random actions, which differ within a group."""
        return derive_seed(self.seed, f"member {self.member}") if self.member else self.seed


@dataclass(frozen=True)
class Plan:
    """`seed` is that of the whole run, or a list with one per group."""

    seed: int | Sequence[int]
    group_size: int = 1
    tasks: Sequence[Task] | None = None

    def start_of(self, index: int) -> Start:
        group, member = divmod(index, self.group_size)
        return Start(index, group, member, self.seed_of(index), self.task_of(index))

    def group_of(self, index: int) -> int:
        return index // self.group_size

    def seed_of(self, index: int) -> int:
        group = self.group_of(index)
        if isinstance(self.seed, int):
            return spread_seed(self.seed, [group])[0]
        return self.seed[group]

    def task_of(self, index: int) -> Task | None:
        return None if self.tasks is None else self.tasks[self.group_of(index) % len(self.tasks)]
