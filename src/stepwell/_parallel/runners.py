"""Runs the items of one `parallel_map` on local workers, which are kept for the next call."""

import os
import sys
import threading
from typing import NamedTuple, Protocol

from stepwell._errors import warn
from stepwell._parallel.host import Outcome
from stepwell._parallel.hosts import Death, Hosts
from stepwell._parallel.jobs import Job, WorkerIsSpoilt, first_item, next_item
from stepwell._system import processes
from stepwell._transport.messages import Failure
from stepwell._worker.inheritance import working_directory


class Runner(Protocol):
    def start(self, index: int, item: bytes) -> None: ...

    def wait(self, timeout: float) -> dict[int, Outcome | Death]:
        """Return the items that have ended since the last call, by their indices."""

    def stop(self) -> None:
        """End the items that are still running."""


class _Workers(NamedTuple):
    hosts: Hosts
    surroundings: object  # What decides where they find modules and files.
    environment: dict[str, str]  # The caller's, when they were started.
    changed: set[str]  # The names whose values have been different since.


class _IdleWorkers:
    """Calls in several threads each take a pool of their own, so none waits for another."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pools: list[_Workers] = []

    def take(self, count: int, surroundings: object) -> _Workers | None:
        """A pool that is too small or in other surroundings ends, since it will be replaced."""
        while True:
            with self._lock:
                if not self._pools:
                    return None
                workers = self._pools.pop()
            if workers.surroundings == surroundings and workers.hosts.count >= count:
                return workers
            workers.hosts.close()

    def put(self, workers: _Workers) -> None:
        with self._lock:
            self._pools.append(workers)


_idle = _IdleWorkers()
processes.after_fork(lambda: _IdleWorkers.__init__(_idle))


def end_idle_workers() -> None:
    _idle.take(0, None)


class WorkerRunner:
    def __init__(self, job: Job, count: int, item_timeout: float | None) -> None:
        surroundings = working_directory(), sys.path[:], job.settings.files
        now = dict(os.environ)
        self._workers = workers = _idle.take(count, surroundings) or _Workers(
            Hosts(count), surroundings, now, set()
        )
        workers.changed.update(name for name, _ in now.items() ^ workers.environment.items())
        self._hosts, self._job = workers.hosts, job
        self._environment = {name: now.get(name) for name in workers.changed}
        self._knowing: set[int] = set()  # The hosts that have taken up the job.
        self._hosts.limit_calls(item_timeout)
        self._free = list(range(count))[::-1]
        self._items: dict[int, tuple[int, bytes]] = {}  # By host.
        self._sent_twice: set[int] = set()

    def start(self, index: int, item: bytes) -> None:
        host = self._free.pop()
        self._items[host] = index, item
        if host in self._knowing:
            self._hosts.start(host, next_item, item)
        else:
            self._hosts.start(host, first_item, self._job, self._environment, item)

    def wait(self, timeout: float) -> dict[int, Outcome | Death]:
        ended = {}
        for host, outcome in self._hosts.wait(timeout).items():
            index, item = self._items.pop(host)
            self._free.append(host)
            if self._is_to_be_repeated(host, index, outcome):
                self.start(index, item)
            else:
                ended[index] = outcome
        return ended

    def _is_to_be_repeated(self, host: int, index: int, outcome: Outcome | Death) -> bool:
        """Return whether the worker was unfit to begin the item."""
        if isinstance(outcome, Death):
            self._knowing.discard(host)
            if outcome.had_begun or index in self._sent_twice:
                return False
            self._sent_twice.add(index)
            return True
        if isinstance(outcome, Failure) and type(error := outcome.exception()) is WorkerIsSpoilt:
            self._hosts.kill([host])
            warn(
                f"items of the last parallel_map changed {error} in their worker, which is "
                "now replaced. Return such values, or begin a cache's name with an underscore."
            )
            return True
        if isinstance(outcome, bytes):
            self._knowing.add(host)
        return False

    def stop(self) -> None:
        self._hosts.stop()
        _idle.put(self._workers)
