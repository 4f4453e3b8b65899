"""Some of a worker's own envs, with a view's calls, for a policy that runs in that worker."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space

from stepwell._batch import Batch
from stepwell._envs.internals import Outline
from stepwell._native import is_built
from stepwell._pool.faults import Fault
from stepwell._pool.loan import Share
from stepwell._pool.origin import Origin
from stepwell._pool.pickled_leaves import UnreadableRow, read_columns, seal_objects
from stepwell._pool.rows import Rows, Scope
from stepwell._sources.base import PythonSource
from stepwell._transport.board import copy_rows
from stepwell._transport.messages import Op, Work
from stepwell._transport.results import Results, results_of
from stepwell._transport.status import WHOLE_BLOCK, Doing
from stepwell._values.actions import ActionChecker
from stepwell._values.infos import Blobs, Infos
from stepwell._values.pickling import Sealed
from stepwell._values.spaces import Array, count_nonzero
from stepwell._worker.runner import LocalRunner

_IS_NATIVE = is_built("stepwell._episodes._local_envs")
if _IS_NATIVE:
    from stepwell._episodes import _local_envs

_NOBODY: Array = np.zeros(0, np.int64)
_PLAYING = Doing.PLAYING  # Looking a member up on its enum costs as much as a call.


@dataclass
class LocalOutline(Outline):
    """Local env i is the worker's env `own[i]`, which the caller knows as `ids[i]`."""

    num_envs: int
    observation_space: Space[Any]
    action_space: Space[Any]
    metadata: dict[str, Any]
    origin: Origin
    own_action_spaces: dict[int, Space[Any]]
    own: Sequence[int]
    ids: Array
    runner: LocalRunner | None = field(init=False, default=None)  # It is set in the worker.

    @classmethod
    def of(cls, envs: Outline, share: Share) -> "LocalOutline":
        source, ids = envs.origin.source, share.rows.ids
        # The factories stay behind: they may hold much data.
        bare = PythonSource(
            factories=(), takes_seeds=source.takes_seeds, game_step=source.game_step
        )
        origin = dataclasses.replace(
            envs.origin, env=None, env_kwargs={}, source=bare, _draws=iter(()), _policies=iter(())
        )
        own_spaces = {
            local: envs.own_action_spaces[env]
            for local, env in enumerate(ids.tolist() if envs.own_action_spaces else ())
            if env in envs.own_action_spaces
        }
        spaces = envs.observation_space, envs.action_space
        return cls(len(ids), *spaces, envs.metadata, origin, own_spaces, share.own, ids)

    def apply(self, functions: Any, ids: Any, what: str, sets: str | None = None) -> list[Any]:
        assert self.runner is not None
        engine = self.runner.engine
        each: Sequence[Callable[[Any], Any]] = functions
        return [
            engine.as_call_of(self.own[env], function)(engine.env(self.own[env]))
            for env, function in zip(ids, each, strict=True)
        ]


