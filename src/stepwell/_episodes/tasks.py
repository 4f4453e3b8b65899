"""Checks and copies tasks, and reads those of an iterator as their episodes begin."""

import copy
import enum
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

from stepwell._errors import UsageError
from stepwell._system.signals import pass_on_if_from_handler

Task: TypeAlias = Mapping[str, Any]


class _Waiting(enum.Enum):
    NOT_YET = enum.auto()


NotYet: TypeAlias = Literal[_Waiting.NOT_YET]
NOT_YET: NotYet = _Waiting.NOT_YET  # An async iterator has not given its next task yet.
NO_TASKS = "tasks is empty. Pass at least one dict, or None."
_END = object()
_UNCHANGEABLE = frozenset({type(None), bool, int, float, str})


class TaskStream:
    """Gives the task of each group, in the order of the groups.

    `source` may give `NOT_YET`, and `wait` then pauses until it is worth asking again. If the
    stream `cycles`, it keeps its tasks, and goes through them again when the source has no more.
    """

    def __init__(
        self, source: Iterator[Any], *, cycles: bool, wait: Callable[[], None] = lambda: None
    ) -> None:
        self._source, self._cycles, self._wait = source, cycles, wait
        self._kept: dict[int, Task] = {}
        self._count = self._dropped = 0
        self._has_ended = False

    def take(self, group: int) -> Task | NotYet | None:
        """Return None after the last task. No earlier group is asked for from now on."""
        task = self._read_up_to(group)
        while not self._cycles and self._dropped < min(group, self._count):
            del self._kept[self._dropped]
            self._dropped += 1
        return task

    def peek(self, group: int) -> Task | None:
        """Wait for a group's task, and keep the earlier ones."""
        while (task := self._read_up_to(group)) is NOT_YET:
            self._wait()
        return task

    def first(self, count: int) -> list[Task]:
        """Return so many tasks, or all if there are fewer."""
        self.peek(count - 1)
        return [self._kept[group] for group in range(min(count, self._count))]

    def _read_up_to(self, group: int) -> Task | NotYet | None:
        while self._count <= group and not self._has_ended:
            if (task := next(self._source, _END)) is NOT_YET:
                return NOT_YET
            if task is _END:
                self._has_ended = True
            else:  # A generator may fill the same dict again.
                self._kept[self._count] = copy_task(check_task(task, self._count), self._count)
                self._count += 1
        if not self._count:
            raise UsageError(NO_TASKS)
        return self._kept.get(group % self._count if self._cycles else group)


def check_task(task: Any, place: int) -> Task:
    if type(task) is not dict and not isinstance(task, Mapping):
        raise UsageError(
            f"tasks[{place}] must be a dict, which is passed to reset() as its options, "
            f"not {task!r:.80}."
        )
    return task


def copy_task(task: Task, number: int, name: str = "tasks[{}]") -> dict[str, Any]:
    """Return a copy that an env or a generator may change. `name` and `number` are for errors."""
    try:
        if _UNCHANGEABLE.issuperset(map(type, task.values())):
            return dict(task)
        return copy.deepcopy(dict(task))
    except Exception as error:
        pass_on_if_from_handler(error)
        raise UsageError(
            f"each reset gets a copy of its task, but {name.format(number)} cannot be copied "
            f"({type(error).__name__}: {error}). Keep plain data in a task, and let the env make "
            "such objects from it."
        ) from error
