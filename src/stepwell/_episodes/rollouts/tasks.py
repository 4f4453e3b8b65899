"""Which task each episode of `rollouts` gets. No I/O."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from stepwell._episodes.arguments import check_tasks
from stepwell._episodes.tasks import Task, check_task, copy_task
from stepwell._errors import UsageError
from stepwell._values.spaces import Array

_UNKNOWN = -1  # As a task's id: the episode began before `rollouts` did.


class Tasks:
    """Hands out no tasks. In the subclasses, `running` has the id of each env's present task."""

    running: Array | None = None

    def begin(self, ids: Array) -> list[Task] | None:
        """Return the options for the resets of these envs."""
        return None

    def share(self, ids: Array, episodes: int) -> "Tasks":
        """Return the tasks of these envs alone, for so many further episodes of each."""
        return self

    def catch_up(self, ids: Array, share: "Tasks") -> None:
        """Note the tasks that these envs have begun in their worker, which was given `share`."""


class FromIterator(Tasks):
    """Reads an env's next task as the env begins an episode, and keeps it in `ahead`."""

    running: Array

    def __init__(self, tasks: Iterator[Task], num_envs: int) -> None:
        self.running = np.full(num_envs, _UNKNOWN)
        self.ahead: dict[int, Task] = {}
        self._ids_ahead = [_UNKNOWN] * num_envs
        self._tasks, self._read = tasks, 0

    def begin(self, ids: Array) -> list[Task]:
        envs = ids.tolist()
        self.read_ahead(envs)
        if not all(map(self.ahead.__contains__, envs)):
            raise UsageError(
                f"tasks has ended after {self._read}, but rollouts go on without end. "
                "Pass a list, which is gone through in a cycle, or an endless iterator."
            )
        options = [self.ahead[env] for env in envs]
        self.advance(envs)
        return options

    def advance(self, envs: Sequence[int]) -> None:
        """Note that these envs begin the tasks that were read for them, and read their next."""
        for env in envs:
            self.running[env] = self._ids_ahead[env]
            del self.ahead[env]
        self._read_for(envs)

    def read_ahead(self, envs: Iterable[int]) -> None:
        """Read a task for each of these envs that has none, for as long as there are any."""
        self._read_for([env for env in envs if env not in self.ahead])

    def _read_for(self, envs: Sequence[int]) -> None:
        for env, task in zip(envs, self._tasks, strict=False):
            # It is copied at once, since a generator may fill the same dict again.
            self.ahead[env] = copy_task(check_task(task, self._read), self._read)
            self._ids_ahead[env] = self._read
            self._read += 1


class FromSequence(Tasks):
    """Reads each task when it is needed. `upcoming` is `i + k * stride` for env i's episode k."""

    running: Array

    def __init__(self, tasks: "Sequence[Task] | _Excerpt", upcoming: Array, stride: int) -> None:
        self.tasks, self.upcoming, self.stride = tasks, upcoming, stride
        self.running = np.full(len(upcoming), _UNKNOWN)

    @property
    def count(self) -> int:
        if not (count := len(self.tasks)):
            raise UsageError("tasks has become empty. Leave at least one dict in it.")
        return count

    def advance(self, ids: Array) -> Array:
        """Note that these envs begin an episode, and return their tasks' ids."""
        upcoming = self.upcoming[ids]
        self.upcoming[ids] = upcoming + self.stride
        self.running[ids] = places = upcoming % self.count
        return places

    def begin(self, ids: Array) -> list[Task]:
        return [self.copy_of(place) for place in self.advance(ids).tolist()]

    def copy_of(self, place: int) -> Task:
        """Return a copy of a task. It is checked again, since the user may change the list."""
        return copy_task(check_task(self.tasks[place], place), place)

    def share(self, ids: Array, episodes: int) -> "FromSequence":
        count, upcoming = self.count, self.upcoming[ids]
        places: Any = range(count)
        if count > episodes * len(ids):
            later = upcoming + self.stride * np.arange(episodes)[:, None]
            places = np.unique(later % count).tolist()
        tasks = {place: self.copy_of(place) for place in places}
        share = FromSequence(_Excerpt(tasks, count), upcoming, self.stride)
        share.running = self.running[ids]
        return share

    def catch_up(self, ids: Array, share: Tasks) -> None:
        assert isinstance(share, FromSequence)
        self.upcoming[ids], self.running[ids] = share.upcoming, share.running


class _Excerpt:
    """Some entries of a sequence, at their places."""

    def __init__(self, tasks: dict[int, Any], count: int) -> None:
        self._tasks, self._count = tasks, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, place: int) -> Any:
        return self._tasks[place]


def tasks_of(tasks: Any, num_envs: int) -> Tasks:
    """Check the argument of `rollouts`."""
    if tasks is None:
        return Tasks()
    if isinstance(tasks, Iterator):
        return FromIterator(tasks, num_envs)
    return FromSequence(check_tasks(tasks), np.arange(num_envs), num_envs)
