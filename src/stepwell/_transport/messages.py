"""What the caller and a worker say to each other. Rows count from the worker's first env."""

import pickle
import struct
import traceback
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

from gymnasium import Space

from stepwell._system.signals import pass_on_if_from_handler
from stepwell._transport.history import History
from stepwell._transport.status import Doing
from stepwell._values.pickling import Sealed, dump_result

Setter: TypeAlias = Sealed[Callable[[Any], Any]]


class Spaces(NamedTuple):
    observation_space: Space[Any]
    action_space: Space[Any]


@dataclass(frozen=True)
class Description:
    """What the caller needs to know about an env that it never builds."""

    observation_space: Space[Any]
    action_space: Space[Any]
    render_mode: str | None
    metadata: dict[str, Any]


class Overdue(BaseException):
    """Ends a cancelled `async def` call. It holds the limit, and where the call waited."""


@dataclass(frozen=True)
class Failure:
    """An exception of an env's. Its text always arrives; the object may not survive pickling."""

    doing: Doing
    summary: str
    traceback: str
    pickled: bytes | None
    timed_out: bool = False  # The summary is then the limit.

    @classmethod
    def of(cls, error: BaseException, doing: Doing) -> "Failure":
        if isinstance(error, Overdue):
            limit, where = error.args
            return cls(doing, limit, where, None, timed_out=True)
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
        except Exception as unreadable:
            pass_on_if_from_handler(unreadable)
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
    place: tuple[int, int]  # Its index among the workers that share an alarm, and their number.
    reward_shape: tuple[int, ...]
    envs_on_machine: int | None = None  # Where that is not all of them.
    report_every: float = 0.0  # The least seconds between two reports of rows in async use.
    initializer: Sealed[Callable[[], object]] | None = None


class Describe(NamedTuple):
    """Build the first env and answer with `Described`."""


class Open(NamedTuple):
    """Map the board. With `build`, build all envs and answer with `Opened`."""

    description: Sealed[Description]
    build: bool


class Op(IntEnum):
    """What is asked of an env."""

    STEP_WITH_AUTORESET = 0
    STEP = 1
    RESET = 2
    STEP_OR_RESET = 3  # A reset if the env needs one. The ledger decides, so no worker sees this.
    RESTORE = 4

    @property
    def is_step(self) -> bool:
        return self not in (Op.RESET, Op.RESTORE)


def step_op(autoreset: bool) -> Op:
    return Op.STEP_WITH_AUTORESET if autoreset else Op.STEP


_OPS = tuple(Op)
_WORK_HEAD = struct.Struct("=qi??2x")  # The ticket, the op, eager, and whether seeds follow rows.
_NO_SEED = -1


class Work(NamedTuple):
    """One op on some of a worker's envs. Fixed-size actions are on the board."""

    ticket: int
    op: Op
    eager: bool  # Whether the caller wants to hear of rows before all are done.
    rows: Sequence[int] | None
    seeds: Mapping[int, int]
    attached: Mapping[int, Sealed[Any]]  # Options, a `Saved`, or an action's pickled leaves.

    @property
    def autoreset(self) -> bool:
        return self.op is Op.STEP_WITH_AUTORESET

    def pack(self) -> bytes | None:
        """Return the bytes that the C writes and reads, or None if this request needs a pickle."""
        if self.attached or (self.seeds and (self.rows is None or max(self.seeds.values()) >> 63)):
            return None
        head = _WORK_HEAD.pack(self.ticket, self.op, self.eager, self.seeds)
        if self.rows is None:
            return head
        numbers = array("q", self.rows)
        if self.seeds:
            numbers.extend([self.seeds.get(row, _NO_SEED) for row in numbers])
        return head + numbers.tobytes()

    @classmethod
    def unpack(cls, packed: bytes | bytearray) -> "Work":
        ticket, op, eager, seeded = _WORK_HEAD.unpack_from(packed)
        if len(packed) == _WORK_HEAD.size:
            return cls(ticket, _OPS[op], eager, None, {}, {})
        rows, seeds = array("q", packed[_WORK_HEAD.size :]).tolist(), {}
        if seeded:
            rows, given = rows[: len(rows) // 2], rows[len(rows) // 2 :]
            seeds = {row: seed for row, seed in zip(rows, given, strict=True) if seed != _NO_SEED}
        return cls(ticket, _OPS[op], eager, rows, seeds, {})


class Call(NamedTuple):
    """Run a function on each env."""

    ticket: int
    rows: Sequence[int]
    functions: Mapping[int, Sealed[Callable[[Any], Any]]]
    sets: str | None  # The attribute that this call sets, to be set again after a rebuild.
    only_reads: bool  # The functions change no env, so a replay can leave them out.


class TakeSnapshot(NamedTuple):
    """Answer with each env's state."""

    ticket: int
    rows: Sequence[int]


class TakeCheckpoint(NamedTuple):
    """Answer with each env's `Checkpoint`, or None, and the seconds that it took."""

    ticket: int
    rows: Sequence[int]


class Rebuild(NamedTuple):
    """Build each env now, if its next reset would."""

    ticket: int
    rows: Sequence[int]


class Play(NamedTuple):
    """Have the worker step envs by itself: `function` gets its `LocalRunner` and this ticket."""

    ticket: int
    rows: Sequence[int]  # Only one, to which the result belongs.
    function: Sealed[Callable[[Any, int], Any]]


# The requests that `Called` answers, with a result for each of their rows.
Query: TypeAlias = Call | TakeSnapshot | TakeCheckpoint | Rebuild | Play


class Replay(NamedTuple):
    """Bring these envs back, and answer with `Replayed`. Their rows on the board are scratch."""

    ticket: int
    histories: Mapping[int, History]


class Close(NamedTuple):
    """Close the envs, answer with `EnvsClosed` and end."""


# Replies. Ordinary rows need none: they are on the board, and the worker only rings.


class Described(NamedTuple):
    description: Sealed[Description]


class Opened(NamedTuple):
    own_spaces: Sealed[dict[int, Spaces]]  # Of the envs whose spaces are not env 0's.
    identities: list[str]  # What each env is, for its snapshots.


class FailedToStart(NamedTuple):
    """In place of `Described` or `Opened`."""

    row: int
    failure: Failure


class Failed(NamedTuple):
    ticket: int
    rows: Sequence[int]
    failure: Failure


class Spilled(NamedTuple):
    row: int
    column: str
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


class Replayed(NamedTuple):
    ticket: int
    rows: list[int]
    failures: dict[int, Failure]


class Notice(NamedTuple):
    """An env's print, warning or log record. `issue` makes it happen again, in the caller."""

    issue: Callable[[], None]
    row: int | None = None  # The env that was running.


class EnvsClosed(NamedTuple):
    failures: dict[int, Failure]


Request: TypeAlias = Assignment | Describe | Open | Work | Query | Replay | Close
Reply: TypeAlias = (
    Described
    | Opened
    | FailedToStart
    | Failed
    | Spilled
    | Answered
    | Called
    | Replayed
    | Notice
    | EnvsClosed
)
