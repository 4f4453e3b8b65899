"""Files that other processes use too."""

import contextlib
import fcntl
import os
import sys
from collections.abc import Callable, Iterator
from typing import BinaryIO, TypeVar

assert sys.platform != "win32"

T = TypeVar("T")

_locks: set[BinaryIO] = set()


@contextlib.contextmanager
def locked(file: BinaryIO) -> Iterator[None]:
    """Hold the lock of an open file, or raise `BlockingIOError` if somebody else does.

    The system releases it however this process ends, so no lock is ever stale.
    """
    _locks.add(file)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        _locks.discard(file)
        if not file.closed:  # Closing is not enough: a child that was just forked may share it.
            fcntl.flock(file, fcntl.LOCK_UN)


def _drop_inherited_locks() -> None:
    """A forked child would hold a lock for as long as it outlives its parent."""
    while _locks:
        _locks.pop().close()


os.register_at_fork(after_in_child=_drop_inherited_locks)


def when_free(action: Callable[[], T], *paths: os.PathLike[str]) -> T:
    """Run an action that opens, renames or deletes `paths`.

    Where a program that has one of them open stands in the way, wait a little for it to let go.
    If it does not, raise a `PermissionError` that says so.
    """
    return action()


def flush_c_streams() -> None:
    """Write out what C libraries have printed."""
    import ctypes

    ctypes.CDLL(None).fflush(None)
