"""A fresh interpreter in a job of its own, which ends it with all that it has started."""

import _thread
import contextlib
import ctypes
import faulthandler
import msvcrt
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import psutil
import win32api
import win32con
import win32event
import win32process

from stepwell._system import launch
from stepwell._system.windows import janitor_main, job, mappings, pipes

assert sys.platform == "win32"

# The process does nothing until it hears that it is in its job. If the caller dies first, it ends.
_PREAMBLE = "sys.path[:] = sys.argv[3:]; sys.stdin.buffer.read() or sys.exit()"
_END_WAIT = 5.0
_ONLY_ONCE = 8  # WT_EXECUTEONLYONCE
_WEIGH_EVERY = 0.05
_CRASHES = {
    0xC0000005: "an access violation",
    0xC0000006: "a page that could not be read",
    0xC0000017: "a lack of memory",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC000013A: "Ctrl-C",
    0xC0000142: "a DLL that failed to start",
    0xC0000374: "a corrupt heap",
    0xC0000409: "abort() or a failed check",
    0xE06D7363: "an uncaught C++ exception",
}


class _Socket(NamedTuple):
    """A socket on its way to another process."""

    ticket: bytes
    blocking: bool

    def open(self) -> int:
        end = socket.fromshare(self.ticket)
        end.set_inheritable(False)
        end.setblocking(self.blocking)
        return pipes.adopt(end)


