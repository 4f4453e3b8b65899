"""Decides from a worker's status whether it is late."""

from dataclasses import dataclass, field

from stepwell._transport.status import Activity, Doing

# A worker that is in none of its envs is given this long at least, whatever the limits are.
_LEAST_SILENCE = {Doing.WAITING: 2.0, Doing.STARTING: 30.0}


@dataclass
class Deadlines:
    step_timeout: float | None
    reset_timeout: float | None
    _silent_since: dict[int, tuple[Activity, float]] = field(default_factory=dict)

    @property
    def any(self) -> bool:
        return self.step_timeout is not None or self.reset_timeout is not None

    def heard_from(self, worker: int) -> None:
        self._silent_since.pop(worker, None)

    def exceeded(self, worker: int, activity: Activity, now: float, *, owes: bool) -> str | None:
        """Name the limit that the worker is past, if any. `owes`: a request waits for it."""
        if activity.doing in _LEAST_SILENCE:
            return self._too_silent(worker, activity, now) if owes else None
        if activity.doing is Doing.STEPPING:
            name, limit = "step_timeout", self.step_timeout
        elif activity.doing in (Doing.BUILDING, Doing.RESETTING, Doing.AUTORESETTING):
            name, limit = "reset_timeout", self.reset_timeout
        else:
            return None
        return f"{name}={limit:g}" if limit is not None and now - activity.since > limit else None

    def _too_silent(self, worker: int, activity: Activity, now: float) -> str | None:
        """A stopped or frozen worker starts no env's clock, and would be waited for for ever."""
        seen, since = self._silent_since.get(worker, (None, now))
        if seen != activity:
            self._silent_since[worker] = activity, now
            return None
        limit = max(self.step_timeout or self.reset_timeout or 0, _LEAST_SILENCE[activity.doing])
        return f"no sign of life for {limit:g} s" if now - since > limit else None
