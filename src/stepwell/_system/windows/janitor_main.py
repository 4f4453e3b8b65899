"""Removes a worker's scratch folder, once its own input ends.

It is a process apart from the worker's job and from the console, so that it outlives a caller that
is killed. It needs the standard library alone.
"""

import contextlib
import os
import shutil
import stat
import sys
import time

assert sys.platform == "win32"

_PATIENCE = 4.0  # A file cannot be removed until the dying processes have closed it.


def remove_at_the_end(folder: str) -> None:
    sys.stdin.buffer.read()
    deadline = time.monotonic() + _PATIENCE
    while not _remove(folder) and time.monotonic() < deadline:
        time.sleep(0.05)


def _remove(folder: str) -> bool:
    """Remove what can be removed, and return whether that was all. Links are not followed."""
    shutil.rmtree(folder, ignore_errors=True)
    _make_writable(folder)
    return not os.path.lexists(folder)


def _make_writable(path: str) -> None:
    with contextlib.suppress(OSError):
        if not os.lstat(path).st_reparse_tag:
            os.chmod(path, stat.S_IWRITE)
            for name in os.listdir(path):
                _make_writable(os.path.join(path, name))


if __name__ == "__main__":
    remove_at_the_end(sys.argv[1])
