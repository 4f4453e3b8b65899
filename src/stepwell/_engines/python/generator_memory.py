"""Finds the memory in which `random`, NumPy and torch keep their global generators' states.

Their own functions take 120 µs to exchange those states, and copying the bytes takes 0.1 µs.
"""

import ctypes
import random
import struct
from typing import Any

import numpy as np
from numpy.random import mtrand

from stepwell._errors import warn

_TWISTER_BYTES = 4 * 624 + 4  # The words of a Mersenne Twister, and its position among them.
_TORCH_BYTES = 2544  # Its seed, a twister, and a spare normal number of each precision.
_MARKER = 0x1234_5678_9ABC_DEF1


def _view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def of_random(generator: random.Random) -> memoryview:
    """Return the memory that the generator's base class, which is written in C, adds to it."""
    header, size = object.__basicsize__, random.Random.__mro__[1].__basicsize__
    return _view(id(generator) + header, size - header)


def of_twister(twister: np.random.MT19937) -> memoryview:
    return _view(twister.ctypes.state_address, _TWISTER_BYTES)


def of_spare_normal(generator: np.random.RandomState) -> memoryview:
    """NumPy makes normal numbers in pairs. It keeps the second, and a flag just before it."""
    probe = mtrand.RandomState(0)
    probe.normal()
    spare: Any = probe.get_state()
    content = ctypes.string_at(id(probe), type(probe).__basicsize__)
    return _view(id(generator) + content.index(struct.pack("id", *spare[3:])), 16)


def of_torch(torch: Any) -> memoryview | None:
    """Return its generator's memory. Warn and return None if that has an unknown layout."""
    probe = torch.Generator().manual_seed(_MARKER)
    start = ctypes.string_at(probe._cdata, 256).find(struct.pack("Q", _MARKER))  # noqa: SLF001
    torch.randn(1, generator=probe, dtype=torch.float64, device="cpu")
    last = ctypes.string_at(probe._cdata + start + _TORCH_BYTES - 16, 9)  # noqa: SLF001
    spare = torch.randn(1, generator=probe, dtype=torch.float64, device="cpu").item()
    if start >= 0 and last == struct.pack("d?", spare, True):
        return _view(torch.default_generator._cdata + start, _TORCH_BYTES)  # noqa: SLF001
    warn(f"envs share the global generator of torch {torch.__version__}. Upgrade stepwell.")
    return None
