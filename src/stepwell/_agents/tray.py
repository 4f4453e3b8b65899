"""One role's rows in all worlds: the latest that arrived, and the actions on their way out."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stepwell._agents.barrier import Reply
from stepwell._agents.cast import Role
from stepwell._agents.world import Status
from stepwell._batch import Batch, Finals
from stepwell._sources.game import Agent
from stepwell._transport.actions import ActionChecker
from stepwell._transport.infos import Info, Infos
from stepwell._transport.pickling import seal
from stepwell._transport.spaces import Array, Layout, object_column

# Columns by reply that makes a row: it is a first row; it follows a last row; it is interrupted.
_MEANINGS = np.array([[1, 0, 1, 1, 0, 0], [0, 0, 1, 1, 0, 0], [0, 0, 0, 1, 0, 1]], np.bool_)
_TERMINATED, _TRUNCATED = int(Status.TERMINATED), int(Status.TRUNCATED)


class Tray:
    """Its rows are a seat's: world by world, and agent by agent within each."""

    def __init__(self, role: Role, worlds: int, *, remote: bool) -> None:
        self.role, self.size = role, len(role.agents)
        self.layout, self._action_layout = Layout(role.observation_space), Layout(role.action_space)
        self._checker = ActionChecker(self._action_layout)
        self._remote = remote
        rows = worlds * self.size

        def blank(layout: Layout) -> list[Array]:
            return [np.zeros((rows, *leaf.shape), leaf.dtype) for leaf in layout.leaves]

        # The status, the tally and the observation's leaves; and the same of held last rows.
        self._now: list[Array] = [
            np.zeros(rows, np.uint8),
            np.zeros((rows, 3)),
            *blank(self.layout),
        ]
        self._last = [np.zeros_like(column) for column in self._now]
        self._actions = blank(self._action_layout)
        self._infos: dict[int, Mapping[Agent, Info]] = {}  # By world, where it has any.
        self._last_infos: dict[int, Info] = {}  # By row.

    def row(self, world: int, slot: int) -> int:
        return world * self.size + slot - self.role.slots.start

    def locate(self, row: int) -> tuple[int, int]:
        """A row's world and slot."""
        world, place = divmod(row, self.size)
        return world, self.role.slots.start + place

    def _by_world(self, column: Array) -> Array:
        return column.reshape(len(column) // self.size, self.size, *column.shape[1:])

    # Actions

    def check_actions(self, actions: Any, ids: Array) -> list[Array]:
        columns = self._checker.columns(actions, ids)
        return [self._sealed(column) if column.dtype.kind == "O" else column for column in columns]

    def _sealed(self, column: Array) -> Array:
        # Now, so that an action that cannot be pickled fails its own seat's call.
        values = column if self._remote else copy.deepcopy(column)
        return object_column([seal(value, "an action", remote=self._remote) for value in values])

    def put_actions(self, rows: Array, columns: Sequence[Array]) -> None:
        for target, column in zip(self._actions, columns, strict=True):
            target[rows] = column

    def actions(self, worlds: Array) -> list[Array]:
        return [self._by_world(column).take(worlds, 0) for column in self._actions]

    # Rows

    def store(
        self, worlds: Array, status: Array, tallies: Array, leaves: Sequence[Array], infos: Infos
    ) -> None:
        slots = slice(self.role.slots.start, self.role.slots.stop)
        columns = (status[:, slots], tallies[:, slots], *leaves)
        for target, column in zip(self._now, columns, strict=True):
            self._by_world(target)[worlds] = (
                np.stack(list(column)) if _is_nested(column) else column
            )
        if self._infos or not infos.all_empty:
            for world, by_agent in zip(worlds.tolist(), infos, strict=True):
                self._infos[world] = by_agent

    def hold(self, rows: list[int]) -> None:
        """Keep these last rows, for the reset that follows will overwrite them."""
        for last, now in zip(self._last, self._now, strict=True):
            last[rows] = now[rows]
        self._last_infos |= {row: self._info(row) for row in rows}

    def _info(self, row: int) -> Info:
        world, place = divmod(row, self.size)
        return dict(self._infos.get(world, {}).get(self.role.agents[place], ()))

    def batch(self, ids: Array, rows: Array, replies: Sequence[Reply]) -> Batch:
        status, tallies, *columns = (column.take(rows, 0) for column in self._now)
        first, renewed, interrupted = _MEANINGS.take(np.array(replies, np.intp), 1)
        infos = Infos(len(rows))
        if self._infos:
            kinds = zip(rows.tolist(), replies, strict=True)
            infos = Infos.of([{} if how is Reply.CUT else self._info(row) for row, how in kinds])

        finals = None
        if len(positions := renewed.nonzero()[0]):
            held = rows[positions]
            status[positions], tallies[positions], *last = (c.take(held, 0) for c in self._last)
            cuts = zip(held.tolist(), interrupted[positions].tolist(), strict=True)
            last_infos = Infos.of([{} if cut else self._last_infos[row] for row, cut in cuts])
            finals = Finals(positions, last, last_infos)

        rewards, returns, lengths = tallies.T.copy()
        rewards[interrupted] = 0.0
        terminated = (status & _TERMINATED).astype(np.bool_)
        truncated = (status & _TRUNCATED).astype(np.bool_) | interrupted
        return Batch(
            ids, self.layout, columns, infos, finals, rewards, terminated, truncated,
            terminated | truncated, first, interrupted, returns, lengths.astype(np.int64),
        )  # fmt: skip


def _is_nested(column: Array) -> bool:
    """A pickled leaf arrives as one object per world, which is the array of its agents' values."""
    return column.dtype.kind == "O"
