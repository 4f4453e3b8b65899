"""What the caller and a relay say to each other, in the arguments and results of actor calls.

What every step sends is made of plain tuples, since a class costs microseconds to pickle by name.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from stepwell._transport.board import BlobColumn, Board, Index
from stepwell._transport.messages import Reply, Request
from stepwell._values.spaces import Array

# Ray puts a value of over 100 KiB in its object store. Between nodes, that costs several times as
# much as smaller pieces in the call itself, up to a few megabytes.
_PIECE_BYTES = 100_000
_MOST_PIECES = 32


def count_pieces(size: int) -> int:
    count = size // _PIECE_BYTES + 1
    return count if count <= _MOST_PIECES else 1


def cut(data: bytes, count: int) -> list[bytes]:
    """Return `count` pieces. The last has all that the others have no room for."""
    last = (count - 1) * _PIECE_BYTES
    return [*(data[at : at + _PIECE_BYTES] for at in range(0, last, _PIECE_BYTES)), data[last:]]


# From the caller.


class Ask(NamedTuple):
    """Asks for `News` at once."""

    stack: bool = False
    kill: bool = False


# A request or a packed `Work`, and the columns that the worker has to find on its board.
Forward: TypeAlias = tuple[Request | bytes, list[bytes]]
Message: TypeAlias = Forward | Ask

# From the relay.

# A part of the board, some of its rows or None for all, the longest blob's size, and the columns.
Shipment: TypeAlias = tuple[str, list[int] | None, int, list[bytes]]


class News(NamedTuple):
    number: int
    shipments: list[Shipment]
    replies: list[Reply]
    activity: tuple[int, int, float, int | None, float]  # With an age for `since`: clocks differ.
    stack: str | None
    ending: str | None


# A reset must leave a step's results as they are, and `final` is of use only where `done`.
ANSWER, OUTCOME, FINAL = "answer", "outcome", "final"


def carried_over(board: Board) -> list[Array]:
    """Return what a worker takes over from the one before it."""
    return [board.seeds, board.step_seconds, board.reset_seconds]


def locate(rows: Sequence[int] | None, block: range) -> Index:
    """Return where some of a block's rows, or all of them, lie on a board."""
    return slice(block.start, block.stop) if rows is None else np.array(rows) + block.start


def dump_rows(arrays: Sequence[Array], index: Index) -> list[bytes]:
    return [array[index].tobytes() for array in arrays]


def load_rows(arrays: Sequence[Array], index: Index, columns: Sequence[bytes]) -> None:
    count = index.stop - index.start if isinstance(index, slice) else len(index)
    for array, column in zip(arrays, columns, strict=True):
        array[index] = np.ndarray((count, *array.shape[1:]), array.dtype, column)


def ship(board: Board, part: str, index: Index) -> Shipment:
    """Copy rows off a relay's board. A slice stands for all of them."""
    width = 0
    for blobs in _blob_columns(board, part):
        sizes = blobs.sizes[index]
        width = max(width, sizes.item(sizes.argmax()))
    rows = None if isinstance(index, slice) else index.tolist()
    return part, rows, width, dump_rows(_arrays(board, part, width), index)


def unload(board: Board, shipment: Shipment, block: range, now: float) -> None:
    """Write a shipment of `block` onto the caller's board.

    Its rows are all as old as its arrival, so `recv` takes them together. Mixing them with another
    worker's would split each later `send` into two calls.
    """
    part, rows, width, columns = shipment
    index = locate(rows, block)
    if part == ANSWER:
        board.answered_at[index] = now
    load_rows(_arrays(board, part, width), index, columns)


def _blob_columns(board: Board, part: str) -> list[BlobColumn]:
    if part == OUTCOME:
        return []
    frame = board.now if part == ANSWER else board.final
    return [frame.infos, frame.objects] if frame.objects else [frame.infos]


def _arrays(board: Board, part: str, width: int) -> list[Array]:
    if part == OUTCOME:
        return [board.rewards, board.terminated, board.truncated]
    arrays = [*(board.now if part == ANSWER else board.final).arrays]
    for blobs in _blob_columns(board, part):
        arrays += [blobs.sizes, blobs.data[:, :width]] if width else [blobs.sizes]
    if part == ANSWER:
        arrays += [*carried_over(board), board.answered]
    return arrays
