"""The pipe on which a worker process waits for requests.

A core that has gone to sleep takes tens of microseconds to wake, which is a third of a lockstep
call on small envs. But staying awake takes time from the learner, so a worker does it only while
its last request came soon, and gives way to whoever else wants the core.

While a native worker is awake, the native caller hands it work through a slot in shared memory,
which saves each of them two system calls. The pipe and the slot keep one order: the worker opens
the slot only when the pipe is empty, and empties it before it reads the pipe again; and whoever
writes to the pipe says so in the slot, which is then not used until the worker has looked.
"""

from collections.abc import Callable
from typing import TypeAlias

from stepwell._system import machine, monotonic, pipes
from stepwell._system.signals import LONGEST_SLEEP
from stepwell._transport.channel import READ_BYTES
from stepwell._transport.messages import Assignment

_LONGEST_AWAKE = 2e-3
PIPE_WRITTEN = 1  # A cell of the slot. native.h has the others.

# Carries out a packed `Work`, and returns whether all of it is done by then.
TakeUp: TypeAlias = Callable[[bytes], bool]


class Inbox:
    """The C takes this as a record, and reads its first three attributes once."""

    def __init__(self, descriptor: int, slot: memoryview) -> None:
        self.descriptor, self.slot = descriptor, slot
        self.awake_seconds = 0.0
        self.came_soon = False
        self._has_input = pipes.watch(descriptor)

    def note_assignment(self, assignment: Assignment) -> None:
        """Stay awake between requests only with a core to spare. On Ray, the actor needs it."""
        _, workers = assignment.place
        has_a_core = assignment.envs_on_machine is None and machine.has_cores_to_spare(workers)
        self.awake_seconds = _LONGEST_AWAKE if has_a_core else 0.0

    def read(self) -> bytes:
        """Wait for the next bytes. There are none once the caller is gone."""
        until = monotonic() + self.awake_seconds
        while self.came_soon and monotonic() < until:
            if self._has_input(0):
                break
            machine.yield_core()
        else:
            while not self._has_input(LONGEST_SLEEP * 1000):
                pass
        data = pipes.read(self.descriptor, READ_BYTES)
        self.came_soon = monotonic() < until
        return data
