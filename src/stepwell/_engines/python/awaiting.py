"""Runs a worker's `async def` envs, each in a task of its own, as a plain asyncio program would.

A request returns with its calls under way. The worker then runs the event loop through
`writer.unfinished`, and takes up further requests as they come. So envs wait side by side,
whichever requests they belong to.

The pool's own code for a step, and the env's wrappers, are plain functions. They run in a greenlet,
which the task suspends while it awaits the env's coroutine.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from contextvars import Context
from functools import partial
from typing import Any

import greenlet

from stepwell._engines.python.async_env import Work, waiting_by
from stepwell._engines.python.calls_under_way import CallsUnderWay, RunningCall
from stepwell._engines.python.event_loop import EventLoop, Resources
from stepwell._engines.python.roster import Member
from stepwell._transport.row_writer import Abandoned, RowWriter
from stepwell._transport.status import DOING, ROW, Doing, Limit

# A thread cannot be killed. Past this many that hang, the late call waits for its own, and so has
# its worker killed.
_MOST_HUNG_THREADS = 2


class _EnvTask:
    """Runs one env's calls in turn, so that a cancel scope or a context variable may span them."""

    def __init__(self, loop: EventLoop, resources: Resources) -> None:
        self.resources = resources
        self.was_cancelled = False  # Between two calls, as by a task group whose child has failed.
        self._jobs: asyncio.Queue[Callable[[], Awaitable[None]]] = asyncio.Queue()
        self._is_over = False
        self.task = loop.create_task(self._serve(), context=resources.context())
        self.submit = self._jobs.put_nowait

    def end(self) -> None:
        self._is_over = True
        self.task.cancel()

    async def _serve(self) -> None:
        with waiting_by(None):
            while not self._is_over:
                try:
                    job = await self._jobs.get()
                except asyncio.CancelledError:
                    self.was_cancelled = True
                else:
                    await job()


