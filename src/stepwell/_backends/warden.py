"""Ends the workers when the caller ends, however that happens.

A worker cannot be trusted to notice: it may sit in C code with the GIL. The kernel's
parent-death signal follows the thread that started a process, and spares that process's
children. So a small process waits on a pipe that only the caller holds, and cleans up when the
pipe closes.
"""

import contextlib
import os
import subprocess
import sys

from stepwell import _platform


def _fill_standard_streams() -> None:
    """If one is closed, a pipe would get its number, and a child would take that for the stream."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


class Warden:
    def __init__(self, *, detached: bool = False) -> None:
        """`detached`: not as a child, for a process whose children are killed along with it."""
        _fill_standard_streams()
        read_descriptor, self._descriptor = os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", _platform.__file__, *["detach"] * detached],
                stdin=read_descriptor,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        except BaseException:
            os.close(self._descriptor)
            raise
        finally:
            os.close(read_descriptor)

    def watch(self, pid: int, mark: str) -> None:
        self._tell(f"+ {pid} {mark}\n")

    def forget(self, pid: int, mark: str) -> None:
        self._tell(f"- {pid} {mark}\n")

    def _tell(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # Somebody killed it; the pool works without.
            os.write(self._descriptor, line.encode())

    def disown(self) -> None:
        os.close(self._descriptor)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._descriptor)
