"""Keeps a worker awake between requests that follow each other closely.

A core that has gone to sleep takes tens of microseconds to wake, which is a fifth of a lockstep
call on small envs. But staying awake takes time from the learner, so a worker does it only while
its last request came soon, and gives way to whoever else wants the core.
"""

import os
import select
from time import monotonic

from stepwell._platform import usable_cores
from stepwell._transport.messages import Assignment

_LONGEST = 400e-6


class Lingerer:
    def __init__(self, descriptor: int) -> None:
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)
        self._has_a_core = self._came_soon = False

    def note_assignment(self, assignment: Assignment) -> None:
        workers = round((assignment.envs_on_machine or assignment.num_envs) / len(assignment.rows))
        self._has_a_core = max(workers, 2) <= usable_cores()

    def wait(self) -> None:
        """Return when the descriptor is readable. It may also return at once."""
        if not self._has_a_core:
            return
        until, poll = monotonic() + _LONGEST, self._poll.poll
        while self._came_soon and monotonic() < until:
            if poll(0):
                return
            os.sched_yield()
        poll()
        self._came_soon = monotonic() < until
