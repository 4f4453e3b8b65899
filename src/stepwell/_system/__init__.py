"""All that differs between operating systems. No other package asks which one it runs on.

Each module that is named here exists twice, in `posix` and in `windows`, with the same interface.
The docstrings in `posix` say what it means. The other modules of this package serve both.
"""

import sys

if sys.platform == "win32":
    # Before Python 3.13, `time.monotonic` ticks only 64 times a second there.
    from time import perf_counter as monotonic

    from stepwell._system.windows import filesystem, interrupts, machine, mappings, pipes, processes
else:
    from time import monotonic

    from stepwell._system.posix import filesystem, interrupts, machine, mappings, pipes, processes

__all__ = [
    "filesystem",  # Locks, and files that others have open.
    "interrupts",  # Signals and their handlers.
    "machine",  # Cores and memory.
    "mappings",  # Shared memory, and mapped files.
    "monotonic",  # The clock that all processes of a machine share, with the C too.
    "pipes",  # Bytes between processes, and waiting for them.
    "processes",  # Starting and ending them.
]
