"""Brings a crew from nothing to envs that are built and a board that is shared."""

from collections.abc import Callable, Sequence

from stepwell._errors import name_envs
from stepwell._pool.crew import Crew
from stepwell._pool.faults import Fault, Loss, compose_error
from stepwell._pool.limits import check_board_fits
from stepwell._pool.turn import Turn
from stepwell._transport.alarm import Alarm
from stepwell._transport.board import Board
from stepwell._transport.messages import (
    Assignment,
    Describe,
    Described,
    Description,
    Failed,
    Open,
    Opened,
    Reply,
    Request,
)
from stepwell._transport.pickling import Sealed
from stepwell._transport.spaces import Layout


class Startup:
    """The crew's listener until the envs are built.

    The spaces are known only to an env, and envs live in workers. So each worker builds its first
    env, the board is sized from env 0, and then the workers build the rest.
    """

    def __init__(self, crew: Crew, assignments: Sequence[Assignment]) -> None:
        crew.listener = self
        self._crew, self._assignments = crew, assignments
        self._pending: set[int] = set()
        self._descriptions: dict[int, Sealed[Description]] = {}
        self._faults: dict[int, Fault] = {}

    def run(self, turn: Turn, seeds: Sequence[int | None]) -> tuple[Sealed[Description], Board]:
        crew, workers = self._crew, range(len(self._assignments))
        for worker in workers:
            turn.deliver_interrupt()
            crew.start(worker)
        self._wait_for(turn, workers)
        description = self._descriptions[0].open()
        layouts = Layout(description.observation_space), Layout(description.action_space)
        num_envs = crew.blocks.num_envs
        check_board_fits(*layouts, num_envs)
        board = Board(*layouts, num_envs, range(num_envs), crew.backend.shared.memory.map)
        board.seeds[:] = [0 if seed is None else seed % 2**62 + 1 for seed in seeds]
        crew.backend.board, crew.alarm = board, Alarm(board.alarm_cells, len(workers))
        for worker in workers:
            crew.post(worker, Open(self._descriptions[0], build=True))
        self._wait_for(turn, workers)
        return self._descriptions[0], board

    def _wait_for(self, turn: Turn, workers: range) -> None:
        self._pending = set(workers)
        self._crew.wait(turn, lambda: bool(self._pending and not self._faults), self._awaited)
        if self._faults:
            raise compose_error(self._faults, sorted, "env {}".format, "The pool was not started.")

    def _awaited(self) -> tuple[str, Sequence[int], Callable[[int], str]]:
        rows = [row for worker in sorted(self._pending) for row in self._assignments[worker].rows]
        return f"{name_envs(rows)} to be built", rows, "env {}".format

    def introduction(self, worker: int) -> Sequence[Request]:
        return [self._assignments[worker], Describe()]

    def on_reply(self, worker: int, reply: Reply) -> None:
        if type(reply) is Failed:
            row = self._assignments[worker].rows[reply.rows[0]]
            self._faults[row] = Fault.raised(row, reply.failure)
        elif type(reply) is Described:
            self._descriptions[worker] = reply.description
        if type(reply) in (Failed, Described, Opened):
            self._pending.discard(worker)

    def on_loss(self, loss: Loss) -> None:
        rows: Sequence[int] = loss.rows if loss.culprit is None else [loss.culprit]
        self._faults |= dict.fromkeys(rows, loss.fault())

    def on_close(self) -> None:
        if hasattr(self._crew.backend, "board"):
            self._crew.backend.board.release()

    def awaits(self, worker: int) -> bool:
        return worker in self._pending
