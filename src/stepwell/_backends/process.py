"""A fresh interpreter per worker: the default, and the backend that can enforce time limits."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack

from stepwell._backends.base import Backend, BackendOptions, Link
from stepwell._backends.process_main import STACK_SIGNAL, WAITS_HEADING, Inheritance
from stepwell._backends.ray.connection import joining_variables
from stepwell._backends.warden import Warden
from stepwell._platform import MARK_PREFIX, kill_family, nameless_file, usable_cores
from stepwell._transport.channel import Channel
from stepwell._transport.memory import SharedMemory
from stepwell._transport.messages import Reply, Request
from stepwell._transport.pulse import PULSE_BYTES, Pulse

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


class ProcessLink(Link):
    read_descriptor: int
    write_descriptor: int

    def __init__(
        self, inheritance: Inheritance, environment: Mapping[str, str], memory: int, warden: Warden
    ) -> None:
        self._warden = warden
        self._mark = MARK_PREFIX + os.urandom(8).hex()
        self._ending: str | None = None
        with ExitStack() as ours, ExitStack() as theirs:
            requests, self.write_descriptor = os.pipe()
            theirs.callback(os.close, requests)
            ours.callback(os.close, self.write_descriptor)
            self.read_descriptor, replies = os.pipe()
            theirs.callback(os.close, replies)
            ours.callback(os.close, self.read_descriptor)
            self._stack_file = nameless_file()
            ours.callback(os.close, self._stack_file)
            start_file = nameless_file()
            theirs.callback(os.close, start_file)
            inheritance.write(start_file)
            pulse_memory = SharedMemory()
            ours.callback(pulse_memory.close)
            self.pulse = Pulse(pulse_memory.map(PULSE_BYTES))
            ours.callback(self.pulse.detach)

            shared = (
                requests,
                replies,
                memory,
                pulse_memory.descriptor,
                self._stack_file,
                start_file,
            )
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
        os.set_blocking(self.read_descriptor, False)
        os.set_blocking(self.write_descriptor, False)
        self._channel = Channel(self.read_descriptor, self.write_descriptor)

    def post(self, request: Request) -> bool:
        return self._channel.send(request)

    def flush(self) -> bool:
        return self._channel.flush()

    def receive(self) -> list[Reply] | None:
        return self._channel.receive()

    def is_alive(self) -> bool:
        return self._process.poll() is None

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
        environment = self._environments[index]
        return ProcessLink(self._inheritance, environment, self.memory.descriptor, self._warden)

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
