"""Which envs a call is about: in the caller's numbering, in the pool's, and in each worker's."""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from stepwell._errors import Closed, UsageError, name_envs
from stepwell._system.signals import pass_on_if_from_handler
from stepwell._transport.board import Index
from stepwell._values.spaces import Array, count_nonzero

Ids: TypeAlias = Sequence[int] | Array

VIEW_IS_CLOSED = "this view is closed. Its pool is not: make a new view."

OWNERS = itertools.count(
    1
)  # Gives each scope, and each call that waits for its own rows, a number.


class Blocks:
    """How the envs are split over the workers: in runs whose lengths differ by one at most."""

    def __init__(self, num_envs: int, workers: int) -> None:
        self.num_envs = num_envs
        size, extra = divmod(num_envs, workers)
        edges = [index * size + min(index, extra) for index in range(workers + 1)]
        self.edges = np.array(edges, np.int64)
        self.ranges = [range(edges[index], edges[index + 1]) for index in range(workers)]
        self._whole_blocks = [(worker, None) for worker in range(workers)]
        self.worker_of = [index for index, block in enumerate(self.ranges) for _ in block]

    def locate(self, row: int) -> tuple[int, int]:
        """Return a row's worker, and its number there."""
        worker = self.worker_of[row]
        return worker, row - self.ranges[worker].start

    def by_worker(self, rows: Iterable[int]) -> dict[int, list[int]]:
        """Return each worker's own numbers for these rows, in the order given."""
        shares: dict[int, list[int]] = {}
        for worker, row in map(self.locate, rows):
            shares.setdefault(worker, []).append(row)
        return shares

    def split(self, index: Index) -> Iterable[tuple[int, Sequence[int] | None]]:
        """Return the workers of these rows, each with its own numbers for them or None for all."""
        is_everyone = isinstance(index, slice) and index == slice(0, self.num_envs)
        return self._whole_blocks if is_everyone else self._split(index)

    def _split(self, index: Index) -> Iterator[tuple[int, Sequence[int] | None]]:
        rows = range(self.num_envs)[index] if isinstance(index, slice) else sorted(index.tolist())
        start = 0
        while start < len(rows):
            worker = self.worker_of[rows[start]]
            block = self.ranges[worker]
            stop = bisect_left(rows, block.stop, start)
            whole = stop - start == len(block)
            yield worker, None if whole else [row - block.start for row in rows[start:stop]]
            start = stop


class Rows:
    """Some envs, in the order of the call.

    Attributes:
        ids: Their numbers in the caller's pool or view.
        numbers: Their rows on the board, which are their numbers in the whole pool.
        index: Selects those rows from an array. It is a slice where it can be, which is faster.
        backlog: Ready rows that a call has left over, which `oldest.py` keeps.
    """

    __slots__ = ("backlog", "ids", "index", "numbers")

    def __init__(self, ids: Array, numbers: Array, index: Index) -> None:
        self.ids, self.numbers, self.index = ids, numbers, index
        self.backlog: Array | None = None

    def at(self, positions: Array) -> "Rows":
        """Select the envs at these ascending positions."""
        if len(positions) == len(self.ids):
            return self
        numbers = self.numbers[positions]
        return Rows(self.ids[positions], numbers, numbers)

    def divide(self, mask: Array | None) -> "tuple[Rows, Rows | None]":
        """Return the envs outside the mask, and those in it if there are any."""
        if mask is None or not count_nonzero(mask):
            return self, None
        return self.at((~mask).nonzero()[0]), self.at(mask.nonzero()[0])


class Scope:
    """The envs of one pool or view, and the owner of the requests that it sends.

    `check_pool` raises if their pool can no longer be used.
    """

    __slots__ = ("__dict__", "__weakref__", "all", "closed")  # The C reads the last two.

    noun = "env"  # What messages call one of them.
    advice = "The pool still works. Reset {ids} to go on: async_reset(error.ids), then recv()."
    advice_if_replaced = "The other rows of this call can be had from recv()."

    def __init__(self, numbers: Array, check_pool: Callable[[], None] = lambda: None) -> None:
        self.owner, self._check_pool = next(OWNERS), check_pool
        self.closed = False
        self.receivers: list[int] = []  # The calls of `recv` under way. Only the first may go on.
        listed = numbers.tolist()
        first = listed[0]
        in_one_run = listed == list(range(first, first + len(listed)))
        index = slice(first, first + len(listed)) if in_one_run else numbers
        self.all = Rows(np.arange(len(listed)), numbers, index)

    @cached_property
    def ids_by_row(self) -> dict[int, int]:
        return {row: env_id for env_id, row in enumerate(self.all.numbers.tolist())}

    @cached_property
    def row_set(self) -> frozenset[int]:
        return frozenset(self.all.numbers.tolist())

    def check_open(self) -> None:
        self._check_pool()
        if self.closed:
            raise Closed(VIEW_IS_CLOSED)

    def part(self, ids: Ids | None = None) -> "Scope":
        """Return a new scope of these envs, with replies of its own."""
        self.check_open()
        return Scope(self.select(ids).numbers, self._check_pool)

    def select(self, ids: Ids | None) -> Rows:
        """Check the caller's ids, and return those envs. None stands for all."""
        if self.closed:
            raise Closed(VIEW_IS_CLOSED)
        if ids is None:
            return self.all
        array = check_ids(ids, len(self.all.ids))
        if len(array) == len(self.all.ids) and array.tobytes() == self.all.ids.tobytes():
            return self.all
        numbers = self.all.numbers[array]
        return Rows(array, numbers, numbers)

    def ids_of(self, rows: Sequence[int]) -> list[int]:
        """Return the ascending ids of those of the pool's `rows` that lie in this scope."""
        ids: list[int] = np.flatnonzero(np.isin(self.all.numbers, rows)).tolist()
        return ids

    def name(self, row: int) -> str:
        ids = self.ids_of([row])
        return f"{self.noun} {ids[0]}" if ids else f"the pool's {self.noun} {row}"

    def names(self, rows: Sequence[int]) -> str:
        return name_envs(self.ids_of(rows)).replace("env", self.noun, 1)


def check_ids(ids: Any, count: int) -> Array:
    """Return the ids as a new int64 array, if they are distinct and below `count`."""
    try:
        array = np.asarray(ids)
    except (TypeError, ValueError) as error:
        pass_on_if_from_handler(error)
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
