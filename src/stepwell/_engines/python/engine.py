"""The engine for Python envs. Plain ones run in turn, and `async def` ones on an event loop."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import thread_time
from typing import TYPE_CHECKING, Any

from stepwell._engines.base import Engine
from stepwell._engines.python.async_env import waiting_by
from stepwell._engines.python.generators import holds_generators, leaving_no_trace
from stepwell._engines.python.roster import Block, Env, Member, Roster
from stepwell._engines.python.stepper import Stepper
from stepwell._engines.python.tasks import ResetWithNextTask, ResetWithTasks
from stepwell._errors import UsageError
from stepwell._state.copying.reseeding import reseed
from stepwell._state.snapshot import pack, unpack
from stepwell._system import monotonic
from stepwell._system.signals import pass_on_if_from_handler
from stepwell._transport.inbox import Inbox, TakeUp
from stepwell._transport.messages import Description, Failure, Setter, Spaces, Work
from stepwell._transport.row_writer import RowWriter
from stepwell._transport.status import TICKET, Doing, Limit

if TYPE_CHECKING:
    from stepwell._engines.python.awaiting import AsyncEnvs

# Saving states before resets may take a fiftieth of the time, averaged over so many seconds.
_WORK_PER_SAVE, _CREDIT_SECONDS = 50, 5.0


class PythonEngine(Engine):
    """`limits` are for `async def` calls, which the worker cancels by itself."""

    def __init__(
        self,
        block: Block,
        limits: Mapping[Doing, Limit],
        writer: RowWriter,
        setters: Mapping[int, Mapping[str, Setter]],
    ) -> None:
        super().__init__(writer, setters)
        self._roster, self._limits = Roster(block, writer, setters), limits
        self._owing_a_save: set[int] = set()  # These are saved before their next reset in any case.
        self._next_save = -math.inf
        self._leaving_no_trace: Callable[[Any], Any] = (
            leaving_no_trace if block.isolate_rng else _as_it_is
        )
        self._async_envs: AsyncEnvs | None = None
        writer.wait_for = lambda coroutine: self._awaiting().wait_for(coroutine)

    def describe(self) -> Description:
        return self._roster.describe()

    def open(self, num_envs: int, *, build: bool) -> None:
        self._stepper = Stepper(self.writer, self._roster)
        hot_path = self._stepper.accelerated()
        self._serve, self._step_rows = map(self._leaving_no_trace, (hot_path.serve, hot_path.step))
        if build:
            self._roster.build_all(num_envs)

    def own_spaces(self) -> dict[int, Spaces]:
        return self._roster.own_spaces()

    def env(self, row: int) -> Env:
        self._finish(row)
        return self._roster.member(row).env

    def as_call_of(self, row: int, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        member = self._roster.member(row)

        def call(env: Any) -> Any:
            with waiting_by(self.writer.awaited):
                return member.call(function, env)

        return call

    def close(self) -> dict[int, Failure]:
        if self.writer.unfinished:
            self.writer.unfinished(None)
        try:
            return self._roster.close()
        finally:
            # The writer outlives the shared memory, and these must not.
            self.writer.wait_for = self.writer.idle = None
            if self._async_envs is not None:
                self._async_envs.close()

    # Saved states

    def identity(self, row: int) -> str:
        member = self._roster.member(row)
        lines = member.copier.identity().splitlines()
        if member.generators:  # The first release wrote this into its snapshots.
            lines += [f"{line}, with isolate_rng" for line in lines]
        return "\n".join(lines)

    def save(self, row: int, *, partly: bool = False) -> bytes:
        self._finish(row)
        member = self._roster.member(row)
        generators = member.generators.save() if member.generators else {}
        state = member.copier.save(member.env, partly=partly)
        member.copier.tidy()
        return pack({"partly": partly, **state, **generators})

    def load(self, row: int, state: bytes) -> None:
        self._finish(row)
        saved = unpack(state)
        if holds_generators(saved) and not self._roster.member(row).generators:
            raise UsageError(
                "the snapshot holds the env's own global generators, but this pool's envs share "
                "them. Leave out isolate_rng=False and backend='thread'."
            )
        present = self._roster.members.get(row)
        # What a state lacks has to be as in a new env.
        if saved["partly"] or (present and not present.copier.can_load()):
            self.discard(row)
        member = self._roster.sound_member(row)
        member.failed = True  # Until all of it is loaded.
        member.take_on(member.copier.load(saved))
        member.copier.tidy()
        if member.generators:
            member.generators.load(saved)
        member.failed = member.newly_built = False
        if member.is_async:
            self._awaiting()

    def reseed(self, row: int, seed: int) -> None:
        member = self._roster.member(row)
        reseed(member.env, seed)
        member.seed_generators(seed)

    def discard(self, row: int) -> None:
        self._roster.discard(row)

    def rebuild(self, row: int) -> None:
        self._roster.sound_member(row)

    def save_before_resets(self, row: int, keep: Callable[[bytes], None]) -> None:
        member = self._roster.member(row)
        self._owing_a_save.add(row)
        if member.calls_back or member.is_async:  # Its reset may end during a later request.
            return
        reset, member.calls_back = member.reset, True

        def save_and_reset(**arguments: Any) -> Any:
            if row not in self._owing_a_save and monotonic() < self._next_save:
                return reset(**arguments)
            self._owing_a_save.discard(row)
            started = thread_time()
            try:
                state: bytes | None = self.save(row, partly=True)
            except Exception as error:  # The reset is the caller's, and must not fail of this.
                pass_on_if_from_handler(error)
                state = None
            pause = (thread_time() - started) * _WORK_PER_SAVE
            self._next_save = max(self._next_save, monotonic() - _CREDIT_SECONDS) + pause
            result = reset(**arguments)
            if state and member.copier.has_outlived_its_gaps(member.env):
                keep(state)
            else:  # It is tried again at the next checkpoint.
                member.reset, member.calls_back = reset, False
            return result

        member.reset = save_and_reset

    # Tasks

    def give_tasks(
        self,
        rows: Sequence[int],
        tasks: Sequence[Mapping[str, Any]] | None,
        places: Sequence[int],
        stride: int,
    ) -> bool:
        for row, place in zip(rows, places, strict=True):
            if (member := self._roster.members.get(row)) is None:
                continue
            if isinstance(member.reset, ResetWithTasks | ResetWithNextTask):
                member.reset = member.reset.reset
            if tasks is not None:
                member.reset = ResetWithTasks(member.reset, tasks, place, stride)
        return True

    def follow_next_tasks(self, rows: Sequence[int]) -> bool:
        for row in rows:
            if (member := self._roster.members.get(row)) is not None:
                member.reset = ResetWithNextTask(member.reset, self.writer.board, row)
        return True

    # Steps and resets

    def serve(self, inbox: Inbox, take_up: TakeUp) -> bytes | None:
        if self._async_envs is not None:
            self._async_envs.idle(inbox.descriptor)
            return inbox.read()
        rest: bytes | None = self._serve(inbox, take_up)
        return rest

    def step(self, rows: Sequence[int], work: Work) -> None:
        if self._async_envs is not None:
            members = self._roster.members
            awaited = {row: None for row in rows if row in members and members[row].is_async}
            for row in awaited:
                step = partial(self._stepper.step, [row], work)
                self._async_envs.start(row, work.ticket, Doing.STEPPING, step)
            rows = [row for row in rows if row not in awaited]
        if rows:
            self._step_rows(rows, work)

    def reset(self, rows: Sequence[int], work: Work) -> None:
        self._leaving_no_trace(self._reset_each)(rows, work)

    def _reset_each(self, rows: Sequence[int], work: Work) -> None:
        for row in rows:
            self._finish(row)  # A request that this one replaces still runs.
            self.writer.status[TICKET] = work.ticket
            try:
                member = self._roster.sound_member(row)
            except BaseException as error:
                self._stepper.fail(row, error)
                continue
            if member.is_async:
                reset = partial(self._reset_one, row, member, work)
                self._awaiting().start(row, work.ticket, Doing.RESETTING, reset)
            else:
                self._reset_one(row, member, work)

    def _reset_one(self, row: int, member: Member, work: Work) -> None:
        try:
            started = self.writer.begin(Doing.RESETTING, row)
            result = member.reset(**self._reset_arguments(row, member, work))
            self._stepper.record_reset(row, result, started)
        except BaseException as error:
            self._stepper.fail(row, error)
        else:
            self.writer.answer(row)

    def _reset_arguments(self, row: int, member: Member, work: Work) -> dict[str, Any]:
        seed = self.writer.seed_for(row, work.seeds.get(row), newly_built=member.newly_built)
        member.newly_built = False
        if seed is not None:
            member.seed_generators(seed)
        if row not in work.attached:  # Envs written for SB3 need not take `options` at all.
            return {"seed": seed}
        # A copy, because an env may pop its options, and in one process they are not pickled.
        return {"seed": seed, "options": dict(work.attached[row].open())}

    # Envs that are `async def`

    def is_awaiting(self, row: int) -> bool:
        return self._async_envs is not None and self._async_envs.is_busy(row)

    def _finish(self, row: int) -> None:
        if self._async_envs is not None:
            self._async_envs.finish(row)

    def _awaiting(self) -> "AsyncEnvs":
        """Return what runs the `async def` envs. Few pools need asyncio, so it is imported late."""
        if self._async_envs is None:
            from stepwell._engines.python.awaiting import AsyncEnvs

            self._async_envs = AsyncEnvs(self.writer, self._roster.members, self._limits)
            self._roster.on_closed = self._async_envs.forget
            self.writer.idle = self._async_envs.idle
        return self._async_envs


def _as_it_is(function: Any) -> Any:
    return function
