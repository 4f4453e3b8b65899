"""Pipes between processes, and waiting for them. A descriptor is the number of one end."""

import contextlib
import math
import os
import resource
import select
import socket
import sys
from collections.abc import Callable, Iterable
from typing import Any

from stepwell._system.posix import LINUX

assert sys.platform != "win32"

MOST_WORKERS = 4096
READABLE, WRITABLE = select.POLLIN, select.POLLOUT
# A flag for a socket's `send`. A program may have restored the default of SIGPIPE, which ends it.
NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)

# Where they would have to wait and may not, `read` and `write` raise BlockingIOError. Once the
# other end is closed, `read` returns no bytes and `write` raises ConnectionError.
read, write, close, duplicate = os.read, os.write, os.close, os.dup
pipe, set_blocking = os.pipe, os.set_blocking


def line() -> tuple[socket.socket, int]:
    """Return a two-way connection: our end, and a descriptor for another process."""
    ours, theirs = socket.socketpair()
    theirs.setblocking(True)
    return ours, theirs.detach()


def bell_pipe() -> tuple[int, int]:
    """Return the ends of a pipe that never blocks, and whose bytes mean nothing.

    On Linux both are one counter, which never fills up.
    """
    if LINUX and hasattr(os, "eventfd") and sys.platform == "linux":
        counter = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        return counter, counter
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    return ends


def poll(watched: Iterable[tuple[int, int]], seconds: float) -> set[int]:
    """Wait until any descriptor is `READABLE` or `WRITABLE`, as given. Return those that are."""
    poller = select.poll()
    for descriptor, event in watched:
        poller.register(descriptor, event)
    return {descriptor for descriptor, _ in poller.poll(seconds * 1000)}


def watch(descriptor: int) -> Callable[[float], object]:
    """Return a function that waits so many milliseconds for input, and says whether it came."""
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return poller.poll


def epoll(bell: int, watched: Iterable[tuple[int, int]]) -> Any:
    """Return an epoll, whose waits cost the same for any number of workers, or None.

    It reports each ring of the bell once, so the bell need not be read.
    """
    if not (LINUX and hasattr(os, "eventfd") and sys.platform == "linux"):
        return None
    poller = select.epoll()
    poller.register(bell, select.EPOLLIN | select.EPOLLET)
    for descriptor, event in watched:
        poller.register(descriptor, event)
    return poller


def fill_standard_streams() -> None:
    """If one is closed, a pipe would get its number, and a child would take that for the stream."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def open_descriptors() -> int:
    return len(os.listdir("/proc/self/fd" if LINUX else "/dev/fd"))


def allow_descriptors(more: int) -> float:
    """Raise this process's soft limit if `more` would not fit under it. Return the limit.

    It is raised by all of `more` where that is allowed, so the program keeps the room that it had.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return math.inf
    wanted = soft + more if hard == resource.RLIM_INFINITY else min(soft + more, hard)
    if soft < open_descriptors() + more <= wanted:
        with contextlib.suppress(OSError, ValueError):  # The system may have a limit of its own.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
