"""The errors and warnings that stepwell raises."""

import difflib
import sys
import warnings
from collections.abc import Iterable
from typing import Any


class Error(Exception):
    """The base of every stepwell error."""


class UsageError(Error):
    """The caller's mistake. The refused call changed nothing."""


class Closed(UsageError):
    """The pool is closed, or was closed during the wait."""


class Replaced(UsageError):
    """Another thread has reset envs that this one was waiting for."""


class SpacesDiffer(UsageError, RuntimeError):
    """The envs cannot share a batch. Gymnasium raises a `RuntimeError` for that."""


class SeveralAgents(UsageError):
    """A `Pool` was given a multi-agent env."""


class EnvError(Error):
    """An env failed. The pool still works: reset `ids` to go on.

    The message holds the worker's traceback. The original exception is the `__cause__`,
    where it could be unpickled.

    Attributes:
        ids: The envs that now need a reset.
        culprits: Those of `ids` whose own call failed. The others only shared their worker.
        snapshot: With a journal, the failing env just before the step that failed. Else None.
        action: With a journal, the action of the step that failed. Else None.
    """

    snapshot: bytes | None = None
    action: Any = None

    def __init__(self, message: str, ids: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ids = list(ids)
        self.culprits: list[int] = []


class WorkerDied(EnvError):
    """A worker crashed or was killed, and its envs, `ids`, went with it. A reset rebuilds them."""


class EnvTimeout(EnvError):
    """An env ran past its time limit. Its worker was killed, or its `async def` call cancelled."""


class SeatError(Error):
    """Another learner has given its seat up, or did not act in time.

    Attributes:
        role: The role of that seat.
    """

    def __init__(self, message: str, role: str = "") -> None:
        super().__init__(message)
        self.role = role


class StoreError(Error):
    """A file of an episode store is damaged, too new or cannot be written. The message names it."""


class StallWarning(RuntimeWarning):
    """An env has stood still, or a wait has lasted, for longer than `stall_after`."""


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warn at the line of the user's code that called into stepwell."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("stepwell."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def name_envs(ids: Iterable[int], most: int = 12) -> str:
    """Spell ids for a message: `env 3`, or `envs [0, 1, 2]`."""
    numbers = [str(number) for number in ids]
    if len(numbers) == 1:
        return f"env {numbers[0]}"
    rest = f" and {len(numbers) - most} more" if len(numbers) > most else ""
    return f"envs [{', '.join(numbers[:most])}]{rest}"


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A question that names the known word most like `word`, or nothing if none is."""
    close = difflib.get_close_matches(word, list(known), 1, cutoff)
    return f"Did you mean {close[0]!r}?" if close else ""


def missing_extra(what: str, extra: str, cause: ImportError) -> UsageError:
    """The error for a feature whose optional dependency is not installed."""
    return UsageError(
        f"{what} needs the '{extra}' extra ({cause}). "
        f"Install it with: pip install 'stepwell[{extra}]'"
    )
