"""Shrinks screens by averaging over areas, as two small matrix products."""

from math import gcd

import numpy as np

from stepwell._transport.spaces import Array


class AreaResizer:
    """Within one grey level of OpenCV's `INTER_AREA`, in a fraction of its time.

    The weights repeat: from 210 rows to 84, each band of five becomes two. So only one period of
    them is needed, and only the bands that differ from the last screen's are worked out again.
    """

    def __init__(self, source: tuple[int, ...], height: int, width: int) -> None:
        """`source` is (channels, height, width)."""
        channels, source_height, source_width = source
        self._down = period_of_weights(source_height, height)
        self._across = np.ascontiguousarray(period_of_weights(source_width, width).T)
        self._band_shape = (-1, self._down.shape[1], source_width)
        count = channels * height // len(self._down)
        self._bands = np.zeros(source, np.uint8).reshape(count, -1)
        self._shrunk = np.zeros((channels, height, width), np.uint8)
        self._shrunk_bands = self._shrunk.reshape(count, -1)

    def resize(self, screen: Array) -> Array:
        """The result is overwritten by the next call."""
        bands = screen.reshape(self._bands.shape)
        changed = np.logical_or.reduce(bands != self._bands, 1).nonzero()[0]
        if len(changed):
            self._bands[:] = bands
            pixels = bands.take(changed, 0).astype(np.float32).reshape(self._band_shape)
            shrunk = (self._down @ pixels).reshape(-1, len(self._across)).dot(self._across)
            self._shrunk_bands[changed] = np.rint(shrunk).reshape(len(changed), -1)
        return self._shrunk


def period_of_weights(source: int, target: int) -> Array:
    """The share of each target pixel (rows) that each source pixel (columns) covers."""
    periods = gcd(source, target)
    source, target = source // periods, target // periods
    # Cut the period into source * target equal slivers, and count who has which.
    slivers = np.arange(source * target)
    weights = np.zeros((target, source))
    np.add.at(weights, (slivers // source, slivers // target), 1 / source)
    return weights.astype(np.float32)
