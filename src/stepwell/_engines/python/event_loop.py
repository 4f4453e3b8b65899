"""A worker's event loop, which knows for which env each callback, thread and subprocess is."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar, copy_context
from typing import Any

from stepwell._system import processes
from stepwell._system.event_loop import SystemLoop
from stepwell._system.signals import LONGEST_SLEEP


class Resources:
    """What one env has started. `run(callback, *args)` runs each of its callbacks."""

    def __init__(self, run: Callable[..., None]) -> None:
        self.run = run
        self.call: object = None  # The call under way. It is noted with all that it starts.
        self.processes: dict[asyncio.SubprocessTransport, object] = {}
        self.threads: dict[Future[Any], object] = {}

    def context(self) -> Context:
        """Return a context for the env's task, which the tasks that it starts inherit."""
        context = copy_context()
        context.run(_resources.set, self)
        return context

    def kill_processes(self, *, of_all_calls: bool) -> None:
        for process, call in self.processes.items():
            if process.get_returncode() is None and (of_all_calls or call is self.call):
                processes.kill_tree(process.get_pid())

    def threads_of_call(self) -> list[Future[Any]]:
        return [thread for thread, call in self.threads.copy().items() if call is self.call]


_resources: ContextVar[Resources | None] = ContextVar("resources", default=None)


class EventLoop(SystemLoop):
    def __init__(self) -> None:
        super().__init__()
        self.set_default_executor(_ThreadPerJob())
        self._wake_up()

    def _wake_up(self) -> None:
        """Python notices a signal that comes just before it sleeps only afterwards."""
        self.call_later(LONGEST_SLEEP, self._wake_up)

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        if (resources := _resources.get() if context is None else context.get(_resources)) is None:
            return super().call_soon(callback, *args, context=context)
        return super().call_soon(resources.run, callback, *args, context=context)

    async def subprocess_exec(self, *args: Any, **kwargs: Any) -> Any:
        return _noted(await super().subprocess_exec(*args, **kwargs))

    async def subprocess_shell(self, *args: Any, **kwargs: Any) -> Any:
        return _noted(await super().subprocess_shell(*args, **kwargs))


def _noted(pair: tuple[asyncio.SubprocessTransport, Any]) -> Any:
    if (resources := _resources.get()) is not None:
        running = {p: call for p, call in resources.processes.items() if p.get_returncode() is None}
        resources.processes = running | {pair[0]: resources.call}
    return pair


class _ThreadPerJob(ThreadPoolExecutor):
    """In a pool of threads, one env's jobs would wait for another's, and a hung one for ever."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        if (resources := _resources.get()) is not None:
            resources.threads[future] = resources.call
            future.add_done_callback(resources.threads.pop)

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="asyncio", daemon=True).start()
        return future
