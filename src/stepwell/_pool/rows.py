"""Which envs a call is about: in the caller's numbering, in the pool's, and in each worker's."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from stepwell._errors import Closed, UsageError, name_envs
from stepwell._transport.board import Index
from stepwell._transport.spaces import Array

Ids: TypeAlias = Sequence[int] | Array
# A worker's index, and its own rows in ascending order; None if that is all of them.
Part: TypeAlias = tuple[int, list[int] | None]
# For a stall warning: what is waited for in words, its rows, and what the caller calls a row.
Awaited: TypeAlias = Callable[[], tuple[str, Sequence[int], Callable[[int], str]]]


class Blocks:
    """How the envs are split over the workers: in runs whose lengths differ by one at most."""

    def __init__(self, num_envs: int, workers: int) -> None:
        self.num_envs = num_envs
        size, extra = divmod(num_envs, workers)
        edges = [index * size + min(index, extra) for index in range(workers + 1)]
        self.ranges = [range(edges[index], edges[index + 1]) for index in range(workers)]
        self.worker_of = [index for index, block in enumerate(self.ranges) for _ in block]

    def locate(self, row: int) -> tuple[int, int]:
        """A row's worker, and its number there."""
        worker = self.worker_of[row]
        return worker, row - self.ranges[worker].start

    def split(self, rows: list[int]) -> list[Part]:
        rows, parts, start = sorted(rows), [], 0
        while start < len(rows):
            worker = self.worker_of[rows[start]]
            block = self.ranges[worker]
            stop, first = bisect_left(rows, block.stop, start), block.start
            whole = stop - start == len(block)
            parts.append((worker, None if whole else [row - first for row in rows[start:stop]]))
            start = stop
        return parts


class Rows:
    """Some envs, in the order of the call. `index` is a slice where it can be: that is faster."""

    __slots__ = ("ids", "index", "numbers", "parts")

    def __init__(self, ids: Array, numbers: Array, index: Index, parts: list[Part]) -> None:
        self.ids, self.numbers, self.index, self.parts = ids, numbers, index, parts


class Scope:
    """The envs of one pool or view, and the owner of the requests that it sends."""

    advice = "The pool still works. Reset {ids} to go on: async_reset(error.ids), then recv()."

    def __init__(self, numbers: Array, blocks: Blocks, owner: int) -> None:
        self.owner = owner
        self.closed = False
        self.receiving = False
        self._blocks = blocks
        listed = numbers.tolist()
        first = listed[0]
        in_one_run = listed == list(range(first, first + len(listed)))
        index = slice(first, first + len(listed)) if in_one_run else numbers
        self.all = Rows(np.arange(len(listed)), numbers, index, blocks.split(listed))
        self._all_ids = self.all.ids.tobytes()

    def check_open(self) -> None:
        if self.closed:
            raise Closed("this view is closed. Its pool is not: make a new view.")

    def select(self, ids: Ids | None) -> Rows:
        """Check the caller's ids."""
        self.check_open()
        if ids is None:
            return self.all
        if type(ids) is np.ndarray and ids.dtype == np.int64 and ids.ndim == 1:
            if ids.tobytes() == self._all_ids:
                return self.all
        array = check_ids(ids, len(self.all.ids))
        if array.tobytes() == self._all_ids:
            return self.all
        numbers = self.all.numbers[array]
        return Rows(array, numbers, numbers, self._blocks.split(numbers.tolist()))

    def unchecked(self, ids: Array) -> Rows:
        """Rows to read or write, for ids that are known to be good and ascending. No `parts`."""
        if len(ids) == len(self.all.ids):
            return self.all
        numbers = self.all.numbers[ids]
        return Rows(ids, numbers, numbers, [])

    def ids_of(self, rows: Sequence[int]) -> list[int]:
        """The ascending ids of those of the pool's `rows` that lie in this scope."""
        ids: list[int] = np.flatnonzero(np.isin(self.all.numbers, rows)).tolist()
        return ids

    def name(self, row: int) -> str:
        ids = self.ids_of([row])
        return f"env {ids[0]}" if ids else f"the pool's env {row}"

    def awaiting(self, missing: Callable[[], Sequence[int]]) -> Awaited:
        """Describe a wait for the pool's rows that `missing` lists."""
        return lambda: (name_envs(self.ids_of(missing())), missing(), self.name)


def check_ids(ids: Any, count: int) -> Array:
    """A fresh int64 array of distinct ids below `count`."""
    try:
        array = np.asarray(ids)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size):
        hint = " For a mask, pass np.flatnonzero(mask)." if array.dtype.kind == "b" else ""
        raise UsageError(f"ids must be a list of integers, such as [0], not {ids!r:.80}.{hint}")
    listed = array.tolist()
    if listed and (min(listed) < 0 or max(listed) >= count):
        wrong = [number for number in listed if not 0 <= number < count]
        raise UsageError(f"ids {wrong} are out of range: the envs are 0 to {count - 1}.")
    if len(set(listed)) < len(listed):
        values, counts = np.unique(array, return_counts=True)
        raise UsageError(f"ids {values[counts > 1].tolist()} are given twice. Name each env once.")
    return array.astype(np.int64)