class GuardedProcess:
    """One temporary file carries `start` to the process, and then its last words back."""

    def __init__(
        self,
        module: str,
        start: launch.Start,
        environment: Mapping[str, str],
        shared: Sequence[int | mappings.SharedMemory],
        *,
        detached: bool = False,
    ) -> None:
        self._bounds, self._too_much = start.bounds, 0
        self._job, self._was_asked = job.Job(), False
        self._reading = threading.Lock()
        self._janitor: subprocess.Popen[bytes] | None = None
        # A process that dies resets the connections that it alone has open, and what it has sent
        # is then lost. So we hold its ends too, and close them in good order after its death.
        self._its_ends: list[socket.socket] = []
        with ExitStack() as resources:
            resources.callback(self._clear_up)
            self._file = resources.enter_context(tempfile.NamedTemporaryFile(buffering=0))
            event = f"stepwell-{os.urandom(16).hex()}"
            self._demand = win32event.CreateEvent(None, True, False, event)
            if start.bounds.scratch:
                environment = {**environment, **self._make_scratch_folder(environment)}
            arguments = [*launch.python_arguments(_PREAMBLE, module), self._file.name, event]
            directory = launch.existing_directory(start.directory)
            flags = subprocess.CREATE_NEW_PROCESS_GROUP  # Out of reach of the console's Ctrl-C.
            if not _has_console():
                flags |= subprocess.CREATE_NO_WINDOW
            self._process = _start_python([*arguments, *start.path], directory, environment, flags)
            assert self._process.stdin
            with self._process.stdin as go:
                self._job.add(self._process.pid)
                pickle.dump((start, [self._hand_over(each) for each in shared]), self._file)
                self._last_words_at = self._file.tell()
                go.write(b"!")
            _thread.start_new_thread(self._watch, ())
            self._resources = resources.pop_all()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self.is_alive() else None

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def is_stopped(self) -> bool:
        try:
            return bool(psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED)
        except psutil.Error:
            return False

    def demand_last_words(self) -> None:
        if self.is_alive():
            self._was_asked = True
            with contextlib.suppress(psutil.Error, win32api.error, OSError, IndexError):  # It died.
                _resume_but_for_main_thread(psutil.Process(self._process.pid))
            win32event.SetEvent(self._demand)
            _wait(self._process, launch.LONGEST_LAST_WORDS)

    def last_words(self) -> bytes:
        try:
            with self._reading:
                self._file.seek(self._last_words_at)
                words = self._file.read(launch.MOST_LAST_WORDS).replace(b"\r\n", b"\n")
        except (OSError, ValueError):  # Another thread has closed it.
            return b""
        return words.replace(b"Fatal Python error: Aborted\n\n", b"") if self._was_asked else words

    def kill(self) -> str:
        self._clear_up()
        _wait(self._process, _END_WAIT)
        if self._too_much:
            return self._bounds.describe_excess(self._too_much)
        return _describe_ending(None if self._was_asked else self._process.returncode)

    def close(self) -> None:
        self._resources.close()

    def _make_scratch_folder(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that name the folder."""
        folder = launch.name_scratch_folder(environment)
        arguments = ["-I", "-S", janitor_main.__file__, folder]
        # To close a console's window ends every process that is attached to it.
        flags = subprocess.DETACHED_PROCESS
        self._janitor = _start_python(arguments, os.path.dirname(folder), os.environ, flags)
        os.mkdir(folder, 0o700)
        return dict.fromkeys(("TMPDIR", "TEMP", "TMP"), folder)

    def _hand_over(self, shared: int | mappings.SharedMemory) -> _Socket | mappings.SharedMemory:
        if isinstance(shared, mappings.SharedMemory):
            return shared
        end = pipes.socket_of(shared)
        self._its_ends.append(end.dup())
        return _Socket(end.share(self._process.pid), end.getblocking())

    def _watch(self) -> None:
        """Enforce the memory limit, and clear up as soon as the process has ended."""
        limit = self._bounds.memory_limit
        while not _wait(self._process, _WEIGH_EVERY if limit else None):
            if limit and (held := self._job.resident_memory()) > limit:
                self._too_much = held
                break
        self._clear_up()

    def _clear_up(self) -> None:
        """End all that the process has started. Several threads may do this at once."""
        self._job.kill()
        for end in self._its_ends:
            end.close()
        if self._janitor and self._janitor.stdin:
            self._janitor.stdin.close()
            _wait(self._janitor, _END_WAIT)


def arrive() -> tuple[Any, Sequence[Any], int]:
    file = os.open(sys.argv[1], os.O_RDWR | os.O_BINARY | os.O_TEMPORARY)
    with open(file, "rb", closefd=False) as stream:
        start, shared = pickle.load(stream)
    os.lseek(file, 0, os.SEEK_END)
    msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)
    _abort_at(win32event.OpenEvent(win32con.SYNCHRONIZE, False, sys.argv[2]).Detach())
    return start, [each.open() if isinstance(each, _Socket) else each for each in shared], file


def _abort_at(event: int) -> None:
    """Have a thread of the system's raise SIGABRT at the event, which `faulthandler` catches.

    No Python may run for that, since an env may keep the GIL. So the callback is C's own `raise`,
    which pywin32 cannot register.
    """
    ctypes.WinDLL("kernel32").RegisterWaitForSingleObject(
        ctypes.byref(ctypes.c_void_p()),
        ctypes.c_void_p(event),
        ctypes.CDLL("ucrtbase")["raise"],
        ctypes.c_void_p(signal.SIGABRT),
        win32event.INFINITE,
        _ONLY_ONCE,
    )


def leave_last_words(file: int) -> None:
    faulthandler.enable(file)


def after_fork(callback: Callable[[], object]) -> None:
    """Do nothing: Windows has no forks."""


def kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        process.suspend()  # It starts no more children.
        try:
            for child in process.children():
                kill_tree(child.pid)
        finally:
            process.kill()


def _resume_but_for_main_thread(process: psutil.Process) -> None:
    """Let a suspended process write its last words, and not go on with a step that is too late."""
    main = win32api.OpenThread(win32con.THREAD_SUSPEND_RESUME, False, process.threads()[0].id)
    win32process.SuspendThread(main)  # Suspensions are counted, and `resume` takes back one.
    process.resume()


def _start_python(
    arguments: list[str], directory: str, environment: Mapping[str, str], flags: int
) -> "subprocess.Popen[bytes]":
    """Start an interpreter like ours, whose input is a pipe."""
    variables = {name.upper(): value for name, value in environment.items()}
    # A virtual environment's python.exe only launches the real one, whose pid we need. This
    # variable, which `multiprocessing` sets too, tells the real one of the environment.
    executable: str = sys._base_executable  # type: ignore[attr-defined]  # noqa: SLF001
    if executable != sys.executable:
        variables["__PYVENV_LAUNCHER__"] = sys.executable
    return subprocess.Popen(
        [executable, *arguments],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=None if sys.__stdout__ else subprocess.DEVNULL,
        stderr=None if sys.__stderr__ else subprocess.DEVNULL,
        cwd=directory,
        env=variables,
        creationflags=flags,
    )


def _has_console() -> bool:
    try:
        os.close(os.open("CONOUT$", os.O_WRONLY))
    except OSError:
        return False
    return True


def _wait(process: "subprocess.Popen[bytes]", seconds: float | None) -> bool:
    """Return whether the process has ended."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _describe_ending(code: int | None) -> str:
    if code in (None, job.KILLED):
        return "was killed"
    if code in _CRASHES:
        return f"was killed by {_CRASHES[code]} (0x{code:08X})"
    return f"exited with code {f'0x{code:08X}' if code and code >> 16 else code}"
