"""The engine for Python envs: a loop over them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from time import monotonic
from typing import Any

from stepwell._engines.base import Engine, RowWriter
from stepwell._engines.recording import Unreadable, frame_writer, step_recorder, stepper
from stepwell._engines.roster import Env, Member, Roster
from stepwell._transport.board import cells
from stepwell._transport.messages import Description, Failure, Reset, Setter, Step
from stepwell._transport.pickling import Sealed
from stepwell._transport.status import Doing


class EnvLoop(Engine):
    def __init__(
        self,
        writer: RowWriter,
        setters: Mapping[int, Mapping[str, Setter]],
        *,
        factories: Sequence[Sealed[Callable[[], Env]]],
        isolate_rng: bool | None,
        seeds: Sequence[int | None],
    ) -> None:
        super().__init__(writer, setters)
        self._roster = Roster(writer, setters, factories, isolate_rng, seeds)

    def describe(self) -> Description:
        return self._roster.describe()

    def open(self, num_envs: int, *, build: bool) -> None:
        board = self.writer.board
        self._step_seconds = cells(board.step_seconds)
        self._reset_seconds = cells(board.reset_seconds)
        self._write_now = frame_writer(self.writer, board.now)
        self._record_step = step_recorder(self.writer)
        self._steppers = [
            stepper(self.writer, self._roster.members, autoreset=flag) for flag in (False, True)
        ]
        if build:
            self._roster.build_all(num_envs)

    def env(self, row: int) -> Env:
        return self._roster.member(row).env

    def as_call_of(self, row: int, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        isolated = self._roster.member(row).isolated
        return isolated.around(function) if isolated else function

    def close(self) -> dict[int, Failure]:
        return self._roster.close()

    def reset(self, rows: Sequence[int], request: Reset) -> None:
        for row in rows:
            try:
                member = self._roster.sound_member(row)
                started = self.writer.begin(Doing.RESETTING, row)
                result = member.reset(**self._reset_arguments(row, member, request))
                now = self._record_reset(row, result, started)
            except BaseException as error:
                self._fail(row, error)
            else:
                self.writer.answer(row, now)

    def step(self, rows: Sequence[int], request: Step) -> None:
        actions = zip(rows, self._actions(rows, request), strict=False)
        step = self._steppers[request.autoreset]
        self.writer.step_each(actions, step, self._autoreset, self._fail)

    def _autoreset(self, row: int) -> float:
        started = self.writer.begin(Doing.AUTORESETTING, row)
        return self._record_reset(row, self._roster.members[row].reset(), started)

    def _fail(self, row: int, error: BaseException) -> None:
        self._roster.mark_failed(row)
        self.writer.fail([row], error)

    def _reset_arguments(self, row: int, member: Member, request: Reset) -> dict[str, Any]:
        seed = self.writer.seed_for(row, request.seeds.get(row), newly_built=member.newly_built)
        member.newly_built = False
        if seed is not None and member.isolated:
            member.isolated.seed(seed)
        if request.options is None:  # Envs written for SB3 need not take `options` at all.
            return {"seed": seed}
        # A copy, because an env may pop its options, and in one process they are not pickled.
        return {"seed": seed, "options": dict(request.options.open())}

    def _actions(self, rows: Sequence[int], request: Step) -> Iterable[Any]:
        """Each row's action, copied: an env may keep it, and the board's row will change."""
        board = self.writer.board
        layout = board.action_layout
        whole = request.rows is None
        columns = [array.copy() if whole else array.take(rows, 0) for array in board.actions]
        if request.objects is None:
            return layout.rows(columns, len(rows))
        return [
            self._with_objects([column[position] for column in columns], request.objects[row])
            for position, row in enumerate(rows)
        ]

    def _with_objects(self, arrays: list[Any], sealed: Sealed[list[Any]]) -> Any:
        try:
            fixed, objects = iter(arrays), iter(sealed.open())
        except Exception as error:
            return Unreadable(error)
        layout = self.writer.board.action_layout
        return layout.join([next(objects if leaf.pickled else fixed) for leaf in layout.leaves])

    def _record_reset(self, row: int, result: Any, started: float) -> float:
        """Put a reset on the board, and return the time."""
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"reset() must return (obs, info), not {result!r:.80}")
        self._write_now(row, *result)
        now = monotonic()
        self._reset_seconds[row] += now - started
        return now
