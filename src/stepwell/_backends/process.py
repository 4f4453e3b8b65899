"""A fresh interpreter per worker: the default, and the backend that can enforce time limits."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from stepwell._backends.base import Backend, BackendOptions, Link
from stepwell._backends.process_link import ProcessLink
from stepwell._system import machine, mappings, pipes, processes
from stepwell._worker import last_words, process_main, stacks
from stepwell._worker.inheritance import Inheritance, worker_environment


class WorkerProcess:
    """The interpreter of one worker, and all that it starts. It is given what is `shared`."""

    def __init__(
        self,
        inheritance: Inheritance,
        environment: Mapping[str, str],
        shared: Sequence[int | mappings.SharedMemory],
        *,
        detached: bool = False,
    ) -> None:
        with ExitStack() as ours, ExitStack() as theirs:
            line, other_end = pipes.line()
            theirs.callback(pipes.close, other_end)
            self._stacks = stacks.StackReader(ours.enter_context(line))
            self._process = processes.GuardedProcess(
                process_main.__name__,
                inheritance,
                environment,
                (other_end, *shared),
                detached=detached,
            )
            ours.callback(self._process.close)
            self._resources = ours.pop_all()

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def is_stopped(self) -> bool:
        return self._process.is_stopped()

    def stack(self) -> str:
        """If an env keeps the GIL, the stack is known only after `kill`."""
        if self.is_alive():
            return self._stacks.ask()
        return last_words.read(self._process.last_words())

    def kill(self) -> str:
        if self._stacks.unanswered:
            self._process.demand_last_words()
        return self._process.kill()

    def close(self) -> None:
        self._resources.close()


class ProcessBackend(Backend):
    remote = True
    descriptors_per_worker = 7
    bytes_per_worker = 20_000_000

    def __init__(self, options: BackendOptions) -> None:
        # Taken once, so that a worker's successor starts as the first one did.
        self._inheritance = Inheritance.here(options.bounds)
        self._environments = [worker_environment(own, sys.argv) for own in options.variables]
        pipes.fill_standard_streams()
        super().__init__(options)

    @classmethod
    def default_workers(cls, num_envs: int, step_seconds: float | None) -> int:
        return machine.usable_cores()

    def start(self, index: int) -> Link:
        start = partial(WorkerProcess, self._inheritance, self._environments[index])
        return ProcessLink(start, self.shared)
