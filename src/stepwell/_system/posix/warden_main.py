"""The warden: the parent of one worker, which ends the worker and all that it has started.

A worker cannot be trusted with that: it may crash, or sit in C code with the GIL. Nor can the
caller, which may be killed. The kernel's parent-death signal follows the thread that started a
process, and spares that process's children. So a small process stands between the two. As a
subreaper it adopts the worker's orphans, so none can get away, however it detaches itself.

This runs before NumPy is imported, needs the standard library alone, and returns only in the
worker. It starts with every signal blocked. To the report file it writes the worker's pid, and at
the end its exit code and the bytes that it held, if it was killed for those. The lifeline, a
socket, carries no data, since not every system tells of the end of a socket that holds some.
"""

import contextlib
import ctypes
import fcntl
import os
import re
import select
import signal
import socket
import sys
import termios
import time
from collections import defaultdict
from collections.abc import Iterator

assert sys.platform != "win32"

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_TRACKER_GRACE = 2.0
_EXIT_WAIT = 4.0  # A killed process can linger in the kernel, on a dead disk or a wedged GPU.
_WEIGH_EVERY = 50  # Milliseconds.


def fork_worker(
    lifeline: socket.socket,
    report: int,
    memory_limit: int,
    *,
    linux: bool,
    detached: bool,
    scratch: bool,
) -> None:
    """With `scratch`, TMPDIR names a folder to make and to remove. A limit of 0 is none."""
    _leave_terminal()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # The caller may ignore it.
    if detached and os.fork():
        lifeline.close()
        _close_descriptors()
        os.wait()
        os._exit(0)
    adopts = linux and _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    folder = os.environ["TMPDIR"] if scratch else None
    if folder:
        os.mkdir(folder, 0o700)
    if worker := os.fork():
        try:
            _close_descriptors()
            if linux:
                _prctl(_PR_SET_NAME, b"stepwell-warden")
            _Warden(worker, lifeline, report, adopts=adopts).run(memory_limit, folder)
        finally:
            os._exit(0)
    lifeline.close()
    os.setpgid(0, 0)  # An env that signals its own group must not hit the warden.
    if linux:
        _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _close_descriptors() -> None:
    """The worker's pipes have to end with it."""
    for descriptor in sys.argv[1].split(","):
        os.close(int(descriptor))


def _prctl(option: int, argument: object) -> bool:
    return bool(ctypes.CDLL(None).prctl(option, argument) == 0)


def _leave_terminal() -> None:
    """Or the terminal would stop a worker that touches it, as it does any background job.

    A new session would do that too, but Linux gives each session a full share of the CPU,
    whatever the caller's niceness.
    """
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)


class _Warden:
    def __init__(self, worker: int, lifeline: socket.socket, report: int, *, adopts: bool) -> None:
        self._worker, self._lifeline, self._adopts = worker, lifeline, adopts
        self._report, self._told = report, b""
        self._code: int | None = None
        self._child_ended, ring = os.pipe()
        os.set_blocking(ring, False)
        signal.set_wakeup_fd(ring, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])

    def run(self, memory_limit: int, folder: str | None) -> None:
        self._tell(self._worker)
        lifeline, too_much = self._lifeline.fileno(), 0
        while self._reap() and self._code is None:
            if lifeline in self._wait(_WEIGH_EVERY if memory_limit else None, lifeline):
                break
            if memory_limit and (too_much := _memory_if_over(memory_limit)):
                break
        self._kill_all()
        if folder:
            remove_folder(folder)
        self._tell(-signal.SIGKILL if self._code is None else self._code, too_much)
        self._lifeline.shutdown(socket.SHUT_RDWR)

    def _tell(self, *numbers: int) -> None:
        self._told += b"%d\n" * len(numbers) % numbers
        with contextlib.suppress(OSError):  # With no memory left, the worker must still be ended.
            os.pwrite(self._report, self._told, 0)  # The file's position is the worker's.

    def _wait(self, milliseconds: int | None, *others: int) -> list[int]:
        poll = select.poll()
        for descriptor in (self._child_ended, *others):
            poll.register(descriptor, select.POLLIN)
        ready = [descriptor for descriptor, _ in poll.poll(milliseconds)]
        if self._child_ended in ready:
            os.read(self._child_ended, 4096)
        return ready

    def _reap(self) -> bool:
        """Return whether any child is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._worker:
                    self._code = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def _kill_all(self) -> None:
        if self._code is None:
            _kill(self._worker)
        if not self._adopts:
            _kill(-self._worker)
        started = time.monotonic()
        # A process may fork while it is being found, so look until no child is left.
        while self._reap() and (waited := time.monotonic() - started) < _EXIT_WAIT:
            for pid in _descendants() if self._adopts else ():
                # A resource tracker ends by itself, once it has removed its clients' memory.
                if waited > _TRACKER_GRACE or b"resource_tracker" not in _read(pid, "cmdline"):
                    _kill(pid)
            self._wait(50)


def _kill(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGKILL)


def remove_folder(folder: str) -> None:
    """Remove a folder with all that it holds, read-only folders too. Links are not followed."""
    import shutil

    shutil.rmtree(folder, ignore_errors=True)
    locked = [folder]
    while locked:
        with contextlib.suppress(OSError):
            if not os.path.islink(path := locked.pop()):
                os.chmod(path, 0o700)
                locked += [entry.path for entry in os.scandir(path) if entry.is_dir()]
    shutil.rmtree(folder, ignore_errors=True)


def _memory_if_over(limit: int) -> int:
    """Return the bytes that the warden's descendants hold, or 0 if they are within the limit."""
    page = os.sysconf("SC_PAGE_SIZE")
    lists_children = os.path.exists("/proc/thread-self/children")
    resident = {
        pid: int(words[1]) * page
        for pid in (_listed_descendants(os.getpid()) if lists_children else _descendants())
        if (words := _read(pid, "statm").split())
    }
    if sum(resident.values()) <= limit:
        return 0
    # That sum counts a page once for each fork that shares it. Exact shares are slow to read.
    total = 0
    for pid, size in resident.items():
        share = re.search(rb"\nPss: +(\d+)", _read(pid, "smaps_rollup"))
        total += int(share[1]) * 1024 if share else size * bool(_read(pid, "cmdline"))
    return total if total > limit else 0


def _listed_descendants(pid: int) -> Iterator[int]:
    """This is far cheaper than `_descendants`, but may miss a process while another one ends."""
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            for child in map(int, _read(pid, f"task/{thread}/children").split()):
                yield child
                yield from _listed_descendants(child)


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _descendants() -> Iterator[int]:
    children = defaultdict(list)
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        if after_name := _read(pid, "stat").rpartition(b")")[2].split():
            children[int(after_name[1])].append(pid)
    found = children.pop(os.getpid(), [])
    while found:
        yield (pid := found.pop())
        found += children.pop(pid, [])


def _start_again_as_worker() -> None:
    """The descriptors, the process group and the blocked signals all stay as they are."""
    command = [sys.executable, *sys.orig_argv[1:]]
    command[2 - len(sys.argv)] += ",worker"
    os.execv(sys.executable, command)


if __name__ == "__main__" and not sys.argv[2].endswith(",worker"):
    _lifeline, _report, _memory_limit, *_options = sys.argv[2].split(",")
    fork_worker(
        socket.socket(fileno=int(_lifeline)),
        int(_report),
        int(_memory_limit),
        linux="linux" in _options,
        detached="detached" in _options,
        scratch="scratch" in _options,
    )
    if "exec" in _options:
        _start_again_as_worker()
