"""A fresh interpreter under a warden: the one way in which stepwell starts and ends processes."""

import contextlib
import faulthandler
import os
import pickle
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from stepwell._system import launch
from stepwell._system.posix import (
    LINUX,
    interrupts,
    machine,
    mappings,
    pipes,
    read_kernel_file,
    warden_main,
)

assert sys.platform != "win32"

# The path has to be right before anything can be imported. The warden is loaded as a file, since
# to import it would import the package, and NumPy.
_PREAMBLE = (
    "sys.path[:] = sys.argv[4:]; "
    "from importlib.machinery import SourceFileLoader as Loader; "
    "exec(Loader('warden', sys.argv[3]).get_code(None), dict(__name__='__main__'))"
)
_REPORT_WAIT = 5.0
_REPORT_BYTES = 64  # The worker's last words come after the warden's report, in the same file.
_LAST_SIGNAL = signal.SIGVTALRM  # It is seldom used, and fatal without a core dump.
# Apple's frameworks, such as Metal and OpenGL, are not supported in a fork until it calls `exec`.
_MUST_EXEC = sys.platform == "darwin"


class GuardedProcess:
    """Runs `main()` of `module`, which gets `start` and the `shared` things from `arrive`.

    The process and all that it starts end at `kill`, or with this process, however that ends.
    `detached` makes the warden our grandchild, for where our children are killed along with us.
    """

    def __init__(
        self,
        module: str,
        start: launch.Start,
        environment: Mapping[str, str],
        shared: Sequence[int | mappings.SharedMemory],
        *,
        detached: bool = False,
    ) -> None:
        self._ending: str | None = None
        self._folder: str | None = None
        self._bounds = scratch, memory_limit = start.bounds
        if scratch:
            self._folder = launch.name_scratch_folder(environment)
            environment = {**environment, "TMPDIR": self._folder}
        with ExitStack() as ours, ExitStack() as theirs:
            self._lifeline, other_end = socket.socketpair()
            ours.enter_context(self._lifeline)
            theirs.enter_context(other_end)
            _LIFELINES.add(self._lifeline)
            self._report_file = ours.enter_context(
                open(mappings.nameless_file(), "rb", buffering=0)
            )
            own = [other_end.fileno(), self._report_file.fileno()]
            start_file = mappings.nameless_file()
            theirs.callback(os.close, start_file)
            tracker = theirs.enter_context(_resource_tracker_copy())
            with open(start_file, "wb", closefd=False) as stream:
                pickle.dump((start, shared, tracker), stream)
            passed = [start_file, *([] if tracker is None else [tracker])]
            passed += [each if isinstance(each, int) else each.descriptor for each in shared]
            options = [*map(str, own), str(memory_limit or 0)]
            options += ["linux"] * LINUX + ["detached"] * detached + ["scratch"] * scratch
            options += ["exec"] * _MUST_EXEC
            command = [sys.executable, *launch.python_arguments(_PREAMBLE, module)]
            command += [",".join(map(str, passed)), ",".join(options), warden_main.__file__]
            # Signals stay blocked until the new process has its handlers.
            with machine.unpinned(), interrupts.all_blocked():
                self._warden = subprocess.Popen(
                    [*command, *start.path],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[*own, *passed],
                    cwd=launch.existing_directory(start.directory),
                    env=environment,
                    process_group=0,  # Out of reach of the terminal's Ctrl-C.
                )
            self._resources = ours.pop_all()

    @property
    def pid(self) -> int | None:
        """The number of the process while it runs. It may not be known at first."""
        return report[0] if len(report := self._report()) == 1 else None

    def is_alive(self) -> bool:
        """Changes nothing, so that an exception from a signal handler can land anywhere in it."""
        return self._ending is None and not self._wait(0)

    def is_stopped(self) -> bool:
        """Return whether a signal or a debugger has stopped the process."""
        return (pid := self.pid) is not None and _is_stopped(pid)

    def demand_last_words(self) -> None:
        """Have the process write its stacks and die, even if it is in C code with the GIL."""
        if self.is_alive() and (pid := self.pid):
            _send(pid, _LAST_SIGNAL)
            _send(pid, signal.SIGCONT)
            self._wait(launch.LONGEST_LAST_WORDS)

    def last_words(self) -> bytes:
        return self._read(_REPORT_BYTES, launch.MOST_LAST_WORDS)

    def kill(self) -> str:
        """Return how it ended: "was killed by ..."."""
        if self._ending is None:
            with contextlib.suppress(OSError):
                self._lifeline.shutdown(socket.SHUT_WR)
            _send(-self._warden.pid, signal.SIGCONT)
            if not self._wait(_REPORT_WAIT):
                _send(-self._warden.pid, signal.SIGKILL)
            report = self._report()
            if len(report) == 1:  # Somebody has killed the warden, so the group is all we know.
                _send(-report[0], signal.SIGKILL)
                report += [-signal.SIGKILL, 0]
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._warden.wait(_REPORT_WAIT)
            if self._folder:  # For a warden that was killed.
                warden_main.remove_folder(self._folder)
            _, code, too_much = report or (0, self._warden.returncode, 0)
            self._ending = (
                self._bounds.describe_excess(too_much) if too_much else _describe_ending(code)
            )
        return self._ending

    def close(self) -> None:
        self._resources.close()

    def _report(self) -> list[int]:
        """What the warden has said so far: the pid, and then two numbers about the end."""
        return [int(line) for line in self._read(0, _REPORT_BYTES).rstrip(b"\0").split()]

    def _read(self, start: int, size: int) -> bytes:
        try:
            return os.pread(self._report_file.fileno(), size, start)
        except (OSError, ValueError):  # Another thread has closed it.
            return b""

    def _wait(self, seconds: float) -> bool:
        """Return whether the process has ended, and all that it started."""
        lifeline = self._lifeline.fileno()  # Nothing but its end comes there.
        return bool(pipes.poll([(lifeline, pipes.READABLE)], seconds))


