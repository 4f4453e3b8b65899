"""A fresh interpreter per worker: the default, and the backend that can enforce time limits."""

import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from stepwell._backends import process_main
from stepwell._backends.base import Backend, BackendOptions, Link
from stepwell._backends.inheritance import Inheritance, worker_environment
from stepwell._backends.process_link import ProcessLink
from stepwell._backends.process_main import STACK_SIGNAL, WAITS_HEADING
from stepwell._backends.warden import GuardedProcess, fill_standard_streams
from stepwell._platform import nameless_file, usable_cores

_STACK_WAIT = 0.25


class WorkerProcess:
    """The interpreter of one worker, and all that it starts. It inherits `descriptors`."""

    def __init__(
        self,
        inheritance: Inheritance,
        environment: Mapping[str, str],
        descriptors: Sequence[int],
        *,
        detached: bool = False,
    ) -> None:
        with ExitStack() as ours:
            self._stack_file = nameless_file()
            ours.callback(os.close, self._stack_file)
            shared = (self._stack_file, *descriptors)
            self._process = GuardedProcess(
                process_main.__name__, inheritance, environment, shared, detached=detached
            )
            ours.callback(self._process.close)
            self._resources = ours.pop_all()

    def is_alive(self) -> bool:
        return self._process.is_alive()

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
        return self._process.kill()

    def close(self) -> None:
        self._resources.close()


class ProcessBackend(Backend):
    remote = True
    descriptors_per_worker = 6
    bytes_per_worker = 20_000_000

    def __init__(self, options: BackendOptions) -> None:
        # Taken once, so that a worker's successor starts as the first one did.
        self._inheritance = Inheritance.here()
        self._environments = [worker_environment(own, sys.argv) for own in options.variables]
        fill_standard_streams()
        super().__init__(options)

    @classmethod
    def default_workers(cls, num_envs: int, step_seconds: float | None) -> int:
        return usable_cores()

    def start(self, index: int) -> Link:
        start = partial(WorkerProcess, self._inheritance, self._environments[index])
        return ProcessLink(start, self.shared)
