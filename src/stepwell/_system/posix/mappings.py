"""Memory that the caller and its workers share, and files that are mapped into memory."""

import contextlib
import ctypes
import mmap
import os
import sys
from typing import Any

from stepwell._system.posix import LINUX, read_kernel_file

assert sys.platform != "win32"

LONGJMP_UNWINDS = False  # If it does, it cannot pass code that was compiled into memory.


def nameless_file() -> int:
    """A descriptor for a file that has no name to leak and does not count against /dev/shm."""
    if sys.platform == "linux" and LINUX and hasattr(os, "memfd_create"):
        return os.memfd_create("stepwell")
    if LINUX:  # conda's Pythons were built without that function, but the system has it.
        create, close_on_exec = getattr(ctypes.CDLL(None), "memfd_create", None), 1
        if create and (descriptor := int(create(b"stepwell", close_on_exec))) >= 0:
            return descriptor
    import tempfile

    descriptor, path = tempfile.mkstemp(prefix="stepwell")
    os.unlink(path)
    return descriptor


class SharedMemory:
    """Memory that a `GuardedProcess` can be given before its size is known. It cannot leak."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = nameless_file() if descriptor is None else descriptor
        self._mapping: mmap.mmap | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedMemory, (self.descriptor,)

    def map(self, size: int) -> mmap.mmap:
        """The first call decides the size. Pages cost nothing until they are written."""
        if self._mapping is None:
            if os.fstat(self.descriptor).st_size < size:
                os.ftruncate(self.descriptor, size)
            self._mapping = mmap.mmap(self.descriptor, size)
        return self._mapping

    def stop_sharing(self) -> None:
        """Free what only a further process would need. The mapping stays."""
        if self.descriptor >= 0:
            descriptor, self.descriptor = self.descriptor, -1
            os.close(descriptor)

    def close(self) -> None:
        self.stop_sharing()
        if self._mapping is not None:
            # While an array still points into it, the mapping lives on and goes with that array.
            with contextlib.suppress(BufferError):
                self._mapping.close()
            self._mapping = None


def is_mapped_from_file(address: int) -> bool:
    """Return False where the system does not tell."""
    for line in read_kernel_file("/proc/self/maps").splitlines():
        span, _, _, _, inode, *name = line.split()
        start, end = (int(each, 16) for each in span.split(b"-"))
        if start <= address < end:
            return inode != b"0" and name[:1] != [b"/dev/zero"]
    return False


def replaced_files() -> set[str]:
    """Return the real paths of the mapped files whose names have since been removed or reused."""
    lines = read_kernel_file("/proc/self/maps").splitlines()
    gone = (line.removesuffix(b" (deleted)") for line in lines if line.endswith(b" (deleted)"))
    return {os.fsdecode(line.split(maxsplit=5)[-1]) for line in gone}


def library_loaded_by(extension: str, name: str) -> ctypes.CDLL:
    """Return the C library of this name that the extension module at this path is linked to."""
    return ctypes.CDLL(extension)  # A look-up also searches all that it has loaded.
