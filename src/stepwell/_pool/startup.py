"""Brings the workers from nothing to envs that are built and a board that is shared."""

from collections.abc import Callable, Sequence

from stepwell._backends import Backend
from stepwell._errors import StallWarning, UsageError, name_envs, warn
from stepwell._pool.deadlines import Deadlines
from stepwell._pool.faults import TRY_INITIALIZER, Fault, Loss, compose_error
from stepwell._pool.limits import check_board_fits
from stepwell._pool.rows import Blocks
from stepwell._pool.stalls import StallTimer
from stepwell._pool.supervisor import Supervisor
from stepwell._system import monotonic, pipes
from stepwell._transport.board import Board
from stepwell._transport.messages import (
    Assignment,
    Describe,
    Described,
    Description,
    FailedToStart,
    Notice,
    Open,
    Opened,
    Reply,
    Request,
    Spaces,
)
from stepwell._values.pickling import Sealed
from stepwell._values.spaces import Layout


class Startup:
    """The supervisor's listener until the envs are built.

    The spaces are known only to an env, and envs live in workers. So each worker builds its first
    env, the board is sized from env 0, and then the workers build the rest.
    """

    def __init__(
        self,
        backend: Backend,
        blocks: Blocks,
        assignments: list[Assignment],
        deadlines: Deadlines,
        stall_after: float | None,
    ) -> None:
        self.supervisor = Supervisor(backend, blocks, assignments, deadlines)
        self.own_spaces: dict[int, Spaces] = {}
        self.identities: list[str] = []
        self._suggests_initializer = backend.remote and not assignments[0].initializer
        self._opened: dict[int, Opened] = {}
        self._blocks, self._stall_after = blocks.ranges, stall_after
        self._board: Board | None = None
        self._pending: set[int] = set()
        self._descriptions: dict[int, Sealed[Description]] = {}
        self._faults: dict[int, Fault] = {}
        self._notices: list[Callable[[], None]] = []

    def run(
        self, seeds: Sequence[int | None], reward_shape: tuple[int, ...]
    ) -> tuple[Sealed[Description], Board]:
        supervisor, num_envs = self.supervisor, self.supervisor.blocks.num_envs
        self._ask_all(lambda worker: supervisor.start(worker, self))
        sealed = self._descriptions[0]
        description = sealed.open()
        layouts = Layout(description.observation_space), Layout(description.action_space)
        check_board_fits(*layouts, num_envs)
        get_memory = supervisor.backend.shared.memory.map
        board = Board(*layouts, reward_shape, num_envs, range(num_envs), get_memory)
        self._board = supervisor.backend.board = board
        board.seeds[:] = [0 if seed is None else seed % 2**62 + 1 for seed in seeds]
        self._ask_all(lambda worker: supervisor.post(worker, Open(sealed, build=True), self))
        for worker, opened in sorted(self._opened.items()):
            rows = self._blocks[worker]
            self.own_spaces |= {rows[row]: own for row, own in opened.own_spaces.open().items()}
            self.identities += opened.identities
        return sealed, board

    def abandon(self) -> None:
        """End the workers of a pool that did not start."""
        last_notices = self.supervisor.close(self._board.release if self._board else lambda: None)
        for issue in (*self._notices, *(last_notices or ())):
            issue()

    def _ask_all(self, ask: Callable[[int], object]) -> None:
        supervisor = self.supervisor
        self._pending = set(range(len(self._blocks)))
        for worker in range(len(self._blocks)):
            with supervisor.critical:
                ask(worker)
        started, timer = monotonic(), StallTimer()
        while True:
            supervisor.attend(self, monotonic())  # The caller does nothing but wait.
            while self._notices:
                self._notices.pop(0)()
            if self._faults:
                raise compose_error(self._faults, sorted, _name, self._advice())
            if not self._pending:
                return
            seconds = monotonic() - started
            if self._stall_after and timer.is_due(seconds, self._stall_after):
                rows = [row for worker in sorted(self._pending) for row in self._blocks[worker]]
                what = f"{name_envs(rows)} to be built"
                warn(supervisor.describe_stall(what, rows, _name, seconds), StallWarning)
            pipes.poll(supervisor.waiters.watched, max(supervisor.next_patrol - monotonic(), 0.0))

    def _advice(self) -> str:
        unexplained = any(
            fault.failure is not None
            and not isinstance(fault.failure.exception(), UsageError)
            and TRY_INITIALIZER not in fault.headline
            for fault in self._faults.values()
        )
        hint = f" {TRY_INITIALIZER}" if unexplained and self._suggests_initializer else ""
        return f"The pool was not started.{hint}"

    def introduction(self) -> Request:
        return Describe()

    def on_reply(self, worker: int, reply: Reply) -> None:
        if type(reply) is FailedToStart:
            row = self._blocks[worker][reply.row]
            self._faults[row] = Fault.raised(row, reply.failure)
        elif type(reply) is Described:
            self._descriptions[worker] = reply.description
        elif type(reply) is Opened:
            self._opened[worker] = reply
        elif type(reply) is Notice:
            self._notices.append(reply.issue)
        if type(reply) in (FailedToStart, Described, Opened):
            self._pending.discard(worker)

    def on_loss(self, loss: Loss) -> None:
        rows: Sequence[int] = loss.rows if loss.culprit is None else [loss.culprit]
        self._faults |= dict.fromkeys(rows, loss.fault())

    def awaits(self, worker: int) -> bool:
        return worker in self._pending


_name = "env {}".format
