"""Records the steps of many envs with one array operation per column, and cuts episodes out."""

from collections import defaultdict

import numpy as np

from stepwell._episodes.extras import as_ragged
from stepwell._values.columns import put
from stepwell._values.spaces import Array

_MOST_LINES = 64
_PAGE_BYTES = 256 * 1024


class Tape:
    """Each env writes on a page of a few steps, or of one large step. Full pages are put aside.

    One array as long as the longest episode would be simpler, but would take that much memory
    for every env.
    """

    def __init__(self, num_envs: int) -> None:
        self._num_envs = num_envs
        self._lines = 0
        self._pages: list[Array] = []  # One per column, once the first write has shown them.
        self._full: defaultdict[int, list[list[Array]]] = defaultdict(list)

    def write(self, ids: Array, steps: Array, columns: list[Array]) -> None:
        if not self._lines:
            step_bytes = sum(column[:1].nbytes for column in columns)
            self._lines = min(_PAGE_BYTES // (step_bytes + 1) + 1, _MOST_LINES)
            leading = self._num_envs, self._lines
            self._pages = [np.empty((*leading, *c.shape[1:]), c.dtype) for c in columns]
        lines, has_long_ones = steps, steps.item(steps.argmax()) >= self._lines - 1
        if has_long_ones:
            lines = steps % self._lines
        for place, column in enumerate(columns):
            if self._pages[place].ndim > column.ndim + 1:
                self._make_ragged(place)
        put(self._pages, (ids, lines), columns)
        if has_long_ones:
            for env in ids[lines == self._lines - 1].tolist():
                self._full[env].append([page[env].copy() for page in self._pages])

    def _make_ragged(self, place: int) -> None:
        self._pages[place] = as_ragged(self._pages[place], 2)
        for pages in self._full.values():
            for page in pages:
                page[place] = as_ragged(page[place], 1)

    def cut(self, env: int, count: int) -> list[Array]:
        """Take the env's first `count` steps, and forget the rest."""
        if env not in self._full:
            return [page[env, :count].copy() for page in self._pages]
        pages = [*self._full.pop(env), [page[env] for page in self._pages]]
        whole, rest = divmod(count, self._lines)
        last = [column[:rest] for column in pages[whole]]
        return [np.concatenate(parts) for parts in zip(*pages[:whole], last, strict=True)]
