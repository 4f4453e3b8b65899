"""The rows that a call returns, and the functions through which stepwell reads their parts."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepwell._errors import UsageError
from stepwell._values.columns import take
from stepwell._values.copies import with_own_objects
from stepwell._values.hints import NoneIfUnasked
from stepwell._values.infos import Info, Infos
from stepwell._values.spaces import Array, Layout


class Finals(NamedTuple):
    """What the step returned in the rows whose env was then reset."""

    positions: Array
    columns: list[Array]
    infos: Infos


class States(NamedTuple):
    """The state of each row's world: to go with `obs`, and with `step_obs`."""

    layout: Layout
    columns: list[Array]
    step_columns: list[Array]

    def select(self, positions: Array) -> "States":
        parts = ([column[positions] for column in each] for each in self[1:])
        return States(self.layout, *parts)


def with_rows(columns: list[Array], positions: Array, rows: list[Array]) -> list[Array]:
    """Return copies of the columns, with other rows at some positions."""
    columns = [column.copy() for column in columns]
    for column, replacement in zip(columns, rows, strict=True):
        column[positions] = replacement
    return columns


class Batch:
    """What a call on envs returns: one row per reply. No later call changes its arrays.

    `len(batch)` counts the rows. A mask, a slice or a list of positions selects some of them.

    Attributes:
        ids: Which env each row is.
        obs: What to act on now: an array, or for a nested space a dict or tuple of arrays.
        rewards: What the step paid, in the pool's `reward_shape`; 0 in the reply to a reset.
        terminated: The step reached a terminal state.
        truncated: The step ended the episode in some other way.
        done: The step ended the episode, as `terminated | truncated`.
        first: `obs` begins an episode.
        episode_returns: The episode's sum of rewards so far, this step included.
        episode_lengths: The episode's number of steps so far, this step included.
        interrupted: The episode was cut from outside, and the action had no effect.
        episode_ids: Each row's episode index, for the policy of `collect` or `evaluate`. Else None.
    """

    __slots__ = (
        "_columns",
        "_finals",
        "_infos",
        "_layout",
        "_states",
        "_step_infos",
        "_step_obs",
        "done",
        "episode_ids",
        "episode_lengths",
        "episode_returns",
        "first",
        "ids",
        "interrupted",
        "obs",
        "rewards",
        "terminated",
        "truncated",
    )

    def __init__(
        self,
        ids: NDArray[np.int64],
        layout: Layout,
        columns: list[Array],
        infos: Infos,
        finals: Finals | None,
        rewards: NDArray[np.float64],
        terminated: NDArray[np.bool_],
        truncated: NDArray[np.bool_],
        done: NDArray[np.bool_],
        first: NDArray[np.bool_],
        interrupted: NDArray[np.bool_],
        episode_returns: NDArray[np.float64],
        episode_lengths: NDArray[np.int64],
    ) -> None:
        self.ids = ids
        self.obs: Any = columns[0] if layout.is_one_array else layout.batch(columns)
        self.rewards = rewards
        self.terminated = terminated
        self.truncated = truncated
        self.done = done
        self.first = first
        self.interrupted = interrupted
        self.episode_returns = episode_returns
        self.episode_lengths = episode_lengths
        self.episode_ids: NDArray[np.int64] | NoneIfUnasked = None
        self._layout = layout
        self._columns = columns
        self._infos = infos
        self._finals = finals
        self._states: States | None = None
        self._step_obs = self.obs if finals is None else None
        self._step_infos = infos if finals is None else None

    @property
    def infos(self) -> Sequence[Info]:
        """One dict per row, to go with `obs`."""
        return self._infos

    @property
    def step_obs(self) -> Any:
        """What the step itself returned: `obs`, but for rows that ended and were reset."""
        if self._step_obs is None:
            self._step_obs = self._layout.batch(step_columns_of(self))
        return self._step_obs

    @property
    def step_infos(self) -> Sequence[Info]:
        """One dict per row, to go with `step_obs`."""
        if self._step_infos is None:
            assert self._finals is not None
            self._step_infos = self._infos.replace(self._finals.positions, self._finals.infos)
        return self._step_infos

    @property
    def state(self) -> Any:
        """Under `MultiAgentPool(state=True)`, the world's `state()` to go with `obs`. Else None."""
        return self._states and self._states.layout.batch(self._states.columns)

    @property
    def step_state(self) -> Any:
        """The world's `state()` to go with `step_obs`, or None as for `state`."""
        return self._states and self._states.layout.batch(self._states.step_columns)

    def __len__(self) -> int:
        return len(self.ids)

    __iter__ = None  # Python would otherwise iterate by `batch[0]`, `batch[1]`, ...

    def __getitem__(self, rows: slice | Sequence[int] | Array) -> "Batch":
        """Select rows by a mask, a slice or a list of positions."""
        positions = np.arange(len(self))[rows if isinstance(rows, slice) else _selector(rows)]
        batch = rows_at(self, positions)
        if self.episode_ids is not None:
            batch.episode_ids = self.episode_ids[positions]
        return batch

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(self, name)}" for name in ("ids", "rewards", "done", "first"))
        return f"Batch({', '.join(fields)})"


