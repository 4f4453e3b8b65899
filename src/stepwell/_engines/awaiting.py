"""The loop over Python envs, for envs whose `reset` and `step` may be `async def`.

Such an env's call becomes a task, and the request returns with it under way. The worker then runs
the event loop through `writer.unfinished`, and takes up further requests as they come. So envs wait
side by side, whichever requests they belong to. Plain envs run outside the event loop, as ever.
"""

import inspect
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from stepwell._engines.async_env import AsyncEnv, is_async
from stepwell._engines.base import Abandoned
from stepwell._engines.loop import EnvLoop
from stepwell._engines.roster import Member
from stepwell._transport.inbox import Inbox, TakeUp
from stepwell._transport.messages import Failure, Work
from stepwell._transport.status import DOING, ROW, SINCE, TICKET, Doing


@dataclass
class _Call:
    """One row's share of a request."""

    row: int
    ticket: int
    doing: Doing
    since: float = field(default_factory=monotonic)
    held_up: float = 0.0  # The writer's total at that time.
    task: Any = None


class AwaitingLoop(EnvLoop):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._async_envs: dict[int, AsyncEnv] = {}
        self._calls: dict[int, _Call] = {}  # By row, with the oldest clock first.
        self._report_is_due = self._stops_when_done = False
        self._left_loop = monotonic(), 0.0  # When, and the writer's total then.

    def reset(self, rows: Sequence[int], request: Work) -> None:
        members = self._roster.members
        if not self._async_envs and all(
            row in members and not (members[row].newly_built or members[row].failed) for row in rows
        ):
            super().reset(rows, request)
            return
        for row in rows:
            self._finish(row)  # A request that this one replaces still runs.
            self.writer.status[TICKET] = request.ticket
            try:
                member = self._roster.sound_member(row)
                if member.newly_built:
                    self._adopt(row, member)
            except BaseException as error:
                self._stepper.fail(row, error)
                continue
            if row in self._async_envs:
                self._start(_Call(row, request.ticket, Doing.RESETTING), self._reset, request)
            else:
                super().reset([row], request)

    def step(self, rows: Sequence[int], request: Work) -> None:
        if not self._async_envs:
            super().step(rows, request)
            return
        for row in rows:
            if row in self._async_envs:
                self._start(_Call(row, request.ticket, Doing.STEPPING), self._step, request)
        if plain := [row for row in rows if row not in self._async_envs]:
            super().step(plain, request)

    def serve(self, inbox: Inbox, take_up: TakeUp) -> bytes | None:
        return inbox.read() if self._async_envs else super().serve(inbox, take_up)

    def env(self, row: int) -> Any:
        self._finish(row)
        return super().env(row)

    def close(self) -> dict[int, Failure]:
        if self.writer.unfinished:
            self._carry_on(None)
        try:
            return super().close()
        finally:
            for env in self._async_envs.values():
                env.release()

    def _adopt(self, row: int, member: Member) -> None:
        if (earlier := self._async_envs.pop(row, None)) is not None:
            earlier.release()
        if is_async(member.env):
            self._async_envs[row] = AsyncEnv(
                member.env, self.writer.event_loop, lambda call: self._in_view(row, call)
            )

    # One call

    def _start(
        self, call: _Call, work: Callable[..., Coroutine[Any, Any, None]], *args: Any
    ) -> None:
        self._note_absence()
        self._calls[call.row], call.held_up = call, self.writer.seconds_held_up
        call.task = self.writer.event_loop.create_task(self._answer(call, work, args))
        self.writer.unfinished = self._carry_on
        self.writer.waits = self._describe_waits

    async def _answer(
        self, call: _Call, work: Callable[..., Coroutine[Any, Any, None]], args: tuple[Any, ...]
    ) -> None:
        try:
            try:
                await work(call, *args)
            except BaseException as error:
                self._show(call)
                self._stepper.fail(call.row, error)
            else:
                self.writer.answer(call.row)
        except Abandoned:
            pass
        finally:
            del self._calls[call.row]
            self._show_oldest()
            if not self._report_is_due:  # One for all that end in this turn of the event loop.
                self._report_is_due = True
                self.writer.event_loop.call_soon(self._report)

    async def _reset(self, call: _Call, request: Work) -> None:
        self._begin(call, Doing.RESETTING)
        member = self._roster.members[call.row]
        arguments = member.reset_defaults | self._reset_arguments(call.row, member, request)
        result = await self._async_envs[call.row].call("reset", **arguments)
        self._show(call)
        self._stepper.record_reset(call.row, result, call.since)

    async def _step(self, call: _Call, request: Work) -> None:
        row, env = call.row, self._async_envs[call.row]
        self._begin(call, Doing.STEPPING)
        result = await env.call("step", self._stepper.action(row, request))
        self._show(call)
        if self._stepper.record_step(row, result, request.autoreset, call.since):
            self._begin(call, Doing.AUTORESETTING)
            result = await env.call("reset", **self._roster.members[row].reset_defaults)
            self._show(call)
            self._stepper.record_reset(row, result, call.since)

    def _report(self) -> None:
        self._report_is_due = False
        self.writer.report()
        if self._stops_when_done and not self._calls:
            self.writer.event_loop.stop()

    # The status shows the env that is running, which a crash would be blamed on. While all wait,
    # it shows the one that has waited longest, which is the first to pass a time limit.

    def _begin(self, call: _Call, doing: Doing) -> None:
        call.doing, call.since = doing, self.writer.begin(doing, call.row)
        call.held_up = self.writer.seconds_held_up
        self._calls[call.row] = self._calls.pop(call.row)
        self._show(call)

    def _show(self, call: _Call) -> None:
        status = self.writer.status
        self.writer.rest()  # Lest one env be seen with another's clock.
        status[TICKET] = call.ticket
        status[ROW] = call.row
        status[SINCE] = call.since + (self.writer.seconds_held_up - call.held_up)
        status[DOING] = call.doing

    def _show_oldest(self) -> None:
        if self._calls:
            self._show(next(iter(self._calls.values())))
        else:
            self.writer.rest()

    def _in_view(self, row: int, call: Awaitable[Any]) -> Awaitable[Any]:
        isolated = self._roster.members[row].isolated

        def resume(advance: Callable[[Any], Any], value: Any) -> Any:
            if row not in self._calls:  # The caller's own `call`, which the status shows already.
                return advance(value)
            self._show(self._calls[row])
            try:
                return isolated.around(advance)(value) if isolated else advance(value)
            finally:
                self._show_oldest()

        return _Resumed(call, resume)

    def _describe_waits(self) -> str:
        """A thread's stack ends in the event loop, so say what the oldest call is awaiting."""
        if not self._calls:
            return ""
        link: Any = self._async_envs[next(iter(self._calls))].latest
        frames = []
        while inspect.iscoroutine(link) and link.cr_frame is not None:
            frames.append((link.cr_frame, link.cr_frame.f_lineno))
            link = link.cr_await
        return "".join(traceback.StackSummary.extract(frames).format())

    # Running the event loop

    def _finish(self, row: int) -> None:
        if (call := self._calls.get(row)) is not None:
            with self._in_loop():
                self.writer.event_loop.run_until_complete(call.task)

    @contextmanager
    def _in_loop(self) -> Iterator[None]:
        self._note_absence()
        self._show_oldest()
        try:
            yield
        finally:
            self._left_loop = monotonic(), self.writer.seconds_held_up

    def _note_absence(self) -> None:
        """While the worker is busy with a plain env or a call, the awaiting envs' clocks stop."""
        now, (left, held_up) = monotonic(), self._left_loop
        self.writer.seconds_held_up = held_up + (now - left)
        self._left_loop = now, self.writer.seconds_held_up

    def _carry_on(self, interruption: int | None) -> None:
        loop = self.writer.event_loop
        if interruption is not None:
            loop.add_reader(interruption, loop.stop)
        self._stops_when_done = True
        try:
            if self._calls:
                with self._in_loop():
                    loop.run_forever()
        finally:
            self._stops_when_done = False
            if interruption is not None:
                loop.remove_reader(interruption)
        if not self._calls:
            self.writer.unfinished = None
        self.writer.rest()
        self.writer.report()


class _Resumed:
    """Awaits `call`, and runs each stretch of it between two waits through `resume`."""

    def __init__(self, call: Awaitable[Any], resume: Callable[[Any, Any], Any]) -> None:
        self._steps, self._resume = call.__await__(), resume

    def __await__(self) -> Generator[Any, Any, Any]:
        advance: Callable[[Any], Any] = self._steps.send
        value = None
        while True:
            try:
                awaited = self._resume(advance, value)
            except StopIteration as end:
                return end.value
            try:
                advance, value = self._steps.send, (yield awaited)
            except BaseException as error:
                advance, value = self._steps.throw, error
