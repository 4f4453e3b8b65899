"""Time in which the program ran. A scheduler can suspend a job, and that is no env's fault."""

import _thread
import threading
import time
import weakref
from collections import deque

from stepwell._system import interrupts, monotonic

_TICK = 0.05
_STANDSTILL = 4 * _TICK  # A gap between two ticks that is longer than this.


class RunningClock:
    """No signal tells of a frozen cgroup, so a standstill is known by the ticks that it lacks.

    A program that works between two calls must not seem to stand still, so a thread ticks for as
    long as this object lives. A loop that calls `since` all the time needs no such thread.
    """

    def __init__(self, *, ticks_itself: bool = True) -> None:
        self._lock = threading.RLock()
        self._last_tick = monotonic()
        self._standstills: deque[tuple[float, float]] = deque(maxlen=1000)
        if ticks_itself:
            with interrupts.all_blocked():  # Signals are for the program's own threads.
                _thread.start_new_thread(_keep_ticking, (weakref.ref(self),))

    def since(self, start: float) -> float:
        """The seconds since that reading of `monotonic`, less those of standstills."""
        with self._lock:
            last, self._last_tick = self._last_tick, (now := monotonic())
            if now - last > _STANDSTILL:
                self._standstills.appendleft((last + _TICK, now))
            seconds = now - start
            for began, ended in self._standstills:
                if ended <= start:
                    break
                seconds -= ended - max(began, start)
            return seconds


def _keep_ticking(reference: "weakref.ref[RunningClock]") -> None:
    while clock := reference():
        clock.since(monotonic())
        del clock
        time.sleep(_TICK)
