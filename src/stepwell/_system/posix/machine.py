"""The cores and the memory that this process may use, and what else the system allows."""

import contextlib
import math
import os
import re
import sys
import time
from collections.abc import Iterator

from stepwell._system.launch import PINNING
from stepwell._system.posix import LINUX, read_kernel_file

assert sys.platform != "win32"

RUNS_RAY = True
LIMITS_MEMORY = LINUX
# x86 shows one core's writes in their order, and keeps its reads in theirs.
REORDERS_WRITES = os.uname().machine not in ("x86_64", "amd64")

yield_core = os.sched_yield  # Lets another thread that is ready run on this core.
busy_seconds = time.thread_time  # A fine clock for a thread that keeps its core busy.


def _cgroup_files(controller: str, name: str) -> Iterator[list[bytes]]:
    """The words of a control file in this process's cgroup and in each one above it."""
    for line in read_kernel_file("/proc/self/cgroup").decode().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            parts = path.rstrip("/").split("/")
            for depth in range(len(parts), 0, -1):
                folder = "/".join(parts[:depth])
                if words := read_kernel_file(f"/sys/fs/cgroup/{controller}{folder}/{name}").split():
                    yield words


def _thread_cores() -> set[int]:
    if sys.platform == "linux" and LINUX:
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _pin_thread(cores: set[int]) -> None:
    if sys.platform == "linux":
        os.sched_setaffinity(0, cores)


def _job_cores() -> set[int]:
    """An OpenMP runtime's places are the cores that it found before it pinned this thread."""
    cores = _thread_cores()
    if any(name in os.environ for name in PINNING):
        import ctypes

        loaded = read_kernel_file("/proc/self/maps")
        for path in set(re.findall(rb"(?m)(/.*/lib[gi]?omp[^/\n]*)$", loaded)):
            with contextlib.suppress(OSError, AttributeError):
                runtime = ctypes.CDLL(os.fsdecode(path))
                for place in range(runtime.omp_get_num_places()):
                    members = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
                    runtime.omp_get_place_proc_ids(place, members)
                    cores.update(members)
    return cores


@contextlib.contextmanager
def unpinned() -> Iterator[None]:
    """The processes and threads that this thread starts meanwhile may use all the job's cores."""
    if (ours := _thread_cores()) == (cores := _job_cores()):
        yield
        return
    try:
        _pin_thread(cores)
        yield
    finally:
        _pin_thread(ours)


def _cpu_quota() -> float:
    """How many cores this process's cgroup may keep busy before it is held up."""
    quotas = [(words[0], words[1]) for words in _cgroup_files("", "cpu.max")]
    version_1 = zip(
        _cgroup_files("cpu", "cpu.cfs_quota_us"),
        _cgroup_files("cpu", "cpu.cfs_period_us"),
        strict=False,
    )
    quotas += [(quota[0], period[0]) for quota, period in version_1]
    shares = [int(quota) / int(period) for quota, period in quotas if quota.isdigit()]
    return min(shares, default=math.inf)


def usable_cores() -> int:
    """The cores that this process may use, by its affinity and its cgroup quota."""
    return math.ceil(min(len(_job_cores()), _cpu_quota()))


def has_cores_to_spare(workers: int) -> bool:
    """Whether so many workers can wait awake, beside their caller, and hold nobody up.

    A worker gives its core to whoever wants it, but the time that it has used of a quota is gone.
    """
    if max(workers, 2) > usable_cores():
        return False
    return _cpu_quota() >= min(workers + 1, len(_job_cores()))


def usable_memory() -> int:
    """The bytes of memory that this machine, or this container, has in all."""
    files = [*_cgroup_files("", "memory.max"), *_cgroup_files("memory", "memory.limit_in_bytes")]
    limits = [int(words[0]) for words in files if words[0].isdigit()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def resident_memory() -> int:
    """The bytes that this process holds in memory, or 0 where that cannot be told cheaply."""
    words = read_kernel_file("/proc/self/statm").split()
    return int(words[1]) * os.sysconf("SC_PAGE_SIZE") if words else 0


def yield_to_the_caller() -> None:
    """Keep this process from preempting the one that wakes it.

    Otherwise the first worker takes the caller's core before the others have their requests.
    """
    # A policy that the user has chosen, such as SCHED_IDLE, stays.
    if sys.platform == "linux" and LINUX and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