class LocalEnvs:
    """Resets and steps a worker's envs at once, with no autoreset. All `ids` are ascending.

    Between two steps the caches are cold, so each array operation costs a twentieth of a MuJoCo
    step. `_local_envs.c` therefore writes the usual actions and reads the usual rows.
    """

    def __init__(self, runner: LocalRunner, outline: LocalOutline, ticket: int) -> None:
        outline.runner, own, board = runner, outline.own, runner.writer.board
        self.failed: dict[int, Fault] = {}  # These get no row. Whoever deals with them clears it.
        self.returns = np.zeros((len(own), *board.reward_shape))
        self.lengths = np.zeros(len(own), np.int64)
        self._runner, self._board, self._ids = runner, board, outline.ids
        self.all = Scope(np.array(own)).all
        self._checker = ActionChecker(
            board.action_layout, outline.own_action_spaces, lambda env: board.now.has_nan(own[env])
        )
        self._stepped = self._were_reset = _NOBODY  # The envs that have a row to be received.
        # The steps and ended episodes to report. `lengths` is still to be added to the first.
        self._counts = np.zeros((2, len(own)), np.int64)
        self._episodes = self._counts[1]
        self._puts_natively = _IS_NATIVE and board.action_layout.is_one_array
        self._takes_natively = _IS_NATIVE and not board.observation_layout.has_pickled
        self.take_up(ticket)

    def take_up(self, ticket: int) -> None:
        """Work under the ticket of a new `Play`."""
        self._ticket = ticket
        self._step_all = self._work(self.all, Op.STEP, {}, {})

    def go_on_from(self, batch: Batch) -> None:
        """Take over the running episodes from a batch of all envs."""
        running = ~batch.first
        self.returns[running] = batch.episode_returns[running]
        self.lengths[running] = batch.episode_lengths[running]
        self._counts[0] -= self.lengths

    def send(self, actions: Any, ids: Array) -> None:
        rows = self.all.at(ids)
        is_written = self._puts_natively and _local_envs.put_actions(
            actions, self._board.actions[0], ids, self.all.numbers, self._checker.checks[0].bounds
        )
        objects = {} if is_written else self._put_actions(actions, ids, rows)
        self._stepped = np.union1d(self._stepped, ids) if len(self._stepped) else ids
        is_usual = rows is self.all and not objects
        self._run(self._step_all if is_usual else self._work(rows, Op.STEP, {}, objects))

    def _put_actions(self, actions: Any, ids: Array, rows: Rows) -> dict[int, Any]:
        """Check the actions and write them on the board. Return their pickled leaves, by row."""
        board, objects = self._board, {}
        names = self._ids if rows is self.all else self._ids[ids]
        columns = self._checker.columns(actions, names, None, ids)
        if board.action_layout.has_pickled:
            objects = seal_objects(rows, columns, remote=False)
            columns = [column for column in columns if column.dtype.kind != "O"]
        for place, column in enumerate(columns):
            board.actions[place][rows.index] = column
        return objects

    def async_reset(
        self,
        ids: Array,
        seeds: Sequence[int] | None = None,
        options: Sequence[Mapping[str, Any] | None] | None = None,
    ) -> None:
        rows = self.all.at(ids)
        numbers = rows.numbers.tolist()
        self._counts[0, ids] += self.lengths[ids]
        self.returns[ids] = self.lengths[ids] = 0
        self._were_reset = np.union1d(self._were_reset, ids) if len(self._were_reset) else ids
        # Envs with the very same options get one seal, by which a compiled engine groups them.
        sealed = {
            id(each): Sealed(each, remote=False) for each in options or () if each is not None
        }
        attached = {
            row: sealed[id(each)]
            for row, each in zip(numbers, options or (), strict=False)
            if each is not None
        }
        seed_of = dict(zip(numbers, seeds or (), strict=False))
        self._run(self._work(rows, Op.RESET, seed_of, attached))

    def _work(self, rows: Rows, op: Op, seeds: dict[int, int], attached: dict[int, Any]) -> Work:
        chosen = None if len(rows.ids) == len(self._runner.all_rows) else rows.numbers.tolist()
        return Work(self._ticket, op, False, chosen, seeds, attached)

    def _run(self, work: Work) -> None:
        runner = self._runner
        runner.run(work)
        runner.writer.begin(_PLAYING, WHOLE_BLOCK)
        while runner.failures:
            row, failure = runner.failures.popitem()
            self._fail(row, Fault.raised(row, failure))

    def _fail(self, row: int, fault: Fault) -> None:
        env = int(self.all.numbers.searchsorted(row))
        self.failed[env] = fault
        self._stepped = self._stepped[self._stepped != env]
        self._were_reset = self._were_reset[self._were_reset != env]

    def recv(self) -> Batch:
        board, ids, was_reset = self._board, self._stepped, None
        if len(self._were_reset):
            ids = np.sort(np.concatenate((ids, self._were_reset)))
            was_reset = np.zeros(len(ids), np.bool_)
            was_reset[ids.searchsorted(self._were_reset)] = True
        taken = self._takes_natively and _local_envs.take(
            ids, was_reset, board.now.arrays, self.all.numbers, self._ids, self.returns,
            self.lengths, self._episodes, board.rewards, board.terminated, board.truncated,
            board.now.infos.sizes, board.now.infos.data,
        )  # fmt: skip
        if taken:
            columns, blobs, results = taken
            infos = Infos(len(ids), blobs and Blobs(*blobs, {}))
        else:
            try:
                columns, infos, results = self._take(ids, was_reset)
            except UnreadableRow as error:
                self._fail(*error.args)
                return self.recv()
        self._stepped = self._were_reset = _NOBODY
        return Batch(ids.copy(), board.observation_layout, columns, infos, None, *results)

    def _take(self, ids: Array, was_reset: Array | None) -> tuple[list[Array], Infos, Results]:
        """Copy these envs' rows from the board, and add them to the envs' totals."""
        board, rows = self._board, self.all.at(ids)
        index, is_all = rows.index, rows is self.all
        now = board.now.read(index, self._ids if is_all else self._ids[ids])
        columns = read_columns(board.observation_layout, now, rows.numbers)
        results = results_of(
            copy_rows(board.rewards, index),
            copy_rows(board.terminated, index),
            copy_rows(board.truncated, index),
            self.returns if is_all else self.returns[ids],
            self.lengths if is_all else self.lengths[ids],
            was_reset=was_reset,
        )
        if is_all:
            self.returns, self.lengths = results.returns.copy(), results.lengths.copy()
        else:
            self.returns[ids], self.lengths[ids] = results.returns, results.lengths
        if count_nonzero(results.done):
            self._episodes[ids] += results.done
        return columns, now.infos, results

    def take_counts(self) -> list[Array]:
        """Return each env's steps and ended episodes since the last time."""
        steps, episodes = self._counts
        counts = [steps + self.lengths, episodes.copy()]
        steps[:], episodes[:] = -self.lengths, 0
        return counts
