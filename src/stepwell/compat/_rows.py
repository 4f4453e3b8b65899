"""Some rows of a batch: the actions of the envs that go on, the last step of those that ended."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from stepwell._batch import Batch
from stepwell._errors import UsageError
from stepwell._transport.infos import Info
from stepwell._transport.spaces import Array, Layout


def select_actions(layout: Layout, actions: Any, positions: Array, count: int) -> Any:
    """The actions at `positions`, out of a batch of `count`. The rest go unchecked."""
    try:
        columns = layout.split_batch(actions)
        if all(len(column) == count for column in columns):
            return layout.join([_take(column, positions) for column in columns])
    except (TypeError, ValueError):
        pass
    raise UsageError(
        f"expected one action of {layout.space} for each of {count} envs, but got {actions!r:.80}."
    )


def _take(column: Any, positions: Array) -> Any:
    if isinstance(column, np.ndarray) or hasattr(column, "detach"):
        return column[positions]
    return [column[position] for position in positions.tolist()]


def endings(batch: Batch) -> Iterator[tuple[int, Any, Info]]:
    """The position, last observation and last info of each row whose episode ended."""
    positions = batch.done.nonzero()[0]
    if len(positions):
        columns = [column[positions] for column in batch._step_columns()]
        infos = batch.step_infos
        for row, position in enumerate(positions.tolist()):
            yield position, batch._layout.row(columns, row), infos[position]
