"""Which task each episode of `rollouts` gets. No I/O."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stepwell._episodes.arguments import check_tasks
from stepwell._episodes.plan import Task
from stepwell._errors import UsageError
from stepwell._system.signals import pass_on_if_from_handler
from stepwell._values.copies import own_copy
from stepwell._values.spaces import Array

_UNKNOWN = -1  # As a task's id: the episode began before `rollouts` did.
_UNCHANGEABLE = frozenset({type(None), bool, int, float, str})


class Tasks:
    """This base stands for no tasks. `running` has the id of each env's task."""

    running: Array | None = None

    def begin(self, ids: Array) -> list[Task] | None:
        """Return the options for the resets of these envs."""
        return None

    def share(self, ids: Array, episodes: int) -> "Tasks":
        """Return the tasks of these envs alone, for so many further episodes of each."""
        return self

    def catch_up(self, ids: Array, share: "Tasks") -> None:
        """Take over how far a share has come."""


class FromIterator(Tasks):
    """As an env begins an episode, the task of its next one is read. `ahead` has those, by env."""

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
            self.ahead[env], self._ids_ahead[env] = dict(options_of(task, self._read)), self._read
            self._read += 1


class FromSequence(Tasks):
    """`upcoming` is `i + k * stride` for env i's next episode k. The tasks are read when needed."""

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
        return [options_of(self.tasks[place], place) for place in self.advance(ids).tolist()]

    def share(self, ids: Array, episodes: int) -> "FromSequence":
        count, upcoming = self.count, self.upcoming[ids]
        places: Any = range(count)
        if count > episodes * len(ids):
            later = upcoming + self.stride * np.arange(episodes)[:, None]
            places = np.unique(later % count).tolist()
        tasks = {place: dict(options_of(self.tasks[place], place)) for place in places}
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


def options_of(task: Any, place: int) -> Task:
    """An env in this process must not change the task, which is needed again.

    The engine copies only the dict itself, so a task with anything else that can change is copied.
    """
    if type(task) is not dict and not isinstance(task, Mapping):
        raise UsageError(
            f"task {place} must be a dict, which is passed to reset() as its options, "
            f"not {task!r:.80}."
        )
    try:
        is_flat = _UNCHANGEABLE.issuperset(map(type, task.values()))
        return task if is_flat else own_copy(dict(task))
    except Exception as error:
        pass_on_if_from_handler(error)
        raise UsageError(
            f"each reset gets a copy of its task, but task {place} cannot be copied "
            f"({type(error).__name__}: {error}). Keep plain data in a task, and let the env make "
            "such objects from it."
        ) from error
