"""Runs the items of one `parallel_map` as Ray tasks that nothing can starve."""

import asyncio
import inspect
import pickle
from functools import partial
from typing import Any

import ray

from stepwell._parallel.host import Outcome, outcome_of
from stepwell._parallel.hosts import Death
from stepwell._parallel.jobs import Job
from stepwell._parallel.runners import WorkerRunner
from stepwell._system.signals import LONGEST_SLEEP
from stepwell._transport.messages import Failure
from stepwell._transport.status import Doing


def _run(job: Job, item: bytes, item_timeout: float | None) -> Outcome | Death:
    """Ray has no time limit for a task, so an item with one runs in a worker of the task's."""

    def call() -> Any:
        function, argument = pickle.loads(job.function), pickle.loads(item)
        return job.settings.around(to_its_end)(function, argument)

    def to_its_end(function: Any, argument: Any) -> Any:
        result = function(argument)
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    if item_timeout is None:
        return outcome_of(call, partial(Failure.of, doing=Doing.CALLING))
    runner = WorkerRunner(job, 1, item_timeout)
    try:
        runner.start(0, item)
        while not (ended := runner.wait(LONGEST_SLEEP)):
            pass
        return ended[0]
    finally:
        runner.stop()


# An actor keeps its CPUs while it waits, so a task that needs one may never run. Naming the
# strategy keeps the task out of a placement group that captures its members' tasks.
_task = ray.remote(num_cpus=0, scheduling_strategy="DEFAULT", max_retries=0)(_run)


class TaskRunner:
    def __init__(self, job: Job, item_timeout: float | None) -> None:
        self._job, self._item_timeout = job, item_timeout
        self._running: dict[Any, int] = {}

    def start(self, index: int, item: bytes) -> None:
        self._running[_task.remote(self._job, item, self._item_timeout)] = index

    def wait(self, timeout: float) -> dict[int, Outcome | Death]:
        outcomes: dict[int, Outcome | Death] = {}
        for reference in ray.wait(list(self._running), timeout=timeout)[0]:
            index = self._running.pop(reference)
            try:
                outcomes[index] = ray.get(reference)
            except ray.exceptions.RayError as error:
                outcomes[index] = Death(f"was lost ({type(error).__name__}: {error})")
        return outcomes

    def stop(self) -> None:
        for reference in self._running:
            ray.cancel(reference, force=True)
