"""What the caller and a worker say to each other. Rows count from the worker's first env."""

import pickle
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any, NamedTuple, TypeAlias

from gymnasium import Space

from stepwell._transport.pickling import Sealed, dump_result
from stepwell._transport.status import Doing

Setter: TypeAlias = Sealed[Callable[[Any], Any]]


@dataclass(frozen=True)
class Description:
    """What the caller needs to know about an env that it never builds."""

    observation_space: Space[Any]
    action_space: Space[Any]
    render_mode: str | None
    metadata: dict[str, Any]


@dataclass(frozen=True)
class Failure:
    """An exception of an env's. Its text always arrives; the object may not survive pickling."""

    doing: Doing
    summary: str
    traceback: str
    pickled: bytes | None

    @classmethod
    def of(cls, error: BaseException, doing: Doing) -> "Failure":
        try:
            pickled = dump_result(error)
        except Exception:
            pickled = None
        report = traceback.TracebackException.from_exception(error)
        text = str(report).strip()
        summary = type(error).__name__ + (f": {text}" if text else "")
        return cls(doing, summary, "".join(report.format()).rstrip(), pickled)

    def exception(self) -> BaseException | None:
        try:
            error = pickle.loads(self.pickled or b"")
        except Exception:
            return None
        return error if isinstance(error, BaseException) else None


# Requests. A worker handles them in order. `rows` are ascending, and None means all.


class Assignment(NamedTuple):
    """The first request: which envs the worker hosts."""

    make_engine: Callable[..., Any]
    rows: range  # In the pool's numbering.
    num_envs: int
    seed: int | None  # For the worker's global generators.
    setters: dict[int, dict[str, Setter]]  # What `set_attr` gave each env, if it lived before.
    place: tuple[int, int] | None  # Its index and the number of workers, if they share an alarm.
    envs_on_machine: int | None = None  # Where that is not all of them.


class Describe(NamedTuple):
    """Build the first env and answer with `Described`."""


class Open(NamedTuple):
    """Map the board. With `build`, build all envs and answer with `Opened`."""

    description: Sealed[Description]
    build: bool


class Reset(NamedTuple):
    ticket: int
    rows: Sequence[int] | None
    eager: bool  # Whether the caller wants to hear of rows before all are done.
    seeds: dict[int, int]
    options: Sealed[dict[str, Any]] | None


class Step(NamedTuple):
    ticket: int
    rows: Sequence[int] | None
    eager: bool
    autoreset: bool
    objects: dict[int, Sealed[list[Any]]] | None = None  # Each row's pickled action leaves.
    resets: dict[int, int | None] | None = None  # Those of `rows` to reset instead, with seeds.

    def split(self, rows: Sequence[int]) -> tuple[Reset, "Step"]:
        """For one with `resets`: those, and the steps of the other `rows`."""
        ticket, _, eager, autoreset, objects, resets = self
        assert resets
        seeds = {row: seed for row, seed in resets.items() if seed is not None}
        others = list(filterfalse(resets.__contains__, rows))
        return (
            Reset(ticket, sorted(resets), eager, seeds, None),
            Step(ticket, others, eager, autoreset, objects),
        )


class Call(NamedTuple):
    ticket: int
    functions: dict[int, Sealed[Callable[[Any], Any]]]
    sets: str | None  # The attribute that this call sets, to be set again after a rebuild.


class Close(NamedTuple):
    """Close the envs, answer with `EnvsClosed` and end."""


# Replies. Ordinary rows need none: they are on the board, and the worker only rings.


class Described(NamedTuple):
    description: Sealed[Description]


class Opened(NamedTuple):
    pass


class Failed(NamedTuple):
    ticket: int  # 0 while the pool starts.
    rows: Sequence[int]
    failure: Failure


class Spilled(NamedTuple):
    row: int
    parcels: str
    blob: bytes


class Answered(NamedTuple):
    """Stands in for the board's `answered` where an earlier message has to be read first."""

    ticket: int
    row: int


class Unsendable(NamedTuple):
    """In place of a call's result that cannot be pickled."""

    reason: str


class Called(NamedTuple):
    ticket: int
    results: dict[int, Sealed[Any] | Failure | Unsendable]


class Notice(NamedTuple):
    """An env's print, warning or log record. `issue` makes it happen again, in the caller."""

    issue: Callable[[], None]


class EnvsClosed(NamedTuple):
    failures: dict[int, Failure]


Request: TypeAlias = Assignment | Describe | Open | Reset | Step | Call | Close
Reply: TypeAlias = Described | Opened | Failed | Spilled | Answered | Called | Notice | EnvsClosed
