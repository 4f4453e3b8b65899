"""The group, seed and task of each episode of a run. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from stepwell._seeding import derive_seed, spread_seed

Task: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Plan:
    """`seed` is that of the whole run, or a list with one per group."""

    seed: int | Sequence[int]
    group_size: int = 1
    tasks: Sequence[Task] | None = None

    def group_of(self, index: int) -> int:
        return index // self.group_size

    def seed_of(self, index: int) -> int:
        """For the episode's reset."""
        group = self.group_of(index)
        return (
            spread_seed(self.seed, [group])[0] if isinstance(self.seed, int) else self.seed[group]
        )

    def action_seed_of(self, index: int) -> int:
        """For the episode's random actions, which differ within a group."""
        seed, member = self.seed_of(index), index % self.group_size
        return derive_seed(seed, f"member {member}") if member else seed

    def task_of(self, index: int) -> Task | None:
        return None if self.tasks is None else self.tasks[self.group_of(index) % len(self.tasks)]
