"""`parallel_map`: parallel work that is safe to start from inside an env."""

import math
import pickle
import reprlib
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, Literal, Protocol, TypedDict, TypeVar, Unpack, overload

from stepwell._errors import UsageError
from stepwell._parallel.host import Outcome
from stepwell._parallel.hosts import CallTimeout, Death, error_of, pack
from stepwell._parallel.jobs import Job
from stepwell._parallel.runners import Runner, WorkerRunner
from stepwell._pool.arguments import check_count, check_flag, check_seconds
from stepwell._system import machine, monotonic
from stepwell._system.clock import RunningClock
from stepwell._system.ray_connection import is_connected
from stepwell._system.signals import LONGEST_SLEEP, pass_on_if_from_handler
from stepwell._values.settings import Settings

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_NAMED = 4


class _RayFunction(Protocol):
    @property
    def remote(self) -> Callable[..., Any]: ...


class _Limits(TypedDict, total=False):
    workers: int | None
    timeout: float | None
    item_timeout: float | None


@overload
def parallel_map(
    function: Callable[[Item], Awaitable[Result]],
    items: Iterable[Item],
    *,
    return_exceptions: Literal[False] = False,
    **limits: Unpack[_Limits],
) -> list[Result]: ...
@overload
def parallel_map(
    function: Callable[[Item], Awaitable[Result]],
    items: Iterable[Item],
    *,
    return_exceptions: bool,
    **limits: Unpack[_Limits],
) -> list[Result | Exception]: ...
@overload
def parallel_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    return_exceptions: Literal[False] = False,
    **limits: Unpack[_Limits],
) -> list[Result]: ...
@overload
def parallel_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    return_exceptions: bool,
    **limits: Unpack[_Limits],
) -> list[Result | Exception]: ...
@overload
def parallel_map(
    function: _RayFunction,
    items: Iterable[Any],
    *,
    return_exceptions: bool = False,
    **limits: Unpack[_Limits],
) -> list[Any]: ...
def parallel_map(
    function: Any,
    items: Iterable[Any],
    *,
    workers: int | None = None,
    timeout: float | None = None,
    item_timeout: float | None = None,
    return_exceptions: bool = False,
) -> list[Any]:
    """Return `[function(item) for item in items]`, computed in other processes.

    In a process that is connected to Ray the items run as tasks that ask for no CPU, outside any
    placement group, so they cannot starve. Elsewhere they run in local workers, which are
    kept for the next call. Lambdas, closures and functions of the main script all work.

    The first item to fail raises its own exception, with a note of the item and the traceback.
    One whose process dies raises `WorkerDied`. However the call ends, no item is left running.

    Args:
        function: Called with one item. It may be `async def`, or `@ray.remote`, whose options
            are not used.
        items: Read to their end before any is run.
        workers: How many items may run at once. By default the usable cores.
        timeout: Seconds for the whole call, starting processes included. Then `EnvTimeout`,
            which here is a `TimeoutError` too.
        item_timeout: Seconds for each item, not counting imports.
            Then its process is killed, and it fails with the same error.
        return_exceptions: Whether an item's exception takes its place in the results.
    """
    if not callable(function):
        raise UsageError(f"parallel_map takes a function first, not {function!r:.80}.")
    if not isinstance(items, Iterable):
        raise UsageError(f"items must be a list or another iterable, not {items!r:.80}.")
    workers = machine.usable_cores() if workers is None else check_count(workers, "workers")
    seconds = check_seconds(timeout, "timeout") or math.inf
    item_timeout = check_seconds(item_timeout, "item_timeout")
    return_exceptions = check_flag(return_exceptions, "return_exceptions")
    listed = list(items)
    job = Job(pack(_plain(function), "the function of parallel_map"), Settings.here())
    packed = [pack(item, f"item {index} of parallel_map") for index, item in enumerate(listed)]
    if not listed:
        return []
    results: list[Any] = [None] * len(listed)
    began, runner = monotonic(), _runner(job, min(workers, len(listed)), item_timeout)
    try:
        for index, outcome in _outcomes(runner, packed, listed, workers, began, seconds):
            try:
                results[index] = _open(outcome, index, listed[index], item_timeout)
            except Exception as error:
                pass_on_if_from_handler(error)
                if not return_exceptions:
                    raise
                results[index] = error
    finally:
        runner.stop()
    return results


def _plain(function: Any) -> Any:
    """The function under `@ray.remote`, whose options would undo what keeps items from starving."""
    remote = getattr(sys.modules.get("ray.remote_function"), "RemoteFunction", ())
    return function._function if isinstance(function, remote) else function  # noqa: SLF001, RUF100


def _runner(job: Job, workers: int, item_timeout: float | None) -> Runner:
    if is_connected():
        from stepwell._parallel.tasks import TaskRunner

        return TaskRunner(job, item_timeout)
    return WorkerRunner(job, workers, item_timeout)


def _outcomes(
    runner: Runner, packed: list[bytes], items: list[Any], most: int, began: float, seconds: float
) -> Iterator[tuple[int, Outcome | Death]]:
    """Run the items, `most` at a time, and yield each one's index and outcome as it ends."""
    clock = RunningClock(ticks_itself=seconds < math.inf)
    running: set[int] = set()
    started = 0
    while running or started < len(packed):
        while started < len(packed) and len(running) < most:
            runner.start(started, packed[started])
            running.add(started)
            started += 1
        if (left := seconds - clock.since(began)) <= 0:
            named = (_spell(index, items[index]) for index in sorted(running)[:_MOST_NAMED])
            raise CallTimeout(
                f"parallel_map finished {started - len(running)} of {len(items)} items within "
                f"timeout={seconds:g}, and stopped the {len(running)} that were running: "
                f"{', '.join(named)}."
            )
        for index, outcome in sorted(runner.wait(min(left, LONGEST_SLEEP)).items()):
            running.remove(index)
            yield index, outcome


def _open(outcome: Outcome | Death, index: int, item: Any, item_timeout: float | None) -> Any:
    """Return what the function returned, or raise what it raised."""
    if isinstance(outcome, bytes):
        return pickle.loads(outcome)
    what = _spell(index, item)
    if not isinstance(outcome, Death):
        raise error_of(outcome, f"{what} of parallel_map")
    if outcome.timed_out:
        raise outcome.error(f"{what} of parallel_map ran past item_timeout={item_timeout:g}.")
    raise outcome.error(f"the worker of parallel_map that ran {what} {outcome.ending}.")


def _spell(index: int, item: Any) -> str:
    return f"item {index} ({reprlib.repr(item)})"
