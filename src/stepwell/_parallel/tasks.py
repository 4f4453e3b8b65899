"""Runs jobs as Ray tasks that nothing can starve."""

from typing import Any

import ray

from stepwell._parallel.jobs import Death, Job, Outcome, run

# An actor keeps its CPUs while it waits, so a task that needs one may never run. Naming the
# strategy keeps the task out of a placement group that captures its members' tasks.
_task = ray.remote(num_cpus=0, scheduling_strategy="DEFAULT", max_retries=0)(run)


class TaskRunner:
    def __init__(self) -> None:
        self._running: dict[Any, int] = {}

    def start(self, index: int, job: Job) -> None:
        self._running[_task.remote(job)] = index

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
