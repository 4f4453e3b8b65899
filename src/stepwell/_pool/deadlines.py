"""Decides from a worker's status whether it is late. No I/O or locks.

There is one rule: a worker's clock runs while the worker owes something and is able to deliver it.
So the clock stands while nothing is asked of the worker, while the whole job is suspended, and
while the worker's output waits for a caller that is busy elsewhere. Nothing else stops it.
"""

import math
from collections.abc import Callable, Iterable

from stepwell._pool.arguments import check_seconds
from stepwell._transport.status import WHOLE_BLOCK, Activity, Doing, Limit
from stepwell._values.spaces import Array

_LIMIT_OF = {
    Doing.STEPPING: "step_timeout",
    Doing.INITIALIZING: "reset_timeout",
    Doing.BUILDING: "reset_timeout",
    Doing.IMPORTING: "reset_timeout",
    Doing.UNPICKLING: "reset_timeout",
    Doing.RESETTING: "reset_timeout",
    Doing.AUTORESETTING: "reset_timeout",
    Doing.SAVING: "reset_timeout",
    Doing.RESTORING: "reset_timeout",
    Doing.CALLING: "call_timeout",
}
# A worker that is in none of its envs is given this long at least, whatever the limits are.
_LEAST_SILENCE = {Doing.WAITING: 2.0, Doing.STARTING: 30.0}

STEP_GRACE = 2.0  # For the call that is under way when the pool closes.
CLOSE_GRACE = 10.0  # For each env's `close`.
EXIT_GRACE = 3.0  # For the interpreter's own exit, which a thread of an env's can hold up.


class Deadlines:
    """A pool's time limits. `limits` has those that are set, by the name of the pool's option."""

    def __init__(self, **limits: float | None) -> None:
        checked = {name: check_seconds(seconds, name) for name, seconds in limits.items()}
        self.limits = {name: seconds for name, seconds in checked.items() if seconds is not None}
        self.by_doing = {
            doing: Limit(name, self.limits[name])
            for doing, name in _LIMIT_OF.items()
            if name in self.limits
        }


class CallLimits:
    """Further limits for the resets and steps of some envs, which a client sets for a while."""

    def __init__(self) -> None:
        self.by_row: dict[int, tuple[Limit, float]] = {}  # With the last ticket that it holds for.

    def set(self, rows: Iterable[int], limit: Limit) -> None:
        self.by_row.update(dict.fromkeys(rows, (limit, math.inf)))

    def lift(self, rows: Iterable[int], unanswered: Array) -> None:
        """Keep each limit only for the env's `unanswered` ticket, which is 0 if it has none."""
        for row in rows:
            if (was := self.by_row.pop(row, None)) and unanswered[row]:
                self.by_row[row] = was[0], unanswered.item(row)

    def of(self, block: range, activity: Activity) -> Limit | None:
        """Return the limit for what the worker of this block is doing."""
        if self.by_row and activity.doing in _LEAST_SILENCE:  # It may be frozen between calls.
            limits = filter(None, map(self.by_row.get, block))
            return next((limit for limit, ticket in limits if ticket == math.inf), None)
        if activity.doing not in (Doing.RESETTING, Doing.STEPPING):
            return None
        row = block[0 if activity.row == WHOLE_BLOCK else activity.row]
        limit, last_ticket = self.by_row.get(row, (None, 0))
        return limit if (activity.ticket or 0) <= last_ticket else None


class WorkerClock:
    """Times one worker, from the looks that the caller takes at its status.

    `since` gives the seconds for which the job has run since a reading of `monotonic`.
    """

    def __init__(self, deadlines: Deadlines, since: Callable[[float], float]) -> None:
        self._deadlines, self._since = deadlines, since
        self._looked_at = self._waited = 0.0  # As they were at the latest look.
        self._waited_in_call = 0.0
        self._silence: tuple[object, float] | None = None  # What the status shows, and since when.
        self._grace: tuple[float, float] | None = None  # Its start and length, once it is closing.

    def heard_from(self) -> None:
        """Note that the worker has written to its pipe, or has read from it."""
        self._silence = None

    def overrun(
        self,
        now: float,
        waited: float,
        activity: Activity,
        *,
        owes: bool,
        also: Limit | None = None,
    ) -> str | None:
        """Name the limit that the worker is past, if any.

        Args:
            now: The time just before `activity` was read.
            waited: The seconds that the caller has spent waiting for workers, in all.
            activity: What the worker's status shows.
            owes: Whether a request waits for this worker.
            also: A limit for the call under way, beside the pool's.
        """
        seconds = self._seconds_in_call(now, waited, activity)
        if activity.doing in _LEAST_SILENCE:
            first = next(iter(self._deadlines.limits.values()), also.seconds if also else None)
            return self._too_silent(now, activity, first if owes else None)
        limits = self._deadlines.by_doing.get(activity.doing), also
        return next((str(limit) for limit in limits if limit and seconds > limit.seconds), None)

    def is_late_to_close(self, now: float, activity: Activity) -> bool:
        """Return whether a closing worker's time is up. The first call starts its clock."""
        if activity.doing is Doing.CLOSING:
            self._grace = now, EXIT_GRACE
            return self._since(activity.since) > CLOSE_GRACE
        start, seconds = self._grace = self._grace or (now, STEP_GRACE)
        return self._since(start) > seconds

    def on_envs_closed(self, now: float) -> None:
        self._grace = now, EXIT_GRACE

    def _seconds_in_call(self, now: float, waited: float, activity: Activity) -> float:
        """Return the call's age, less the time for which a busy caller held up its output."""
        age, more = self._since(activity.since), max(waited - self._waited, 0.0)
        if activity.since > self._looked_at:
            self._waited_in_call = 0.0
        else:
            more = min(more, self._since(self._looked_at))  # Several threads may have waited.
            self._waited_in_call = min(self._waited_in_call + more, age)
        self._looked_at, self._waited = now, waited
        return max(age - activity.held, self._waited_in_call)

    def _too_silent(self, now: float, activity: Activity, limit: float | None) -> str | None:
        """Name the limit for a worker that owes a reply but is stopped or frozen between envs."""
        if limit is None:
            self._silence = None
            return None
        shown = activity._replace(held=0.0)
        if self._silence is None or self._silence[0] != shown:
            self._silence = shown, now
            return None
        limit = max(limit, _LEAST_SILENCE[activity.doing])
        return f"no sign of life for {limit:g} s" if self._since(self._silence[1]) > limit else None
