"""A fresh interpreter per worker: the default, and the backend that can enforce time limits."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from stepwell._backends.base import Backend, BackendOptions, Link
from stepwell._backends.process_link import ProcessLink
from stepwell._backends.process_main import STACK_SIGNAL, WAITS_HEADING, Inheritance
from stepwell._backends.ray.connection import joining_variables
from stepwell._backends.warden import Warden
from stepwell._platform import MARK_PREFIX, kill_family, nameless_file, usable_cores

# The path has to be right before stepwell itself can be imported.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from stepwell._backends.process_main import main; main()"
)
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
_STACK_WAIT = 0.25
_EXIT_WAIT = 5.0  # A killed process can linger in the kernel, on a dead disk or a wedged GPU.


class WorkerProcess:
    """The interpreter of one worker, and all that it starts. It inherits `descriptors`."""

    def __init__(
        self,
        inheritance: Inheritance,
        environment: Mapping[str, str],
        warden: Warden,
        descriptors: Sequence[int],
    ) -> None:
        self._warden = warden
        self._mark = MARK_PREFIX + os.urandom(8).hex()
        self._ending: str | None = None
        with ExitStack() as ours, ExitStack() as theirs:
            self._stack_file = nameless_file()
            ours.callback(os.close, self._stack_file)
            start_file = nameless_file()
            theirs.callback(os.close, start_file)
            inheritance.write(start_file)
            shared = (self._stack_file, start_file, *descriptors)
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            arguments = [",".join(map(str, shared)), *inheritance.path]
            self._process = subprocess.Popen(
                [sys.executable, *flags, "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=shared,
                cwd=inheritance.directory,
                env={**environment, self._mark: "1"},
                start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
            )
            self._resources = ours.pop_all()
        warden.watch(self._process.pid, self._mark)

    def is_alive(self) -> bool:
        """Changes nothing, so that an exception from a signal handler can land anywhere in it."""
        if self._process.returncode is not None:
            return False
        try:
            return not os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # The program ignores SIGCHLD, or has reaped the worker itself.
            return False

    def stack(self) -> str:
        if not self.is_alive():
            return self._read_stack()
        self._clear_stack()
        self._process.send_signal(STACK_SIGNAL)
        # The dump comes in many small writes, with no end mark: it is whole when it stops growing.
        dump, deadline = "", time.monotonic() + _STACK_WAIT
        while time.monotonic() < deadline:
            time.sleep(0.005)
            previous, dump = dump, self._read_stack()
            lacks_waits = "in _carry_on" in dump and WAITS_HEADING not in dump
            if "<module>" in dump and dump == previous and not lacks_waits:
                break
        self._clear_stack()
        return dump

    def _read_stack(self) -> str:
        dump = os.pread(self._stack_file, 1 << 16, 0).decode(errors="replace")
        return dump.partition("\nExtension modules:")[0].strip()

    def _clear_stack(self) -> None:
        os.ftruncate(self._stack_file, 0)
        os.lseek(self._stack_file, 0, os.SEEK_SET)

    def kill(self) -> str:
        if self._ending is None:
            self._process.kill()
            kill_family(self._process.pid, self._mark)
            self._warden.forget(self._process.pid, self._mark)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_WAIT)
            self._ending = describe_ending(self._process.returncode)
        return self._ending

    def close(self) -> None:
        self._resources.close()


def describe_ending(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    hint = (
        " (often the kernel's answer to running out of memory)" if -code == signal.SIGKILL else ""
    )
    return f"was killed by {names.get(-code, f'signal {-code}')}{hint}"


class ProcessBackend(Backend):
    remote = True
    descriptors_per_worker = 5
    bytes_per_worker = 20_000_000

    def __init__(self, options: BackendOptions) -> None:
        # Taken once, so that a worker's successor starts as the first one did.
        self._inheritance = Inheritance.here()
        self._environments = [worker_environment(own, sys.argv) for own in options.variables]
        self._warden = Warden()
        super().__init__(options)

    @classmethod
    def default_workers(cls, num_envs: int, step_seconds: float | None) -> int:
        return usable_cores()

    def start(self, index: int) -> Link:
        start = partial(WorkerProcess, self._inheritance, self._environments[index], self._warden)
        return ProcessLink(start, self.shared)

    def disown(self) -> None:
        self._warden.disown()

    def close(self) -> None:
        self._warden.close()
        super().close()


def worker_environment(own: Mapping[str, str], argv: list[str]) -> dict[str, str]:
    return with_thread_caps({**os.environ, **joining_variables(argv), **own})


def with_thread_caps(variables: Mapping[str, str]) -> dict[str, str]:
    # The workers fill the cores already. The BLAS libraries fall back on OpenMP's variable,
    # so where the user has set that one, theirs must not be set over it.
    if "OMP_NUM_THREADS" in variables:
        return dict(variables)
    return dict.fromkeys(_THREAD_VARIABLES, "1") | dict(variables)