class AsyncEnvs:
    def __init__(
        self, writer: RowWriter, members: Mapping[int, Member], limits: Mapping[Doing, Limit]
    ) -> None:
        self._writer, self._members = writer, members
        self._runner = asyncio.Runner(loop_factory=EventLoop)
        self._loop: Any = self._runner.get_loop()
        self._calls = CallsUnderWay(writer, self._loop, limits)
        self._tasks: dict[int, _EnvTask] = {}
        self._hung_threads: list[Future[Any]] = []
        self._is_done: Callable[[], bool] = bool  # Whether to stop the event loop.
        self._report_is_due = False
        self._escaped: BaseException | None = None

    def is_busy(self, row: int) -> bool:
        return row in self._calls.by_row

    def start(self, row: int, ticket: int, doing: Doing, function: Callable[[], None]) -> None:
        """Begin a step or a reset. `function` makes the call and answers the row."""
        call = RunningCall(row, ticket, doing)
        self._submit(call, partial(self._in_greenlet, call, function))
        self._writer.unfinished = self._carry_on

    def wait_for(self, coroutine: Work) -> Any:
        """Await a coroutine of the env that the status shows, outside of its steps and resets."""
        status = self._writer.status
        call = RunningCall(int(status[ROW]), self._writer.ticket, Doing(int(status[DOING])))
        outcome: Future[Any] = Future()

        async def deliver() -> None:
            try:
                outcome.set_result(await self._await(call, coroutine))
            except BaseException as error:
                outcome.set_exception(error)

        self.finish(call.row)
        self._submit(call, deliver)
        try:
            self.finish(call.row)
        finally:
            self._calls.show(call)
        return outcome.result()

    def finish(self, row: int) -> None:
        """Wait for the env's call, unless this is a part of it."""
        if self.is_busy(row) and not self._loop.is_running():
            self._run(lambda: not self.is_busy(row))

    def idle(self, until_readable: int) -> None:
        """Run the envs' background tasks until the next request makes the descriptor readable."""
        self._run(bool, until_readable)
        self._rest()

    def forget(self, row: int) -> None:
        """End the task of an env that has been closed."""
        if (task := self._tasks.pop(row, None)) is not None:
            task.end()

    def close(self) -> None:
        for row in list(self._tasks):
            self.forget(row)
        self._runner.close()

    # One call

    def _submit(self, call: RunningCall, work: Callable[[], Awaitable[None]]) -> None:
        if call.row not in self._tasks:
            resources = Resources(partial(self._run_callback, call.row))
            self._tasks[call.row] = _EnvTask(self._loop, resources)
        self._calls.add(call)
        self._tasks[call.row].submit(partial(self._carry_out, call, work))

    async def _carry_out(self, call: RunningCall, work: Callable[[], Awaitable[None]]) -> None:
        resources = self._tasks[call.row].resources
        try:
            resources.call = call
            self._calls.begin(call, call.doing)
            await work()
        except Abandoned:
            pass
        except BaseException as error:  # Of a signal handler, on the inline backend.
            self._escaped = error
        finally:
            resources.call = None
            self._calls.remove(call)
            if not self._report_is_due:  # One for all that end in this turn of the event loop.
                self._report_is_due = True
                self._loop.call_soon(self._report, context=Context())

    async def _in_greenlet(self, call: RunningCall, function: Callable[[], None]) -> None:
        parent = greenlet.getcurrent()

        def run() -> None:
            with waiting_by(parent.switch):
                function()

        child = greenlet.greenlet(run)
        child.gr_context = parent.gr_context
        coroutine = child.switch()
        while not child.dead:
            if (doing := Doing(int(self._writer.status[DOING]))) is not call.doing:
                self._calls.begin(call, doing)  # An autoreset has a clock of its own.
            try:
                resume = partial(child.switch, await self._await(call, coroutine))
            except BaseException as error:
                resume = partial(child.throw, type(error), error, error.__traceback__)
            self._calls.show(call)
            coroutine = resume()

    async def _await(self, call: RunningCall, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Whatever the env's coroutine makes of being cancelled for its time, the call fails."""
        env = self._tasks[call.row]
        if env.was_cancelled and call.doing in (Doing.STEPPING, Doing.RESETTING, Doing.CALLING):
            env.was_cancelled = False
            coroutine.close()
            raise RuntimeError("its task was cancelled between two calls")
        call.awaiting = env.task, coroutine
        self._calls.show(call)
        try:
            return coroutine.close() if call.overdue else await coroutine
        finally:
            if call.overdue:
                env.task.uncancel()
                await self._clear_up(env.resources, call)
            call.awaiting = None
            if call.overdue:
                raise call.overdue

    async def _clear_up(self, resources: Resources, call: RunningCall) -> None:
        """End what a late call has left running. After a step or a reset, its env is given up."""
        resources.kill_processes(of_all_calls=call.doing is not Doing.CALLING)
        threads = resources.threads_of_call()
        self._hung_threads = [each for each in self._hung_threads + threads if not each.done()]
        if threads and len(self._hung_threads) > _MOST_HUNG_THREADS:
            with suppress(asyncio.CancelledError):
                await asyncio.gather(*map(asyncio.wrap_future, threads), return_exceptions=True)

    def _run_callback(self, row: int, callback: Callable[..., None], *args: Any) -> None:
        if (member := self._members.get(row)) is not None:
            callback = member.around(callback)
        with self._calls.running(row):
            callback(*args)

    def _report(self) -> None:
        self._report_is_due = False
        self._writer.report()
        if self._escaped or self._is_done():
            self._loop.stop()

    # Running the event loop

    def _run(self, is_done: Callable[[], bool], interruption: int | None = None) -> None:
        """Run the loop until `is_done` holds after a call, or the descriptor is readable."""
        watching = nullcontext() if interruption is None else self._loop.stopped_by(interruption)
        try:
            self._is_done = is_done
            with watching, self._calls.in_loop():
                while not (is_done() or self._escaped):
                    self._loop.run_forever()
                    if interruption is not None:
                        break
        except BaseException:  # Ctrl-C on the inline backend may have ended a task.
            for row in [row for row, each in self._tasks.items() if each.task.done()]:
                self.forget(row)
                if self.is_busy(row):
                    self._calls.remove(self._calls.by_row[row])
            raise
        finally:
            self._is_done = bool
        if (escaped := self._escaped) is not None:
            self._escaped = None
            raise escaped

    def _carry_on(self, interruption: int | None) -> None:
        self._run(lambda: not self._calls.by_row, interruption)
        self._rest()

    def _rest(self) -> None:
        if not self._calls.by_row:
            self._writer.unfinished = None
        self._writer.rest()
        self._writer.report()
