"""A worker's handling of requests, the same on every backend."""

import mmap
from collections.abc import Callable
from typing import Any, ClassVar

from stepwell._engines.base import Engine
from stepwell._engines.python.generators import GlobalSeeder
from stepwell._transport.board import Board
from stepwell._transport.inbox import Inbox
from stepwell._transport.messages import (
    Assignment,
    Call,
    Called,
    Close,
    Describe,
    Described,
    EnvsClosed,
    FailedToStart,
    Failure,
    Op,
    Open,
    Opened,
    Play,
    Query,
    Rebuild,
    Replay,
    Replayed,
    Request,
    TakeCheckpoint,
    TakeSnapshot,
    Unsendable,
    Work,
)
from stepwell._transport.row_writer import Abandoned, RowWriter
from stepwell._transport.status import ROW, WHOLE_BLOCK, Doing
from stepwell._values.initializer import initialize
from stepwell._values.pickling import Sealed
from stepwell._values.settings import without_repeats
from stepwell._values.spaces import Layout
from stepwell._worker.rewinder import Rewinder
from stepwell._worker.runner import LocalRunner


class Worker:
    def __init__(
        self,
        writer: RowWriter,
        get_memory: Callable[[int], mmap.mmap],
        *,
        remote: bool,
        settle_in: Callable[[], None] = lambda: None,
    ) -> None:
        """`settle_in` runs after the pool's initializer, and before any env is built."""
        self._settle_in = settle_in
        self.writer = writer
        self.closed = False
        self._get_memory, self._remote = get_memory, remote
        self._engine: Engine | None = None
        self.is_open = False

    def serve(self, inbox: Inbox) -> bytes | None:
        """Wait for requests, and return the bytes of those that the engine has left."""
        return self.engine.serve(inbox, self._take_up_packed) if self.is_open else inbox.read()

    def _take_up_packed(self, packed: bytes) -> bool:
        self.take_up(Work.unpack(packed))
        return not self.writer.unfinished

    def handle(self, request: Request) -> None:
        """Carry out one request."""
        self.take_up(request)
        self._finish()

    def _finish(self) -> None:
        if self.writer.unfinished:
            self.writer.unfinished(None)

    def take_up(self, request: Request) -> None:
        """Begin a request. Envs that await something are left to `writer.unfinished`."""
        try:
            self._HANDLERS[type(request)](self, request)
        except Abandoned:
            pass
        except BaseException:
            if not self._remote:  # A process dies of this, and its status must still show where.
                self._rest()
            raise
        self._rest()

    def _rest(self) -> None:
        self.writer.rest()
        self.writer.report()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            self.writer.begin(Doing.BUILDING, 0)
            self._engine = self._assignment.make_engine(self.writer, self._assignment.setters)
        return self._engine

    def _on_assignment(self, request: Assignment) -> None:
        self._assignment = request
        self.all_rows = range(len(request.rows))
        # The generators of a worker that is no process are the caller's.
        self._seeder = GlobalSeeder(request.rows.start, request.seed) if self._remote else None

    def _initialize(self) -> None:
        if (sealed := self._assignment.initializer) is not None:
            self.writer.begin(Doing.INITIALIZING, WHOLE_BLOCK)
            initialize(sealed.open, without_repeats)
        self._settle_in()

    def _on_describe(self, request: Describe) -> None:
        try:
            self._initialize()
            description = Sealed(self.engine.describe(), remote=self._remote)
        except BaseException as error:
            self._fail_to_start(error)
        else:
            self.writer.send(Described(description))

    def _on_open(self, request: Open) -> None:
        if not request.build:
            self._initialize()
        # Loading the spaces can run the user's code, so a death here counts as a failure.
        self.writer.begin(Doing.BUILDING, 0)
        description, assignment = request.description.open(), self._assignment
        layouts = Layout(description.observation_space), Layout(description.action_space)
        board = Board(
            *layouts,
            assignment.reward_shape,
            assignment.num_envs,
            assignment.rows,
            self._get_memory,
        )
        self.writer.attach(board, assignment)
        try:
            self.engine.open(assignment.envs_on_machine or assignment.num_envs, build=request.build)
            own_spaces = Sealed(self.engine.own_spaces(), remote=self._remote)
            identities = [self.engine.identity(row) for row in self.all_rows if request.build]
        except BaseException as error:
            if not request.build:  # A successor that cannot even open ends, which is reported.
                raise
            self._fail_to_start(error)
        else:
            self._runner = LocalRunner(self.engine, self.all_rows, self._finish)
            self._rewinder = Rewinder(self._runner)
            self.is_open = True
            if request.build:
                self.writer.send(Opened(own_spaces, identities))

    def _fail_to_start(self, error: BaseException) -> None:
        row = max(int(self.writer.status[ROW]), 0)
        self.writer.send(FailedToStart(row, self.writer.failure(error)))

    def _on_work(self, work: Work) -> None:
        self.writer.take_up(work.ticket, work.eager)
        if work.op is Op.RESET:
            if self._seeder is not None and work.seeds:
                self._seeder.follow(work.seeds)
            self.engine.reset(work.rows or self.all_rows, work)
        elif work.op is Op.RESTORE:
            self._rewinder.restore(work.rows or self.all_rows, work)
        else:
            self.engine.step(work.rows or self.all_rows, work)

    def _on_replay(self, request: Replay) -> None:
        failures = self._rewinder.replay(request.histories, request.ticket, {}, is_awaited=False)
        self.writer.send(Replayed(request.ticket, list(request.histories), failures))

    def _on_snapshot(self, request: TakeSnapshot) -> None:
        self._answer(request, lambda row: self._rewinder.save(row, request.ticket), remote=False)

    def _on_checkpoint(self, request: TakeCheckpoint) -> None:
        checkpoint = self._rewinder.checkpoint
        self._answer(request, lambda row: checkpoint(row, request.ticket), remote=False)

    def _on_rebuild(self, request: Rebuild) -> None:
        self._answer(request, lambda row: self._rewinder.rebuild(row, request.ticket), remote=False)

    def _on_play(self, request: Play) -> None:
        def play(row: int) -> Any:
            with self._runner.running():
                self.writer.take_up(request.ticket, eager=False)
                self.writer.begin(Doing.PLAYING, WHOLE_BLOCK)
                return request.function.open()(self._runner, request.ticket)

        self._answer(request, play, remote=self._remote)

    def _on_call(self, request: Call) -> None:
        def call(row: int) -> Any:
            env, function = self.engine.env(row), request.functions[row]
            self.writer.begin(Doing.IMPORTING, row)
            opened = function.open()
            self.writer.begin(Doing.CALLING, row)
            result = self.writer.awaited(self.engine.as_call_of(row, opened)(env))
            if request.sets is not None:
                self._assignment.setters.setdefault(row, {})[request.sets] = function
            return result

        self._answer(request, call, remote=self._remote)

    def _answer(self, query: Query, function: Callable[[int], Any], *, remote: bool) -> None:
        """Send what `function` returns for each row. Plain data needs no `remote` pickling."""
        self.writer.take_up(query.ticket, eager=False)
        results = {row: self._result_of(function, row, remote) for row in query.rows}
        self.writer.send(Called(query.ticket, results))

    def _result_of(
        self, function: Callable[[int], Any], row: int, remote: bool
    ) -> Sealed[Any] | Failure | Unsendable:
        try:
            result = function(row)
        except BaseException as error:
            return self.writer.failure(error)
        try:
            return Sealed(result, remote=remote)
        except Exception as error:
            return Unsendable(f"{type(error).__name__}: {error}")

    def _on_close(self, request: Close) -> None:
        self.closed = True
        failures = {} if self._engine is None else self._engine.close()
        # The engine and the writer point into the shared memory, which is about to be unmapped.
        self._engine = None
        vars(self).pop("_rewinder", None)
        vars(self).pop("_runner", None)
        self.writer.detach()
        self.writer.send(EnvsClosed(failures))

    _HANDLERS: ClassVar[dict[type, Callable[["Worker", Any], None]]] = {
        Assignment: _on_assignment,
        Describe: _on_describe,
        Open: _on_open,
        Work: _on_work,
        Call: _on_call,
        TakeSnapshot: _on_snapshot,
        TakeCheckpoint: _on_checkpoint,
        Rebuild: _on_rebuild,
        Play: _on_play,
        Replay: _on_replay,
        Close: _on_close,
    }
