"""Files that other processes use too. On Windows, one that is open cannot be replaced."""

import contextlib
import errno
import msvcrt
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO, TypeVar

assert sys.platform == "win32"

T = TypeVar("T")

# Nobody can read a byte that is locked. One this far out is in no backup's way.
_LOCKED_BYTE = 2**30
_PATIENCE = 5.0  # Seconds. A virus scanner or an indexer opens each new file for a moment.
_SHARING_VIOLATION = 32


@contextlib.contextmanager
def locked(file: BinaryIO) -> Iterator[None]:
    file.seek(_LOCKED_BYTE)
    try:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    except PermissionError:
        raise BlockingIOError from None
    try:
        yield
    finally:
        msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)


def when_free(action: Callable[[], T], *paths: os.PathLike[str]) -> T:
    deadline, pause, may_have_been_held = time.monotonic() + _PATIENCE, 0.001, True
    while True:
        try:
            return action()
        except PermissionError:
            # The error is the same as for a file that is forbidden, and its holder may have gone.
            held = next(filter(_is_held, paths), None)
            if not (held or may_have_been_held):
                raise
            if held and time.monotonic() > deadline:
                reason = f"another program has {os.path.basename(held)} open"
                raise PermissionError(errno.EACCES, reason) from None
        may_have_been_held = held is not None
        time.sleep(pause)
        pause = min(2 * pause, 0.1)


def _is_held(path: os.PathLike[str]) -> bool:
    import win32file

    access, share_with_nobody = win32file.GENERIC_READ, 0
    try:
        win32file.CreateFile(
            os.fspath(path), access, share_with_nobody, None, win32file.OPEN_EXISTING, 0, None
        ).Close()
    except win32file.error as error:
        return bool(error.winerror == _SHARING_VIOLATION)
    return False


def flush_c_streams() -> None:
    import ctypes

    for runtime in ("ucrtbase", "msvcrt"):  # Libraries that MinGW has built use the older one.
        ctypes.CDLL(runtime).fflush(None)
