"""Memory that the caller and its workers share, and files that are mapped into memory."""

import contextlib
import ctypes
import mmap
import os
import sys
from typing import Any

assert sys.platform == "win32"

LONGJMP_UNWINDS = True


class SharedMemory:
    """The processes find the memory by a name, which goes with the last one that has mapped it."""

    def __init__(self, name: str | None = None) -> None:
        self._name = name or f"stepwell-{os.urandom(16).hex()}"
        self._mapping: mmap.mmap | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedMemory, (self._name,)

    def map(self, size: int) -> mmap.mmap:
        """A page that is never written takes no memory, but counts against the paging file."""
        if self._mapping is None:
            self._mapping = mmap.mmap(-1, size, tagname=self._name)
        return self._mapping

    def stop_sharing(self) -> None:
        """Do nothing: a name costs nothing."""

    def close(self) -> None:
        if self._mapping is not None:
            # While an array still points into it, the mapping lives on and goes with that array.
            with contextlib.suppress(BufferError):
                self._mapping.close()
            self._mapping = None


def is_mapped_from_file(address: int) -> bool:
    """Named shared memory has no file. pywin32 lacks this call."""
    this_process, name = ctypes.c_void_p(-1), ctypes.create_unicode_buffer(2**15)
    ask = ctypes.WinDLL("kernel32").K32GetMappedFileNameW
    return bool(ask(this_process, ctypes.c_void_p(address), name, len(name)))


def replaced_files() -> set[str]:
    """Return none: Windows lets nobody delete or replace a file that Python has mapped."""
    return set()


def library_loaded_by(extension: str, name: str) -> ctypes.CDLL:
    return ctypes.CDLL(f"{name}.dll")  # One that is loaded already is found before any other.
