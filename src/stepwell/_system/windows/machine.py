"""The cores and the memory that this process may use, and what else the system allows."""

import os
import sys
import time
from contextlib import nullcontext

import psutil

assert sys.platform == "win32"

RUNS_RAY = False
LIMITS_MEMORY = True
REORDERS_WRITES = "AMD64" not in sys.version

_CORES_IN_A_GROUP = 64  # A process's affinity tells of one group only.

unpinned = nullcontext  # What a thread starts has the affinity of the process, not the thread's.
busy_seconds = time.perf_counter  # A thread's own clock moves in steps of 16 ms.


def yield_core() -> None:
    time.sleep(0)


def usable_cores() -> int:
    cores = os.cpu_count() or 1
    return cores if cores > _CORES_IN_A_GROUP else len(psutil.Process().cpu_affinity())


def has_cores_to_spare(workers: int) -> bool:
    return max(workers, 2) <= usable_cores()


def usable_memory() -> int:
    return int(psutil.virtual_memory().total)


def resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def yield_to_the_caller() -> None:
    """Do nothing: Windows has no policy for that but a lower priority, which would starve envs."""
