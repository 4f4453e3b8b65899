"""What went wrong with an env or a worker, and the error that tells the caller."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from stepwell._errors import EnvError, EnvTimeout, WorkerDied, name_envs
from stepwell._transport.messages import Failure
from stepwell._transport.status import WHOLE_BLOCK, Activity, Doing

OnError = Literal["raise", "restart", "replay"]
Scene = Callable[[], tuple[bytes | None, Any]]  # Gives an `EnvError`'s snapshot and action.

_MOST_FAILURES_IN_A_ROW = 3  # Under "restart", so many with no good step between them raise.
_MOST_DETAILS = 3
_MOST_HEADLINES = 20

NAN_IS_TOLD_ONCE = "It is passed on, and the pool will not say so again."
WAS_REPLACED = "A reset had replaced that request, and builds the env again."
JUST_RESET = "Call reset() to go on: it builds what failed again."
TRY_INITIALIZER = (
    "A worker process does not run your script. If the env needs something that the script sets "
    "up, such as a resolver or a flag, do that in a function and pass it as initializer=."
)
_LACKS_SET_UP = ("UnsupportedInterpolationType", "UnparsedFlagAccessError")  # OmegaConf, Abseil.


def may_restart(failures: int) -> bool:
    """Return whether an env is restarted that has failed so often since its last good step."""
    return failures < _MOST_FAILURES_IN_A_ROW


@dataclass(eq=False)
class Fault:
    """One event, shared by all the envs that it took down. `{env}` in `headline` is the culprit."""

    kind: type[EnvError]
    headline: str
    culprit: int | None
    detail: str
    failure: Failure | None = None
    reported: bool = False  # Somebody has had the error, or a warning in its place.
    scene: Scene | None = None
    ending: str = ""  # How its worker ended, if it did: "was killed by ...".
    doing: Doing | None = None  # What its worker was doing, if that may be what ended it.

    @classmethod
    def raised(cls, row: int, failure: Failure) -> "Fault":
        if failure.timed_out:
            headline = f"timed out in {failure.doing.label} ({failure.summary}), and was cancelled"
            detail = failure.traceback and f"Where it waited:\n{failure.traceback}"
            return cls(EnvTimeout, "{env} " + headline, row, detail, failure)
        headline = f"{{env}} failed in {failure.doing.label}: {failure.summary}"
        if failure.doing is Doing.INITIALIZING:
            headline = f"the initializer failed: {failure.summary}"
        elif failure.summary.startswith(_LACKS_SET_UP):
            headline += f"\n{TRY_INITIALIZER}"
        return cls(EnvError, headline, row, f"In the worker:\n{failure.traceback}", failure)

    def tell(self, name: Callable[[int], str] = "env {}".format) -> str:
        if self.culprit is None:
            return self.headline
        return self.headline.replace("{env}", name(self.culprit), 1)

    def as_warning(self, consequence: str) -> str | None:
        """Return the text of a warning in place of the error, unless somebody has had either."""
        if self.reported:
            return None
        self.reported = True
        return f"{self.tell()}\n{consequence}\n\n{self.detail}".rstrip()


@dataclass(frozen=True)
class Loss:
    """A worker is gone. `limit` is set if it was killed for being late."""

    worker: int
    rows: range
    activity: Activity
    ending: str
    stack: str
    limit: str | None

    @property
    def was_working(self) -> bool:
        return self.activity.doing not in (Doing.STARTING, Doing.WAITING)

    @property
    def culprit(self) -> int | None:
        if self.was_working and self.activity.row != WHOLE_BLOCK:
            return self.rows[self.activity.row]
        return None

    def fault(self) -> Fault:
        doing = self.activity.doing
        who = "its block of envs" if self.culprit is None else "{env}"
        if doing is Doing.INITIALIZING:
            moment = f"in {doing.label}"
        elif self.was_working:
            moment = f"while {who} was in {doing.label}"
        else:
            moment = "during start-up" if doing is Doing.STARTING else "while no env was running"
        detail = f"Where the worker stood:\n{self.stack}" if self.stack else ""
        kind: type[EnvError]
        if self.limit is None:
            kind, event = WorkerDied, f"{self.ending} {moment}"
        else:
            kind, event = EnvTimeout, f"timed out {moment} ({self.limit}), and was killed"
        headline, cause = f"worker {self.worker} {event}", None if self.activity.is_stale else doing
        return Fault(kind, headline, self.culprit, detail, ending=self.ending, doing=cause)


def compose_error(
    faults: Mapping[int, Fault],
    ids_of: Callable[[Sequence[int]], list[int]],
    name: Callable[[int], str],
    advice: str,
) -> EnvError:
    """Make one error of the faults of several rows. `{ids}` in `advice` becomes their ids."""
    victims: dict[Fault, list[int]] = {}
    for row in sorted(faults):
        victims.setdefault(faults[row], []).append(row)
    # A bug in an env's code strikes all its copies alike, and is told once.
    alike: dict[str | Fault, list[Fault]] = {}
    for fault, rows in victims.items():
        alike.setdefault(fault.headline if rows == [fault.culprit] else fault, []).append(fault)
    headlines = []
    for first, *rest in list(alike.values())[:_MOST_HEADLINES]:
        headline = first.tell(name)
        if rest:
            headline += f"\nThe same in {name_envs(ids_of([victims[f][0] for f in rest]))}."
        elif victims[first] != [first.culprit]:
            headline += f"; lost: {name_envs(ids_of(victims[first]))}"
        headlines.append(headline)
    if len(alike) > _MOST_HEADLINES:
        headlines.append(f"and {len(alike) - _MOST_HEADLINES} more failures")
    for fault in victims:
        fault.reported = True
    details = list(dict.fromkeys(fault.detail for fault in victims if fault.detail))
    ids = ids_of(list(faults))
    lines = [*headlines, advice.format(ids=name_envs(ids))]
    message = "\n\n".join(["\n".join(lines).rstrip(), *details[:_MOST_DETAILS]])
    kind = next((fault.kind for fault in victims if fault.kind is not EnvError), EnvError)
    culprits = [row for row, fault in faults.items() if fault.failure or fault.culprit == row]
    error = kind(message, ids)
    error.culprits = ids_of(culprits)
    error.__cause__ = next((f.failure.exception() for f in victims if f.failure), None)
    if scene := next((fault.scene for fault in victims if fault.scene), None):
        error.snapshot, error.action = scene()
    return error
