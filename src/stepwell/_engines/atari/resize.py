"""Shrinks screens by averaging over areas, as two small matrix products."""

from math import gcd

import numpy as np

from stepwell._transport.spaces import Array


class AreaResizer:
    """Within one grey level of OpenCV's `INTER_AREA`, in half its time.

    The weights repeat: from 210 rows to 84, each five become two. So one period is all that has
    to be multiplied.
    """

    def __init__(self, source: tuple[int, ...], height: int, width: int) -> None:
        """`source` is (channels, height, width)."""
        self._down = _period_of_weights(source[1], height)
        self._across = np.ascontiguousarray(_period_of_weights(source[2], width).T)
        self._screen = np.empty(source, np.float32)
        self._bands = self._screen.reshape(-1, self._down.shape[1], source[2])
        self._lowered = np.empty((len(self._bands), len(self._down), source[2]), np.float32)
        self._spans = self._lowered.reshape(-1, len(self._across))
        self._shrunk = np.empty((source[0], height, width), np.float32)
        self._shrunk_spans = self._shrunk.reshape(len(self._spans), -1)

    def resize(self, screen: Array, out: Array) -> None:
        self._screen[:] = screen
        np.matmul(self._down, self._bands, out=self._lowered)
        np.dot(self._spans, self._across, out=self._shrunk_spans)
        out[:] = np.rint(self._shrunk, out=self._shrunk)


def _period_of_weights(source: int, target: int) -> Array:
    """The share of each target pixel (rows) that each source pixel (columns) covers."""
    periods = gcd(source, target)
    source, target = source // periods, target // periods
    # Cut the period into source * target equal slivers, and count who has which.
    slivers = np.arange(source * target)
    weights = np.zeros((target, source))
    np.add.at(weights, (slivers // source, slivers // target), 1 / source)
    return weights.astype(np.float32)