def arrive() -> tuple[Any, Sequence[Any], int]:
    """In a new `GuardedProcess`, return its `start`, what is `shared`, and a file for last words.

    A pipe would not do for those: nobody may be reading, and once it was full the process would
    hang in the middle of its crash.
    """
    passed = [int(number) for number in sys.argv[1].split(",")]
    last_words = int(sys.argv[2].split(",")[1])
    for descriptor in (*passed, last_words):
        os.set_inheritable(descriptor, False)
    with open(passed[0], "rb") as stream:
        stream.seek(0)
        start, shared, tracker = pickle.load(stream)
    if tracker is not None:
        from multiprocessing import resource_tracker

        resource_tracker._resource_tracker._fd = tracker  # type: ignore[attr-defined]  # noqa: SLF001
    os.lseek(last_words, _REPORT_BYTES, os.SEEK_SET)
    return start, shared, last_words


def leave_last_words(file: int) -> None:
    """From now on, write the stacks of all threads at a crash, and at `demand_last_words`."""
    faulthandler.enable(file)
    signal.signal(_LAST_SIGNAL, signal.SIG_DFL)
    faulthandler.register(_LAST_SIGNAL, file, chain=True)


def after_fork(callback: Callable[[], object]) -> None:
    """Have each child that this process forks call `callback`."""
    os.register_at_fork(after_in_child=callback)


def kill_tree(pid: int) -> None:
    """End a subprocess of an env's, with its descendants, while the worker lives on.

    Where the system does not list a process's children, they last until the worker ends.
    """
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGSTOP)  # It starts no more of them.
        try:
            for listing in Path(f"/proc/{pid}/task").glob("*/children"):
                for child in listing.read_text().split():
                    kill_tree(int(child))
        finally:
            os.kill(pid, signal.SIGKILL)


def _is_stopped(pid: int) -> bool:
    if LINUX:
        state = read_kernel_file(f"/proc/{pid}/stat").rpartition(b")")[2]
    else:
        try:
            command = ["ps", "-o", "state=", "-p", str(pid)]
            where = {"PATH": os.defpath}  # The program may have a PATH without it.
            state = subprocess.run(command, capture_output=True, check=False, env=where).stdout
        except OSError:  # A bare container has no `ps`.
            return False
    return state.strip()[:1] in (b"T", b"t")


@contextmanager
def _resource_tracker_copy() -> Iterator[int | None]:
    """A descriptor of `multiprocessing`'s resource tracker, if this program has use for one.

    A worker with a tracker of its own would unlink, at its end, the shared memory that it opened.
    """
    module = sys.modules.get("multiprocessing.resource_tracker")
    if module and (module._resource_tracker._fd or "multiprocessing.shared_memory" in sys.modules):  # noqa: SLF001
        descriptor = os.dup(module.getfd())
        try:
            yield descriptor
        finally:
            os.close(descriptor)
    else:
        yield None


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, number)


def _describe_ending(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    hint = (
        " (often the kernel's answer to running out of memory)" if -code == signal.SIGKILL else ""
    )
    return f"was killed by {names.get(-code, f'signal {-code}')}{hint}"


_LIFELINES: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _let_go() -> None:
    """A forked child must not keep its parent's workers alive."""
    for lifeline in _LIFELINES:
        lifeline.close()


after_fork(_let_go)