# What other packages may use of a batch. These are functions so that `Batch` gains no public name.

layout_of: Callable[[Batch], Layout] = attrgetter("_layout")
columns_of: Callable[[Batch], list[Array]] = attrgetter("_columns")  # One per leaf of `obs`.
infos_of: Callable[[Batch], Infos] = attrgetter("_infos")
step_infos_of: Callable[[Batch], Infos] = attrgetter("step_infos")
finals_of: Callable[[Batch], Finals | None] = attrgetter("_finals")
states_of: Callable[[Batch], States | None] = attrgetter("_states")


def step_columns_of(batch: Batch) -> list[Array]:
    """Return a column for each leaf of `step_obs`."""
    if batch._finals is None:
        return batch._columns
    return with_rows(batch._columns, batch._finals.positions, batch._finals.columns)


def set_states(batch: Batch, states: States) -> None:
    batch._states = states


def drop_finals(batch: Batch) -> None:
    batch._finals = None


def rows_at(batch: Batch, positions: Array) -> Batch:
    """Select rows by positions that need no check. The result has no `episode_ids`."""
    fields = [
        batch.ids, batch.rewards, batch.terminated, batch.truncated, batch.done, batch.first,
        batch.interrupted, batch.episode_returns, batch.episode_lengths,
    ]  # fmt: skip
    ids, *results = take(fields, positions)
    finals = batch._finals and _select_finals(batch._finals, len(batch), positions)
    columns, infos = take(batch._columns, positions), batch._infos.select(positions)
    part = Batch(ids, batch._layout, columns, infos, finals, *results)
    part._states = batch._states and batch._states.select(positions)
    return part


def copy_rows(batch: Batch, positions: Array) -> Batch:
    """Select rows, perhaps one several times, so that no two share an object or an info."""
    part = rows_at(batch, positions)
    part._columns, part._infos = with_own_objects(part._columns), part._infos.copy()
    part.obs = part._layout.batch(part._columns)
    if part._finals is None:
        part._step_obs, part._step_infos = part.obs, part._infos
    return part


def after_resets(batch: Batch, resets: Batch) -> Batch:
    """Join a step of all envs and the resets of those that ended, as an autoreset shows them.

    The result takes over the arrays of `batch`.
    """
    ended = resets.ids
    last = [column[ended] for column in batch._columns]
    for column, rows in zip(batch._columns, resets._columns, strict=True):
        column[ended] = rows
    return Batch(
        batch.ids, batch._layout, batch._columns, batch._infos.replace(ended, resets._infos),
        Finals(ended, last, batch._infos.select(ended)), batch.rewards, batch.terminated,
        batch.truncated, batch.done, batch.done.copy(), batch.interrupted, batch.episode_returns,
        batch.episode_lengths,
    )  # fmt: skip


def _select_finals(finals: Finals, count: int, positions: Array) -> Finals:
    places = np.full(count, -1)
    places[finals.positions] = np.arange(len(finals.positions))
    kept = np.flatnonzero(places[positions] >= 0)
    chosen = places[positions[kept]]
    return Finals(kept, [column[chosen] for column in finals.columns], finals.infos.select(chosen))


def _selector(rows: Sequence[int] | Array) -> Array:
    selector = np.asarray(rows)
    if selector.ndim != 1:
        raise UsageError(
            f"a Batch is indexed by a mask, a slice or a list of positions, not by {rows!r}. "
            "For one value, index the field: batch.obs[0]."
        )
    return selector if selector.size else selector.astype(np.intp)


def step_result(batch: Batch, row: int) -> tuple[Any, bool, bool, dict[str, Any]]:
    """Return what follows the observation in the result of Gymnasium's `step`."""
    reward = batch.rewards[row] if batch.rewards.ndim > 1 else batch.rewards.item(row)
    info = batch._infos[row]
    if batch.interrupted.item(row):
        info = {**info, "interrupted": True}
    return reward, batch.terminated.item(row), batch.truncated.item(row), info
