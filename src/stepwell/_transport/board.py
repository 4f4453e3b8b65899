"""The board: one array per field, one row per env, in memory that both sides can reach.

A row belongs to its worker from a request until `answered` shows that request's ticket, and to
the caller from then until the next request. So a finished row needs no message to be read: it can
be had while a slow env holds the worker, and after the worker has died.
"""

import math
import mmap
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stepwell._transport.alarm import alarm_bytes
from stepwell._values.infos import Blobs, Infos
from stepwell._values.spaces import Array, Layout, count_nonzero

Index: TypeAlias = slice | Array
Allocate: TypeAlias = Callable[[tuple[int, ...], Any], Array]
Put: TypeAlias = Callable[["BlobColumn", int, bytes], None]

SLOT_BYTES = 1984  # Not a power of two, which would put every row in the same cache sets.
TASK_BYTES = 448
_SPILLED = -1
_CACHE_LINE = 64


def copy_rows(array: Array, index: Index) -> Array:
    return array[index].copy() if type(index) is slice else array.take(index, 0)


def cells(array: Array) -> Any:
    """Return a view that stores one number in a third of the time that the array takes."""
    return array.data


def _whole_lines(size: int) -> int:
    return -(-size // _CACHE_LINE) * _CACHE_LINE


class BlobColumn:
    """A byte string per row. One that is too long for its slot is "spilled" into a message."""

    def __init__(self, allocate: Allocate, name: str) -> None:
        self.name = name
        self.sizes = allocate((), np.int32)
        self.data = allocate((SLOT_BYTES,), np.uint8)
        self.spilled: dict[int, bytes] = {}  # Filled on the caller's side only.
        self.bytes, self.size_cells = self.data.reshape(-1).data, cells(self.sizes)

    def put(self, row: int, blob: bytes) -> bool:
        """Write a row's bytes, and return whether they fitted."""
        size = len(blob)
        if size > SLOT_BYTES:
            self.sizes[row] = _SPILLED
            return False
        start = row * SLOT_BYTES
        self.bytes[start : start + size] = blob
        self.size_cells[row] = size
        return True

    def get(self, row: int) -> bytes:
        if (size := self.sizes[row]) == _SPILLED:
            return self.spilled.get(row, b"")
        return self.data[row, :size].tobytes()

    def read(self, index: Index, ids: Array) -> Blobs | None:
        """Copy rows out. None stands for rows that are all empty."""
        sizes = self.sizes[index]
        if not count_nonzero(sizes):
            return None
        data = self.data[index, : max(sizes.item(sizes.argmax()), 0)]
        spilled = {}
        if self.spilled:
            rows = np.arange(len(self.sizes))[index]
            for position in np.flatnonzero(sizes == _SPILLED).tolist():
                spilled[position] = self.spilled[rows[position]]
        if type(index) is slice:
            sizes, data = sizes.copy(), data.copy()
        return Blobs(ids, sizes, data, spilled)

    def write(self, rows: Array, blobs: Blobs | None) -> None:
        """Put back what `read` has copied out, perhaps of another board."""
        self.sizes[rows] = 0 if blobs is None else blobs.sizes
        if blobs is not None:
            self.data[rows, : blobs.data.shape[1]] = blobs.data
            self.spilled |= {rows.item(place): blob for place, blob in blobs.spilled.items()}

    def copy_from(self, other: "BlobColumn", index: Index) -> None:
        self.sizes[index] = sizes = other.sizes[index]
        width = sizes.max(initial=0)
        self.data[index, :width] = other.data[index, :width]
        for row in np.arange(len(self.sizes))[index][sizes == _SPILLED].tolist():
            self.spilled[row] = other.get(row)


class Copied(NamedTuple):
    """Some rows of a `Frame`, out of shared memory."""

    arrays: list[Array]
    objects: Blobs | None
    infos: Infos


FrameRows: TypeAlias = tuple[list[Array], Blobs | None, Blobs | None]  # Arrays, objects and infos.


class Shown(NamedTuple):
    """One row of a `Frame`, out of shared memory."""

    arrays: list[Array]
    objects: bytes
    info: bytes


class BoardRow(NamedTuple):
    """All that an env answered. It has a `final` if its step ended an episode and it was reset."""

    now: Shown
    final: Shown | None
    reward: Array
    terminated: bool
    truncated: bool


class Frame:
    """An observation and an info per row."""

    def __init__(self, allocate: Allocate, layout: Layout, name: str) -> None:
        self.arrays = [
            allocate(leaf.shape, leaf.dtype) for leaf in layout.leaves if not leaf.pickled
        ]
        self.infos = BlobColumn(allocate, f"{name} infos")
        # A row's pickled leaves, one pickle after the other.
        self.objects = BlobColumn(allocate, f"{name} objects") if layout.has_pickled else None

    def read(self, index: Index, ids: Array) -> "Copied":
        arrays = [copy_rows(array, index) for array in self.arrays]
        objects = self.objects.read(index, ids) if self.objects else None
        return Copied(arrays, objects, Infos(len(ids), self.infos.read(index, ids)))

    def export(self, rows: Array) -> FrameRows:
        objects = self.objects.read(rows, rows) if self.objects else None
        return [array[rows] for array in self.arrays], objects, self.infos.read(rows, rows)

    def write(self, rows: Array, exported: FrameRows) -> None:
        arrays, objects, infos = exported
        for array, values in zip(self.arrays, arrays, strict=True):
            array[rows] = values
        if self.objects:
            self.objects.write(rows, objects)
        self.infos.write(rows, infos)

    def read_row(self, row: int) -> Shown:
        arrays = [array[row, ...].copy() for array in self.arrays]
        return Shown(arrays, self.objects.get(row) if self.objects else b"", self.infos.get(row))

    def write_row(self, row: int, shown: Shown, put: Put) -> None:
        for array, value in zip(self.arrays, shown.arrays, strict=True):
            array[row] = value
        if self.objects:
            put(self.objects, row, shown.objects)
        put(self.infos, row, shown.info)

    def has_nan(self, row: int) -> bool:
        return any(array.dtype.kind == "f" and np.isnan(array[row]).any() for array in self.arrays)

    def copy_observations_from(self, other: "Frame", index: Index) -> None:
        for mine, theirs in zip(self.arrays, other.arrays, strict=True):
            mine[index] = theirs[index]
        if self.objects is not None and other.objects is not None:
            self.objects.copy_from(other.objects, index)


class Board:
    """The arrays of `rows`, out of a pool of `num_envs` whose memory is `get_memory(size)`."""

    released = False

    def __init__(
        self,
        observations: Layout,
        actions: Layout,
        reward_shape: tuple[int, ...],
        num_envs: int,
        rows: range,
        get_memory: Callable[[int], mmap.mmap],
    ) -> None:
        self.observation_layout, self.action_layout = observations, actions
        self.reward_shape = reward_shape
        memory: mmap.mmap | None = None
        end = first = _whole_lines(alarm_bytes(num_envs))  # There are no more workers than envs.

        def allocate(shape: tuple[int, ...], dtype: Any) -> Array:
            nonlocal end
            count, start = num_envs * math.prod(shape), end
            end += _whole_lines(count * np.dtype(dtype).itemsize)
            if memory is None:
                return np.empty((0, *shape), dtype)
            whole = np.frombuffer(memory, dtype, count, start).reshape(num_envs, *shape)
            return whole[rows.start : rows.stop]

        self._lay_out(allocate)  # A dry run, to learn the size.
        memory, end = get_memory(end), first
        self._lay_out(allocate)
        self.alarm_cells = memoryview(memory)[:first].cast("q")

    def _lay_out(self, allocate: Allocate) -> None:
        # Written by the caller. Pickled leaves travel with the request.
        leaves = self.action_layout.leaves
        self.actions = [allocate(leaf.shape, leaf.dtype) for leaf in leaves if not leaf.pickled]
        # The options of an env's next autoreset, as a pickle, while `rollouts` reads an iterator.
        self.next_tasks = allocate((TASK_BYTES,), np.uint8)

        # What to act on now, and what a step returned if its env was then reset.
        self.now = Frame(allocate, self.observation_layout, "now")
        self.final = Frame(allocate, self.observation_layout, "final")

        # Written by steps. A reset leaves them alone, so a failed autoreset can be tried again.
        self.rewards = allocate(self.reward_shape, np.float64)
        self.terminated = allocate((), np.bool_)
        self.truncated = allocate((), np.bool_)

        self.seeds = allocate((), np.int64)  # One more than the env's latest seed, or 0.
        self.step_seconds = allocate((), np.float64)
        self.reset_seconds = allocate((), np.float64)
        self.answered_at = allocate((), np.float64)
        self.answered = allocate((), np.int64)  # Written last.

    def put_next_tasks(self, rows: Array, pickles: Mapping[int, bytes]) -> None:
        """Write each pickle in the row that `rows` has at its key."""
        memory = self.next_tasks.data.cast("B")
        for place, pickled in pickles.items():
            start = rows.item(place) * TASK_BYTES
            memory[start : start + len(pickled)] = pickled

    def step_inputs(self, index: Index) -> list[Array]:
        """Return the columns that a worker reads to step these rows."""
        has_tasks = count_nonzero(self.next_tasks[index, 0])
        return [*self.actions, self.next_tasks] if has_tasks else self.actions

    def write_row(self, row: int, values: BoardRow, put: Put) -> None:
        self.now.write_row(row, values.now, put)
        if values.final is not None:
            self.final.write_row(row, values.final, put)
        self.rewards[row], self.terminated[row], self.truncated[row] = values[2:]

    def copy_rows_from(self, other: "Board", index: Index) -> None:
        """Copy the actions, replies and marks of some rows from another board."""
        for frame, source in ((self.now, other.now), (self.final, other.final)):
            frame.copy_observations_from(source, index)
            frame.infos.copy_from(source.infos, index)
        for mine, theirs in zip(self.actions, other.actions, strict=True):
            mine[index] = theirs[index]
        for name in ("rewards", "terminated", "truncated", "answered_at", "answered"):
            getattr(self, name)[index] = getattr(other, name)[index]

    def blob_column(self, name: str) -> BlobColumn:
        every = (self.now.infos, self.now.objects, self.final.infos, self.final.objects)
        return next(column for column in every if column and column.name == name)

    def release(self) -> None:
        """Drop every array, so that the memory can be unmapped whoever still holds this board."""
        vars(self).clear()
        self.released = True
