"""The engine for Python envs: a loop over them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from time import monotonic
from typing import Any

import numpy as np

from stepwell._engines.base import Desk, Engine
from stepwell._engines.roster import Env, Member, Roster
from stepwell._transport.board import Frame, cells
from stepwell._transport.messages import Description, Failure, Reset, Setter, Step
from stepwell._transport.pickling import Sealed, dump_result, encode_info
from stepwell._transport.pulse import Doing
from stepwell._transport.spaces import conform_observation, conform_reward

_STEPPING = Doing.STEPPING  # Looking a member up on its enum costs as much as a call.


class EnvLoop(Engine):
    def __init__(
        self,
        desk: Desk,
        setters: Mapping[int, Mapping[str, Setter]],
        *,
        factories: Sequence[Sealed[Callable[[], Env]]],
        isolate_rng: bool | None,
        seeds: Sequence[int | None],
    ) -> None:
        super().__init__(desk, setters)
        self._roster = Roster(desk, setters, factories, isolate_rng, seeds)

    def describe(self) -> Description:
        return self._roster.describe()

    def open(self, num_envs: int, *, build: bool) -> None:
        board = self.desk.board
        self._rewards = cells(board.rewards)
        self._terminated, self._truncated = cells(board.terminated), cells(board.truncated)
        self._step_seconds, self._reset_seconds = (
            cells(board.step_seconds),
            cells(board.reset_seconds),
        )
        self._write_now = _writer(self.desk, board.now)
        self._write_final = _writer(self.desk, board.final)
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
                started = self.desk.begin(Doing.RESETTING, row)
                result = member.reset(**self._reset_arguments(row, member, request))
                now = self._record_reset(row, result, started)
            except BaseException as error:
                self._fail(row, error)
            else:
                self.desk.answer(row, now)

    def step(self, rows: Sequence[int], request: Step) -> None:
        members, autoreset = self._roster.members, request.autoreset
        begin, answer, record = self.desk.begin, self.desk.answer, self._record_step
        step_seconds = self._step_seconds
        for row, action in zip(rows, self._actions(rows, request), strict=False):
            try:
                started = begin(_STEPPING, row)
                if type(action) is Unreadable:
                    raise action.error
                needs_reset = record(row, members[row].step(action), autoreset)
                now = monotonic()
                step_seconds[row] += now - started
                if needs_reset:
                    started = begin(Doing.AUTORESETTING, row)
                    now = self._record_reset(row, members[row].reset(), started)
            except BaseException as error:
                self._fail(row, error)
            else:
                answer(row, now)

    def _fail(self, row: int, error: BaseException) -> None:
        self._roster.mark_failed(row)
        self.desk.fail([row], error)

    def _reset_arguments(self, row: int, member: Member, request: Reset) -> dict[str, Any]:
        seed = self.desk.seed_for(row, request.seeds.get(row), newly_built=member.newly_built)
        member.newly_built = False
        if seed is not None and member.isolated:
            member.isolated.seed(seed)
        if request.options is None:  # Envs written for SB3 need not take `options` at all.
            return {"seed": seed}
        # A copy, because an env may pop its options, and in one process they are not pickled.
        return {"seed": seed, "options": dict(request.options.open())}

    def _actions(self, rows: Sequence[int], request: Step) -> Iterable[Any]:
        """Each row's action, copied: an env may keep it, and the board's row will change."""
        board = self.desk.board
        layout = board.action_layout
        whole = request.rows is None
        columns = [array.copy() if whole else array.take(rows, 0) for array in board.actions]
        if request.objects is None:
            actions: Iterable[Any] = layout.rows(columns, len(rows))
            return actions
        return [
            self._with_objects([column[position] for column in columns], request.objects[row])
            for position, row in enumerate(rows)
        ]

    def _with_objects(self, arrays: list[Any], sealed: Sealed[list[Any]]) -> Any:
        try:
            fixed, objects = iter(arrays), iter(sealed.open())
        except Exception as error:
            return Unreadable(error)
        layout = self.desk.board.action_layout
        return layout.join([next(objects if leaf.pickled else fixed) for leaf in layout.leaves])

    def _record_step(self, row: int, result: Any, autoreset: bool) -> bool:
        """Put a step on the board, and return whether the env is now to be reset."""
        try:
            obs, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise TypeError(
                f"step() must return (obs, reward, terminated, truncated, info), not {result!r:.80}"
            ) from None
        try:
            self._rewards[row] = reward
        except TypeError:
            self._rewards[row] = conform_reward(reward)
        self._terminated[row] = terminated
        self._truncated[row] = truncated
        if (terminated or truncated) and autoreset:
            self._write_final(row, obs, info)
            return True
        self._write_now(row, obs, info)
        return False

    def _record_reset(self, row: int, result: Any, started: float) -> float:
        """Put a reset on the board, and return the time."""
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"reset() must return (obs, info), not {result!r:.80}")
        self._write_now(row, *result)
        now = monotonic()
        self._reset_seconds[row] += now - started
        return now


class Unreadable:
    """In place of an action that could not be unpickled: its env fails, and no other."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def _writer(desk: Desk, frame: Frame) -> Callable[[int, Any, Any], None]:
    """The function that checks one env's observation and info, and writes them to `frame`."""
    layout = desk.board.observation_layout
    infos, info_sizes = frame.infos, cells(frame.infos.sizes)
    fixed = [(place, leaf) for place, leaf in enumerate(layout.leaves) if not leaf.pickled]
    pickled = [place for place, leaf in enumerate(layout.leaves) if leaf.pickled]

    def write_info(row: int, info: Any) -> None:
        if type(info) is dict and not info:
            info_sizes[row] = 0
        else:
            desk.put(infos, row, encode_info(info))

    def write_leaves(row: int, obs: Any, info: Any) -> None:
        parts = layout.split(obs, "obs")
        for array, (place, leaf) in zip(frame.arrays, fixed, strict=True):
            array[row] = conform_observation(leaf, parts[place])
        if frame.objects is not None:
            desk.put(frame.objects, row, dump_result([parts[place] for place in pickled]))
        write_info(row, info)

    if not layout.is_one_array:
        return write_leaves
    (only,), (column,) = layout.leaves, frame.arrays
    shape, dtype, ndarray = only.shape, only.dtype, np.ndarray

    def write_array(row: int, obs: Any, info: Any) -> None:
        if type(obs) is not ndarray or obs.shape != shape or obs.dtype is not dtype:
            obs = conform_observation(only, obs)
        column[row] = obs
        write_info(row, info)

    return write_array
