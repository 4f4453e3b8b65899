"""Wrappers of an env's `reset` that give each autoreset a task as its options."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stepwell._transport.board import Board
from stepwell._values.copies import own_copy
from stepwell._values.pickling import Sealed


@dataclass
class ResetWithTasks:
    """Takes every `stride`th of the tasks, in a cycle that begins at `place`."""

    reset: Callable[..., Any]
    tasks: Sequence[Mapping[str, Any]]
    place: int
    stride: int

    def __call__(self, **arguments: Any) -> Any:
        if not arguments:  # It is an autoreset.
            arguments = {"seed": None, "options": own_copy(self.tasks[self.place])}
            self.place = (self.place + self.stride) % len(self.tasks)
        return self.reset(**arguments)


@dataclass
class ResetWithNextTask:
    """Takes the task that the caller has put on the board for this row."""

    reset: Callable[..., Any]
    board: Board
    row: int

    def __call__(self, **arguments: Any) -> Any:
        if not arguments:  # It is an autoreset.
            task = Sealed.of_pickle(self.board.next_tasks[self.row].tobytes())
            arguments = {"seed": None, "options": task.open()}
        return self.reset(**arguments)
