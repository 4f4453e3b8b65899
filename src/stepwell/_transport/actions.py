"""Checks a batch of actions before any env sees it."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from stepwell._errors import UsageError
from stepwell._transport.spaces import Array, Layout, Leaf, count_nonzero, has_rows, object_column


class ActionChecker:
    """Turns what the caller passed into one column per leaf, or raises `UsageError`."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._checks = [_LeafCheck(leaf) for leaf in layout.leaves]

    def columns(self, actions: Any, ids: Array) -> list[Array]:
        """The columns may share memory with `actions`, and have their leaves' dtypes."""
        if not self._layout.nested:
            return [self._checks[0].column(actions, ids)]
        try:
            parts = self._layout.split_batch(actions)
        except (ValueError, TypeError) as error:
            raise UsageError(f"{error}. The action space is {self._layout.space}.") from None
        return [check.column(part, ids) for check, part in zip(self._checks, parts, strict=True)]


def _whole_number_bounds(leaf: Leaf) -> tuple[Any, Any]:
    space = leaf.space
    if isinstance(space, spaces.Discrete):
        return int(space.start), int(space.start) + int(space.n) - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + (space.nvec - 1)
    if isinstance(space, spaces.MultiBinary) or leaf.dtype.kind == "b":
        return 0, 1
    # A Box passes on what lies beyond its bounds, but not what its dtype would wrap around.
    return np.iinfo(leaf.dtype).min, np.iinfo(leaf.dtype).max


class _LeafCheck:
    def __init__(self, leaf: Leaf) -> None:
        self._leaf = leaf
        self._label = leaf.label("actions")
        self._pickled = leaf.pickled
        self._whole = leaf.dtype.kind in "biu"
        self._usual_kinds = "biu" if self._whole else "biuf"
        self._always_legal: tuple[float, float] = -math.inf, math.inf
        if self._whole:
            self._low, self._high = _whole_number_bounds(leaf)
            self._always_legal = int(np.max(self._low)), int(np.min(self._high))

    def column(self, value: Any, ids: Array) -> Array:
        leaf, count = self._leaf, len(ids)
        if self._pickled:
            return self._objects(value, count)
        array = value if type(value) is np.ndarray else self._as_array(value)
        shape = (count, *leaf.shape)
        if array.shape != shape or not array.size:
            if array.shape == shape or array.size == 0 == count:
                return np.empty(shape, leaf.dtype)
            raise UsageError(
                f"{self._label} has shape {array.shape}, but expected {shape}: "
                f"one action of {leaf.space} for each of {count} envs."
            )
        low, high = self._always_legal
        # argmin and argmax cost a fifth of min and max on small arrays, and both stop at a NaN.
        if not (
            array.dtype.kind in self._usual_kinds
            and low <= array.item(array.argmin())
            and array.item(array.argmax()) <= high
        ):
            self._check_values(array, ids)
        # Under `np.seterr` a cast can raise, which must happen before the step is on the ledger.
        return array.astype(leaf.dtype, copy=False)

    def _check_values(self, array: Array, ids: Array) -> None:
        kind = array.dtype.kind
        if kind == "f":
            if count_nonzero(np.isnan(array)):
                raise self._refusal(array, np.isnan(array), ids, "holds NaN")
            if self._whole and count_nonzero(fractional := array != np.floor(array)):
                raise self._refusal(array, fractional, ids, "is not a whole number")
        elif kind not in "biu":
            raise UsageError(f"{self._label} must be numbers, but has dtype {array.dtype}.")
        if self._whole and count_nonzero(outside := (array < self._low) | (array > self._high)):
            raise self._refusal(array, outside, ids, "is out of range")

    def _as_array(self, value: Any) -> Array:
        try:
            return np.asarray(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"{self._label} cannot be read as an array ({error}). "
                "Pass an array, a list or a CPU tensor."
            ) from None

    def _objects(self, value: Any, count: int) -> Array:
        if not has_rows(value, count):
            raise UsageError(
                f"{self._label} must be a list with one action for each of {count} envs, "
                f"but got {value!r:.80}."
            )
        return object_column(value)

    def _refusal(self, array: Array, wrong: Array, ids: Array, reason: str) -> UsageError:
        row = np.argwhere(wrong)[0, 0]
        where = f" in {self._label}" if self._leaf.path else ""
        return UsageError(
            f"the action for env {ids[row]}{where} {reason}: got {array[row]}, "
            f"and the space is {self._leaf.space}. No env was stepped."
        )
