"""Lists of copies between columns, which compiled code carries out for one env at a time.

They are data, so the loop that runs them is the same for any spaces, infos and options.
"""

import ctypes
from typing import Any

import numpy as np

from stepwell._values.spaces import Array

# The bytes of an entry at which its six words lie.
TARGET, TARGET_STRIDE, SOURCE, SOURCE_STRIDE, SIZE, ONLY_IF, ENTRY_BYTES = range(0, 56, 8)


class Copies:
    """One list of copies. `cell` holds its address, which changes as it grows."""

    def __init__(self) -> None:
        self._entries: list[int] = []
        self._in_use: list[Any] = []
        self.cell = np.zeros((), np.int64)
        self._publish()

    def add(self, target: Array | int, source: Array | int, only_if: Array | None = None) -> None:
        """Add a copy between two columns, either of which may be one address for all rows.

        `only_if` has an int64 for each source row, and those with 0 are left out.
        """
        size = (target if isinstance(source, int) else source)[:1].nbytes  # type: ignore[index]
        condition = 0 if only_if is None else only_if.ctypes.data
        if size:
            self._entries += [*_place(target), *_place(source), size, condition]
            self._in_use += [target, source, only_if]
            self._publish()

    def _publish(self) -> None:
        self._words = np.array([*self._entries, 0], np.int64)
        self.cell[()] = self._words.ctypes.data


def _place(column: Array | int) -> tuple[int, int]:
    return (column, 0) if isinstance(column, int) else (column.ctypes.data, column.strides[0])


def peek(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def move(target: int, source: int, size: int) -> None:
    ctypes.memmove(target, source, size)


def copy(entries: int, target_row: int, source_row: int) -> None:
    """Carry out for one row the list that lies at this address."""
    entry, target_row, source_row = int(entries), int(target_row), int(source_row)
    while peek(entry + TARGET):
        condition = peek(entry + ONLY_IF)
        if condition == 0 or peek(condition + 8 * source_row):
            move(
                peek(entry + TARGET) + target_row * peek(entry + TARGET_STRIDE),
                peek(entry + SOURCE) + source_row * peek(entry + SOURCE_STRIDE),
                peek(entry + SIZE),
            )
        entry += ENTRY_BYTES
