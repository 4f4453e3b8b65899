"""Checks a batch of actions before any env sees it."""

import math
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
from gymnasium import spaces

from stepwell._errors import UsageError
from stepwell._system.signals import pass_on_if_from_handler
from stepwell._values.spaces import (
    Array,
    Layout,
    Leaf,
    count_nonzero,
    has_rows,
    object_column,
    to_array,
)

_HOLDS_NAN = "holds NaN"


class ActionChecker:
    """Turns what the caller passed into one column per leaf, or raises `UsageError`.

    `own_spaces` has the envs whose space is not the layout's. It and `observed_nan` know an env by
    its number in the pool.
    """

    def __init__(
        self,
        layout: Layout,
        own_spaces: Mapping[int, spaces.Space[Any]] | None = None,
        observed_nan: Callable[[int], bool] = lambda number: False,
    ) -> None:
        self._layout = layout
        own = {number: Layout(space).leaves for number, space in (own_spaces or {}).items()}
        self.checks = [
            LeafCheck(leaf, {number: leaves[i] for number, leaves in own.items()}, observed_nan)
            for i, leaf in enumerate(layout.leaves)
        ]

    def columns(
        self, actions: Any, ids: Array, used: Array | None = None, numbers: Array | None = None
    ) -> list[Array]:
        """The columns may share memory with `actions`, and have their leaves' dtypes.

        With a mask of the rows that are `used`, the others are left out unseen. The envs'
        `numbers` are by default their `ids`, by which errors name them.
        """
        numbers = ids if numbers is None else numbers
        parts = self._split(actions) if self._layout.nested else [actions]
        if used is not None:
            if not all(has_rows(part, len(ids)) for part in parts):
                raise UsageError(
                    f"expected one action of {self._layout.space} for each of {len(ids)} envs, "
                    f"but got {actions!r:.80}."
                )
            positions = used.nonzero()[0]
            parts = [_take(part, positions) for part in parts]
            ids, numbers = ids[positions], numbers[positions]
        return [
            check.column(part, ids, numbers) for check, part in zip(self.checks, parts, strict=True)
        ]

    def _split(self, actions: Any) -> list[Any]:
        try:
            return self._layout.split_batch(actions)
        except (ValueError, TypeError) as error:
            pass_on_if_from_handler(error)
            raise UsageError(f"{error}. The action space is {self._layout.space}.") from None


def _take(part: Any, positions: Array) -> Any:
    if isinstance(part, np.ndarray) or hasattr(part, "detach"):
        return part[positions]
    return [part[position] for position in positions.tolist()]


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


class LeafCheck:
    def __init__(
        self, leaf: Leaf, own: Mapping[int, Leaf], observed_nan: Callable[[int], bool]
    ) -> None:
        self._leaf, self._own, self._observed_nan = leaf, own, observed_nan
        self._label = leaf.label("actions")
        self._pickled = leaf.pickled
        self._whole = leaf.dtype.kind in "biu"
        self._usual_kinds = "biu" if self._whole else "biuf"
        self._always_legal: tuple[float, float] = -math.inf, math.inf
        # For whole numbers, pairs of int64 bounds: one for all entries of an action, or one each.
        # What lies within them is legal for every env.
        self.bounds: Array | None = None
        if self._whole:
            self._own_bounds = {number: _whole_number_bounds(each) for number, each in own.items()}
            self._usual_bounds = _whole_number_bounds(leaf)
            lows, highs = zip(self._usual_bounds, *self._own_bounds.values(), strict=True)
            low, high = (
                reduce(narrower, (np.array(bound, object).reshape(-1) for bound in bounds))
                for narrower, bounds in [(np.maximum, lows), (np.minimum, highs)]
            )
            self.bounds = np.stack([low, high], 1).clip(max=2**63 - 1).astype(np.int64, order="C")
            self._always_legal = int(low.max()), int(high.min())

    def column(self, value: Any, ids: Array, numbers: Array) -> Array:
        leaf, count = self._leaf, len(ids)
        if self._pickled:
            return self._objects(value, count)
        array = value if type(value) is np.ndarray else self.as_array(value)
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
            if array.dtype.kind == "V" and "float" in array.dtype.name:  # JAX's bfloat16.
                array = array.astype(np.float32)
            self._check_values(array, ids, numbers)
        # Under `np.seterr` a cast can raise, which must happen before the step is on the ledger.
        return array.astype(leaf.dtype, copy=False)

    def _check_values(self, array: Array, ids: Array, numbers: Array) -> None:
        kind, refusal = array.dtype.kind, partial(self._refusal, array, ids, numbers)
        if kind == "f":
            if count_nonzero(np.isnan(array)):
                raise refusal(np.isnan(array), _HOLDS_NAN)
            if self._whole and count_nonzero(fractional := array != np.floor(array)):
                raise refusal(fractional, "is not a whole number")
        elif kind not in "biu":
            raise UsageError(f"{self._label} must be numbers, but has dtype {array.dtype}.")
        if self._whole and count_nonzero(outside := self._outside(array, numbers)):
            raise refusal(outside, "is out of range")

    def _outside(self, array: Array, numbers: Array) -> Array:
        low, high = self._usual_bounds
        outside: Array = (array < low) | (array > high)
        for row, number in enumerate(numbers.tolist() if self._own else ()):
            if number in self._own:
                low, high = self._own_bounds[number]
                outside[row] = (array[row] < low) | (array[row] > high)
        return outside

    def as_array(self, value: Any) -> Array:
        try:
            return to_array(value)
        except (TypeError, ValueError, RuntimeError) as error:
            pass_on_if_from_handler(error)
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

    def _refusal(
        self, array: Array, ids: Array, numbers: Array, wrong: Array, reason: str
    ) -> UsageError:
        row = np.argwhere(wrong)[0, 0]
        number, where = int(numbers[row]), f" in {self._label}" if self._leaf.path else ""
        cause = f"and the space is {self._own.get(number, self._leaf).space}"
        if reason is _HOLDS_NAN and self._observed_nan(number):
            cause = "but that env's observation was NaN already, so look at the env first"
        return UsageError(
            f"the action for env {ids[row]}{where} {reason}: got {array[row]}, {cause}. "
            "No env was stepped."
        )
