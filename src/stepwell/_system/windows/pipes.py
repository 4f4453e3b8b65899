"""Pipes between processes, made of connected sockets: Windows can wait for nothing else by number.

A descriptor is the handle of a socket.
"""

import errno
import math
import select
import socket
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

assert sys.platform == "win32"

MOST_WORKERS = 500  # `select` takes 512 sockets.
READABLE, WRITABLE = 1, 2
NO_SIGPIPE = 0

# A worker that floods its caller has to wait, as at a full pipe. Left alone, a socket's buffers
# grow to megabytes, and take one write whole whatever its size.
_BUFFER_BYTES = 1 << 16

_sockets: dict[int, socket.socket] = {}


def adopt(end: socket.socket) -> int:
    """Return a descriptor for the socket, which stays open until `close`."""
    _sockets[end.fileno()] = end
    return end.fileno()


def socket_of(descriptor: int) -> socket.socket:
    return _sockets[descriptor]


def read(descriptor: int, size: int) -> bytes:
    try:
        return _sockets[descriptor].recv(size)
    except ConnectionError:  # A process that dies resets its connections.
        return b""


def write(descriptor: int, data: bytes | memoryview) -> int:
    return _sockets[descriptor].send(memoryview(data)[: 2 * _BUFFER_BYTES])


def close(descriptor: int) -> None:
    _sockets.pop(descriptor).close()


def duplicate(descriptor: int) -> int:
    return adopt(_sockets[descriptor].dup())


def set_blocking(descriptor: int, blocking: bool) -> None:
    _sockets[descriptor].setblocking(blocking)


def line() -> tuple[socket.socket, int]:
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.setblocking(True)  # The program may have set a default timeout.
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for buffer in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            end.setsockopt(socket.SOL_SOCKET, buffer, _BUFFER_BYTES)
    return ours, adopt(theirs)


def pipe() -> tuple[int, int]:
    reader, writer = line()
    return adopt(reader), writer


def bell_pipe() -> tuple[int, int]:
    ends = pipe()
    for end in ends:
        set_blocking(end, False)
    return ends


def poll(watched: Iterable[tuple[int, int]], seconds: float) -> set[int]:
    by_event: dict[int, list[int]] = {READABLE: [], WRITABLE: []}
    for descriptor, event in watched:
        by_event[event].append(descriptor)
    readers, writers = by_event.values()
    if not readers and not writers:  # `select` refuses that.
        time.sleep(seconds)
        return set()
    try:
        readers, writers, _ = select.select(readers, writers, [], seconds)
    except OSError as error:
        # Another thread has closed one. As all then count as ready, the caller looks again.
        if error.winerror != errno.WSAENOTSOCK:
            raise
    return {*readers, *writers}


def watch(descriptor: int) -> Callable[[float], object]:
    return lambda milliseconds: select.select([descriptor], [], [], milliseconds / 1000)[0]


def epoll(bell: int, watched: Iterable[tuple[int, int]]) -> Any:
    return None


def fill_standard_streams() -> None:
    """Do nothing: a socket never gets the number of a stream."""


def open_descriptors() -> int:
    return len(_sockets)


def allow_descriptors(more: int) -> float:
    return math.inf
