"""The group, seed and task of each episode of a run. No I/O."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stepwell._episodes.tasks import NOT_YET, NotYet, Task, TaskStream
from stepwell._seeding import derive_seed, seed_of_group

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
        """The seed of random actions, which differs between the members of a group."""
        return derive_seed(self.seed, f"member {self.member}") if self.member else self.seed


@dataclass(frozen=True)
class Plan:
    """Says how each episode begins. `seed` is that of the run, or a list with one per group."""

    seed: int | Sequence[int]
    group_size: int = 1
    tasks: Sequence[Task] | TaskStream | None = None

    def starts(self, indices: Iterable[int]) -> Iterator[Start | NotYet]:
        """Yield how each of these episodes begins, for as long as there are tasks."""
        for index in indices:
            group, member = divmod(index, self.group_size)
            if isinstance(self.tasks, TaskStream):
                while (task := self.tasks.take(group)) is NOT_YET:
                    yield NOT_YET
                if task is None:
                    return
            else:
                task = self.peek_task(group)
            yield Start(index, group, member, seed_of_group(self.seed, group), task)

    def group_of(self, index: int) -> int:
        return index // self.group_size

    def peek_task(self, group: int) -> Task | None:
        if isinstance(self.tasks, TaskStream):
            return self.tasks.peek(group)
        return None if self.tasks is None else self.tasks[group % len(self.tasks)]
