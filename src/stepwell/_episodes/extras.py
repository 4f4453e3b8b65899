"""A `Decision`'s extras as columns: taken out of their dicts and tuples, and put back."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from stepwell._errors import UsageError
from stepwell._values.copies import own_copy, with_own_objects
from stepwell._values.spaces import Array, has_rows, object_column, to_array

_UNREADABLE = TypeError, ValueError, RuntimeError


class _Leaf:
    """One array. It turns ragged, a column with an array in each cell, when two rows differ."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._first: tuple[tuple[int, ...], np.dtype[Any]] | None = None  # A row's shape and dtype.
        self._ragged = False

    def column(self, value: Any, rows: int) -> Array:
        if not has_rows(value, rows):
            found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"{value!r:.80}"
            raise UsageError(
                f"{self._label} is {found}, but the batch has {rows} rows. Give one entry per row."
            )
        try:
            array = _as_array(value)
        except _UNREADABLE:
            return self._ragged_column(value)
        self._first = shape, dtype = self._first or (array.shape[1:], array.dtype)
        if self._ragged or array.shape[1:] != shape:
            return self._ragged_column(array)
        if array.dtype != dtype and not np.can_cast(array.dtype, dtype):
            raise self._unlike(array.shape[1:], array.dtype)
        return array

    def _ragged_column(self, value: Any) -> Array:
        try:
            rows = [_as_array(row).copy() for row in value]
        except _UNREADABLE as error:
            raise UsageError(
                f"{self._label} cannot be read as an array ({error}). "
                "Pass an array, a CPU tensor, or a list with one of those, or plain data, for "
                "each row."
            ) from None
        self._first = shape, _ = self._first or (rows[0].shape, rows[0].dtype)
        for row in rows:
            if row.ndim != len(shape):
                raise self._unlike(row.shape, row.dtype)
        if not shape:  # Tensors that NumPy could not read while they were in a list.
            return self.column(np.stack(rows), len(rows))
        self._ragged = True
        return object_column(rows)

    def _unlike(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> UsageError:
        assert self._first is not None
        return UsageError(
            f"the rows of {self._label} are {dtype} of shape {shape}, but were {self._first[1]} "
            f"of shape {self._first[0]} before. Keep to one dtype and one number of axes."
        )

    def tidy(self, column: Array) -> Array:
        """Stack a ragged column whose rows are alike, as if no other episode had been played."""
        if self._ragged and len(shapes := {np.shape(row) for row in column.flat}) == 1:
            return np.stack(column.ravel().tolist()).reshape(*column.shape, *shapes.pop())
        return column

    def as_given(self, column: Array) -> Any:
        """Return these rows as a policy gives them: in a list, if they may differ in length."""
        return list(column) if self._ragged else column


_Tree: TypeAlias = "_Leaf | dict[Any, _Tree] | tuple[_Tree, ...]"


class Extras:
    """The extras of one policy. Its first answer shows how they are nested."""

    def __init__(self, first: Any, rows: int) -> None:
        if not isinstance(first, Mapping):
            raise UsageError(f"a Decision's extras must be a dict of arrays, not {first!r:.80}.")
        self._tree = _tree_of(first, rows, "extras")

    def split(self, extras: Any, rows: int) -> list[Array]:
        return [leaf.column(value, rows) for leaf, value in _pair(self._tree, extras, "extras")]

    def join(self, columns: list[Array]) -> Any:
        rest = iter(columns)
        return _join(self._tree, lambda leaf: leaf.tidy(next(rest)))

    def as_given(self, columns: list[Array]) -> Any:
        """Return extras that `split` takes, as it would have taken the policy's own."""
        rest = iter(columns)
        return _join(self._tree, lambda leaf: leaf.as_given(next(rest)))

    def row(self, columns: list[Array], row: int) -> Any:
        rest = iter(columns)
        return _join(self._tree, lambda leaf: own_copy(next(rest)[row]))


def copy_extras(extras: Any) -> Any:
    """Copy extras as they are nested. A tensor becomes an array, without its graph or its base."""
    if isinstance(extras, Mapping):
        return {key: copy_extras(part) for key, part in extras.items()}
    if type(extras) in (list, tuple):
        return type(extras)(map(copy_extras, extras))
    with suppress(*_UNREADABLE):  # Recording it says why.
        if hasattr(extras, "detach") or type(extras) is np.ndarray:
            return _as_array(extras).copy()
        return own_copy(extras)
    return extras


def as_ragged(array: Array, axes: int) -> Array:
    """Return an object array with the first `axes` axes, whose cells hold the further ones."""
    cells = object_column([array[place].copy() for place in np.ndindex(array.shape[:axes])])
    return cells.reshape(array.shape[:axes])


def _as_array(value: Any) -> Array:
    array = to_array(value)
    if array.dtype.kind in "SU":  # It is only as wide as its longest, and would cut later ones.
        return np.array(value, object)
    return with_own_objects([array])[0]


def _tree_of(value: Any, rows: int, label: str) -> _Tree:
    if isinstance(value, Mapping):
        return {key: _tree_of(child, rows, f"{label}[{key!r}]") for key, child in value.items()}
    if isinstance(value, tuple) and all(_is_batched(child, rows) for child in value):
        if len(value) == rows and _is_hollow(value):  # Such as infos that are empty so far.
            return _Leaf(label)
        return tuple(_tree_of(child, rows, f"{label}[{i}]") for i, child in enumerate(value))
    return _Leaf(label)


def _is_batched(value: Any, rows: int) -> bool:
    if isinstance(value, Mapping):
        return all(_is_batched(child, rows) for child in value.values())
    if isinstance(value, tuple) and all(_is_batched(child, rows) for child in value):
        return True
    return has_rows(value, rows)


def _is_hollow(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_hollow, value.values()))
    return isinstance(value, tuple) and all(map(_is_hollow, value))


def _pair(tree: _Tree, value: Any, label: str) -> Iterator[tuple[_Leaf, Any]]:
    if isinstance(tree, _Leaf):
        yield tree, value
    elif isinstance(tree, tuple):
        if not isinstance(value, tuple) or len(value) != len(tree):
            raise UsageError(
                f"{label} must be a tuple of {len(tree)} parts, as before, not {value!r:.80}. "
                "If its entries are rows, pass a list."
            )
        for place, child in enumerate(tree):
            yield from _pair(child, value[place], f"{label}[{place}]")
    else:
        if not isinstance(value, Mapping):
            raise UsageError(f"{label} must be a dict of arrays, as before, not {value!r:.80}.")
        if value.keys() != tree.keys():
            raise UsageError(
                f"the policy returned the {label} {list(value)}, but {list(tree)} before. "
                "Return the same ones each time."
            )
        for key, child in tree.items():
            yield from _pair(child, value[key], f"{label}[{key!r}]")


def _join(tree: _Tree, value_of: Callable[[_Leaf], Any]) -> Any:
    if isinstance(tree, _Leaf):
        return value_of(tree)
    if isinstance(tree, tuple):
        return tuple(_join(child, value_of) for child in tree)
    return {key: _join(child, value_of) for key, child in tree.items()}
