"""A NumPy generator for each env of a block, from which compiled code can draw too."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from stepwell._values.spaces import Array

_WORDS = 5  # Of NumPy's C struct `bitgen_t`: the state's address, then four functions that draw.
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class RowGenerators:
    def __init__(self, count: int) -> None:
        self.objects = np.empty(count, object)
        self.structs = np.zeros((count, _WORDS), np.uintp)
        self._unseeded = set(range(count))

    def seed(self, rows: Array, seeds: Mapping[int, int]) -> None:
        """Seed as Gymnasium's resets do: a row with no seed keeps its generator, if it has one."""
        unseeded = self._unseeded.intersection(rows.tolist()) if self._unseeded else ()
        for row in {*seeds, *unseeded}:
            self.renew(row, seeds.get(row))

    def save(self, row: int) -> Any:
        if row in self._unseeded:
            self.renew(row, None)
        return self.objects[row].bit_generator.state

    def load(self, row: int, state: Any) -> None:
        if row in self._unseeded:
            self.renew(row, None)
        self.objects[row].bit_generator.state = state

    def renew(self, row: int, seed: int | None) -> None:
        self.objects[row] = generator = np.random.default_rng(seed)
        struct = _open_capsule(generator.bit_generator.capsule, b"BitGenerator")
        self.structs[row] = (ctypes.c_size_t * _WORDS).from_address(struct)
        self._unseeded.discard(row)
