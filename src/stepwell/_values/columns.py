"""Copies rows into and out of several arrays at once. `_columns.c` does the same, faster."""

from collections.abc import Sequence
from typing import Any

from stepwell._native import is_built
from stepwell._values.spaces import Array


def general_take(columns: Sequence[Array], positions: Array, /) -> list[Array]:
    """Return a copy of these rows of each column."""
    return [each[positions] if each.ndim == 1 else each.take(positions, 0) for each in columns]


def general_put(arrays: Sequence[Array], index: Any, columns: Sequence[Array], /) -> None:
    """Write each column into its array, at `index`."""
    for array, column in zip(arrays, columns, strict=True):
        array[index] = column


take, put = general_take, general_put
if is_built("stepwell._values._columns"):
    from stepwell._values import _columns

    take, put = _columns.take, _columns.put
