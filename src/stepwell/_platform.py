"""What differs between operating systems: a Linux path, and a portable one for other POSIX.

This file needs the standard library alone, because it is also the warden's program.
`STEPWELL_PORTABLE=1` selects the portable path on Linux, which is how that path is tested.
"""

import contextlib
import math
import os
import signal
import sys
from collections.abc import Iterator

LINUX = sys.platform == "linux" and os.environ.get("STEPWELL_PORTABLE") != "1"

# Python notices a Ctrl-C that comes just before it sleeps only afterwards, so waits come in slices.
LONGEST_SLEEP = 0.25

# An environment variable that a worker's descendants inherit, however they detach themselves.
MARK_PREFIX = "STEPWELL_WORKER_"


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _cgroup_files(controller: str, name: str) -> Iterator[list[bytes]]:
    """The words of a control file in this process's cgroup and in each one above it."""
    for line in _read("/proc/self/cgroup").decode().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            parts = path.rstrip("/").split("/")
            for depth in range(len(parts), 0, -1):
                folder = "/".join(parts[:depth])
                if words := _read(f"/sys/fs/cgroup/{controller}{folder}/{name}").split():
                    yield words


def usable_cores() -> int:
    """The cores that this process may use, by its affinity and its cgroup quota."""
    if not LINUX:
        return os.cpu_count() or 1
    quotas = [(words[0], words[1]) for words in _cgroup_files("", "cpu.max")]
    version_1 = zip(
        _cgroup_files("cpu", "cpu.cfs_quota_us"),
        _cgroup_files("cpu", "cpu.cfs_period_us"),
        strict=False,
    )
    quotas += [(quota[0], period[0]) for quota, period in version_1]
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return min([len(os.sched_getaffinity(0)), *limits])


def usable_memory() -> int:
    """The bytes of memory that this machine, or this container, has in all."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if LINUX:
        files = [
            *_cgroup_files("", "memory.max"),
            *_cgroup_files("memory", "memory.limit_in_bytes"),
        ]
        limits += [int(words[0]) for words in files if words[0].isdigit()]
    return min(limits)


def resident_memory() -> int:
    """The bytes that this process holds in memory, or 0 where that cannot be told cheaply."""
    words = _read("/proc/self/statm").split() if LINUX else []
    return int(words[1]) * os.sysconf("SC_PAGE_SIZE") if words else 0


def open_descriptors() -> int:
    return len(os.listdir("/proc/self/fd" if LINUX else "/dev/fd"))


def nameless_file() -> int:
    """A descriptor for a file that has no name to leak and does not count against /dev/shm."""
    if LINUX and hasattr(os, "memfd_create"):
        return os.memfd_create("stepwell")
    if LINUX:  # conda's Pythons were built without that function, but the system has it.
        import ctypes

        create, close_on_exec = getattr(ctypes.CDLL(None), "memfd_create", None), 1
        if create and (descriptor := int(create(b"stepwell", close_on_exec))) >= 0:
            return descriptor
    import tempfile

    descriptor, path = tempfile.mkstemp(prefix="stepwell")
    os.unlink(path)
    return descriptor


def yield_to_the_caller() -> None:
    """Keep this process from preempting the one that wakes it.

    Otherwise the first worker takes the caller's core before the others have their requests.
    """
    if LINUX:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def kill_family(leader: int, mark: str) -> None:
    """Kill a worker, which leads a session, and every process that it started."""
    if not LINUX:
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGKILL)
        return
    killed: set[int] = set()
    # A process may fork while it is being found, so look until nobody is new.
    while found := set(_family(leader, mark)) - killed:
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= found


def _family(leader: int, mark: str) -> Iterator[int]:
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        try:
            in_session = os.getsid(pid) == leader
        except OSError:
            continue
        if in_session or f"{mark}=".encode() in _read(f"/proc/{pid}/environ"):
            # A resource tracker ends by itself, once it has removed its clients' shared memory.
            if pid == leader or b"resource_tracker" not in _read(f"/proc/{pid}/cmdline"):
                yield pid


def _keep_watch() -> None:
    """The warden: read `+ pid mark` and `- pid mark` lines, and kill who is left at their end."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    workers = set()
    for line in sys.stdin:
        sign, pid, mark = line.split()
        if sign == "+":
            workers.add((int(pid), mark))
        else:
            workers.discard((int(pid), mark))
    for leader, mark in workers:
        kill_family(leader, mark)


if __name__ == "__main__":
    if "detach" not in sys.argv[1:] or os.fork() == 0:
        _keep_watch()
