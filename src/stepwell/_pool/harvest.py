"""Turns answered rows of the board into a `Batch`, and keeps the counts of each env's episodes."""

from enum import IntEnum

import numpy as np

from stepwell._batch import Batch, Finals
from stepwell._pool.ledger import Ledger
from stepwell._pool.rows import Rows
from stepwell._pool.turn import Turn
from stepwell._transport.board import Board, Frame, Index, copy_rows
from stepwell._transport.spaces import Array, count_nonzero


class Kind(IntEnum):
    """What a row's reply will be."""

    STEP_WITH_AUTORESET = 0  # Zero, so that one `count_nonzero` finds the usual case.
    STEP = 1
    RESET = 2
    CUT_WITH_AUTORESET = 3  # A step that a fault has replaced with an interrupted row.
    CUT = 4


# Columns by kind: a step was made; the env resets itself; it is a reset; it is interrupted.
_MEANINGS = np.array(
    [[1, 1, 0, 0, 0], [1, 0, 0, 1, 0], [0, 0, 1, 0, 0], [0, 0, 0, 1, 1]],
    np.bool_,
)


class Harvester:
    def __init__(self, board: Board, ledger: Ledger, *, keeps_last_good: bool) -> None:
        count = len(ledger.states)
        self.kinds = np.zeros(count, np.int8)
        self.steps = np.zeros(count, np.int64)
        self.episodes = np.zeros(count, np.int64)
        self._board, self._ledger = board, ledger
        self._layout = board.observation_layout
        self._returns = np.zeros(count)
        self._episode_starts = np.zeros(count, np.int64)  # The value of `steps` at each start.
        self._ones = np.ones(count, np.int64)
        # A worker can die half-way through writing a row, so the board is no safe place for these.
        self._last_good = (
            Frame(lambda shape, dtype: np.zeros((count, *shape), dtype), self._layout, "last good")
            if keeps_last_good
            else None
        )

    def expect_reset(self, index: Index) -> None:
        self.kinds[index] = Kind.RESET
        self._start_episodes(index)

    def expect_cut(self, row: int) -> bool:
        """Make a step's reply an interrupted row. Return whether the env is then to be reset."""
        assert self._last_good is not None
        autoreset = bool(self.kinds[row] == Kind.STEP_WITH_AUTORESET)
        self.kinds[row] = Kind.CUT_WITH_AUTORESET if autoreset else Kind.CUT
        frame = self._board.final if autoreset else self._board.now
        frame.copy_observations_from(self._last_good, slice(row, row + 1))
        frame.infos.sizes[row] = 0
        return autoreset

    def take(self, turn: Turn, rows: Rows) -> Batch:
        board, index, count = self._board, rows.index, len(rows.ids)
        columns, infos = board.now.read(index, count)
        rewards = copy_rows(board.rewards, index)
        terminated = copy_rows(board.terminated, index)
        truncated = copy_rows(board.truncated, index)

        kinds = self.kinds[index]
        left_ended: Array | bool = False
        if count_nonzero(kinds):
            stepped, autoreset, was_reset, interrupted = _MEANINGS.take(kinds, 1)
            rewards[~stepped] = 0.0
            terminated &= stepped
            truncated &= stepped
            truncated |= interrupted
            done = terminated | truncated
            renewed = done & autoreset
            first, left_ended = renewed | was_reset, done ^ renewed
        else:
            stepped, interrupted = self._ones[:count], np.zeros(count, np.bool_)
            done = terminated | truncated
            first = renewed = done.copy()

        finals = None
        if len(positions := renewed.nonzero()[0]):
            finals = Finals(positions, *board.final.read(rows.numbers[positions], len(positions)))

        # So far nothing has changed, and a Ctrl-C leaves the rows for `recv`.
        turn.deliver_interrupt()
        self._ledger.take(index, left_ended)
        self._returns[index] = returns = self._returns[index] + rewards
        self.steps[index] = steps = self.steps[index] + stepped
        lengths = steps - self._episode_starts[index]
        if finals is not None:
            self._finish_episodes(rows.numbers[positions])
        if left_ended is not False:
            self.episodes[index] += left_ended
        if self._last_good is not None:
            self._last_good.copy_observations_from(board.now, index)
        return Batch(
            rows.ids.copy(), self._layout, columns, infos, finals, rewards,
            terminated, truncated, done, first, interrupted, returns, lengths,
        )  # fmt: skip

    def _finish_episodes(self, rows: Array) -> None:
        self.episodes[rows] += 1
        self._start_episodes(rows)

    def _start_episodes(self, index: Index) -> None:
        self._returns[index] = 0.0
        self._episode_starts[index] = self.steps[index]
