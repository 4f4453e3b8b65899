"""What a policy returns, and that answer as columns to record."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from stepwell._batch import Batch
from stepwell._envs.internals import Outline
from stepwell._episodes.extras import Extras
from stepwell._errors import UsageError
from stepwell._store.episode import Decision
from stepwell._values.actions import ActionChecker
from stepwell._values.copies import with_own_objects
from stepwell._values.spaces import Array, Layout

Policy: TypeAlias = Callable[[Batch], Any]


def actions_of(answer: Any) -> Any:
    actions = answer.actions if isinstance(answer, Decision) else answer
    if actions is None:
        raise UsageError("the policy returned None. It must return one action per row.")
    return actions


class AnswerColumns:
    """Takes each answer of one policy apart into columns: the actions' leaves, then the extras."""

    def __init__(self, envs: Outline) -> None:
        self.layout = Layout(envs.action_space)
        self._checker = ActionChecker(self.layout, envs.own_action_spaces)
        self._extras: Extras | None = None
        self._only_arrays = False  # The space is one array, and the policy gives no extras.

    def split(self, answer: Any, ids: Array) -> list[Array]:
        """Check an answer, and return its columns. Objects are copied: a policy may reuse them."""
        columns = self._checker.columns(actions_of(answer), ids)
        if self.layout.has_pickled:
            columns = with_own_objects(columns)
        return columns + self._split_extras(answer, len(ids))

    def _split_extras(self, answer: Any, rows: int) -> list[Array]:
        extras = answer.extras if isinstance(answer, Decision) else {}
        if self._extras is None:
            self._extras = Extras(extras, rows)
            self._only_arrays = self.layout.is_one_array and not extras
        return self._extras.split(extras, rows)

    def select(self, answer: Any, used: Array, order: Array) -> Decision:
        """Of an answer for all envs, return the rows of the mask `used`, rearranged by `order`."""
        checked = self._checker.columns(actions_of(answer), np.arange(len(used)), used)
        actions, rows = [column[order] for column in checked], used.nonzero()[0][order]
        columns = [column[rows] for column in self._split_extras(answer, len(used))]
        assert self._extras is not None
        return Decision(self.layout.batch(actions), self._extras.as_given(columns))

    def one_decision(self, columns: list[Array], row: int) -> Decision:
        """Return one row of the columns, with no axis for the rows."""
        count = len(self.layout.leaves)
        assert self._extras is not None
        return Decision(
            self.layout.row(columns[:count], row), self._extras.row(columns[count:], row)
        )

    def split_accepted(self, answer: Any, ids: Array) -> list[Array]:
        """Do as `split` does, for actions that were checked. A bare array is returned uncast."""
        if self._only_arrays and type(answer) is np.ndarray:
            return [answer]
        return self.split(answer, ids)

    def unzip(self, columns: list[Array]) -> tuple[list[Array], dict[str, Any]]:
        """Return the actions' columns, and the extras as the policy nests them."""
        if self._only_arrays or self._extras is None:
            return columns, {}
        count = len(self.layout.leaves)
        return columns[:count], self._extras.join(columns[count:])

    def nothing(self) -> tuple[list[Array], dict[str, Any]]:
        """Return what `unzip` gives for no steps, even if the policy has never been called."""
        return [np.zeros((0, *leaf.shape), leaf.dtype) for leaf in self.layout.leaves], {}
