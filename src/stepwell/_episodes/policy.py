"""What a policy returns, and that answer as columns to record."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space

from stepwell._batch import Batch
from stepwell._errors import UsageError
from stepwell._transport.actions import ActionChecker
from stepwell._transport.spaces import Array, Layout

Policy: TypeAlias = Callable[[Batch], Any]


@dataclass(frozen=True)
class Decision:
    """A policy's actions, with arrays to record beside them, such as values or log-probabilities.

    Attributes:
        actions: One per row of the batch.
        extras: By name, an array, list or CPU tensor with one entry per row. Each call must
            give the same names, shapes and dtypes.
    """

    actions: Any
    extras: Mapping[str, Any]


def actions_of(answer: Any) -> Any:
    actions = answer.actions if isinstance(answer, Decision) else answer
    if actions is None:
        raise UsageError("the policy returned None. It must return one action per row.")
    return actions


class AnswerColumns:
    """Takes each answer of one policy apart into columns: the actions' leaves, then the extras."""

    def __init__(self, action_space: Space[Any]) -> None:
        self.layout = Layout(action_space)
        self._checker = ActionChecker(self.layout)
        self._first_extras: dict[str, Array] | None = None

    def split(self, answer: Any, ids: Array) -> list[Array]:
        columns = self._checker.columns(actions_of(answer), ids)
        columns = [
            # A policy may fill the same list again.
            copy.deepcopy(column) if leaf.pickled else column.astype(leaf.dtype, copy=False)
            for column, leaf in zip(columns, self.layout.leaves, strict=True)
        ]
        extras = _as_arrays(answer.extras, len(ids)) if isinstance(answer, Decision) else {}
        if self._first_extras is None:
            self._first_extras = extras
        elif extras or self._first_extras:
            _check_alike(self._first_extras, extras)
        return columns + [extras[name] for name in self._first_extras]

    def unzip(self, columns: list[Array]) -> tuple[list[Array], dict[str, Array]]:
        """The actions' columns, and the extras by name."""
        count = len(self.layout.leaves)
        return columns[:count], dict(zip(self._first_extras or (), columns[count:], strict=True))


def _as_arrays(extras: Any, rows: int) -> dict[str, Array]:
    if not isinstance(extras, Mapping):
        raise UsageError(f"a Decision's extras must be a dict of arrays, not {extras!r:.80}.")
    arrays = {}
    for name, value in extras.items():
        try:
            array = np.asarray(value.detach() if hasattr(value, "detach") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"extras[{name!r}] cannot be read as an array ({error}). "
                "Pass an array, a list or a CPU tensor."
            ) from None
        if array.shape[:1] != (rows,):
            raise UsageError(
                f"extras[{name!r}] has shape {array.shape}, but the batch has {rows} rows. "
                "Give one entry per row."
            )
        # An array of strings is only as wide as its longest, and would cut later ones short.
        arrays[name] = array.astype(object) if array.dtype.kind in "SU" else array
    return arrays


def _check_alike(first: dict[str, Array], extras: dict[str, Array]) -> None:
    if first.keys() != extras.keys():
        raise UsageError(
            f"the policy returned the extras {list(extras)}, but {list(first)} before. "
            "Return the same ones each time."
        )
    for name, array in extras.items():
        shape, dtype = first[name].shape[1:], first[name].dtype
        if array.shape[1:] != shape or not np.can_cast(array.dtype, dtype):
            raise UsageError(
                f"the rows of extras[{name!r}] are {array.dtype} of shape {array.shape[1:]}, but "
                f"were {dtype} of shape {shape} before. Keep to one dtype and shape."
            )
