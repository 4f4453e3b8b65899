"""Shrinks screens by averaging over areas, first down and then across."""

from math import gcd

import numpy as np

from stepwell._values.spaces import Array


class AreaResizer:
    """Within one grey level of OpenCV's `INTER_AREA`.

    The weights repeat: from 210 rows to 84, each band of five becomes two. So only one period of
    them is needed, and only the bands that differ from the last screen's are worked out again.
    """

    def __init__(self, source: tuple[int, ...], height: int, width: int) -> None:
        """`source` is (channels, height, width)."""
        channels, source_height, source_width = source
        self._down, self._across = _Axis(source_height, height), _Axis(source_width, width)
        self._band_shape = (-1, self._down.period, source_width)
        count = channels * source_height // self._down.period
        self._bands = np.zeros(source, np.uint8).reshape(count, -1)
        self._shrunk = np.zeros((channels, height, width), np.uint8)
        self._shrunk_bands = self._shrunk.reshape(count, -1)

    def resize(self, screen: Array) -> Array:
        """The result is overwritten by the next call."""
        bands = screen.reshape(self._bands.shape)
        changed = np.logical_or.reduce(bands != self._bands, 1).nonzero()[0]
        if len(changed):
            self._bands[:] = bands
            lines = self._down.shrink(bands.take(changed, 0).reshape(self._band_shape))
            shrunk = self._across.shrink(lines.reshape(-1, self._across.period, 1))
            self._shrunk_bands[changed] = np.rint(shrunk).reshape(len(changed), -1)
        return self._shrunk


class _Axis:
    """Shrinks along one axis. With BLAS, the order of its sums would decide how halves round."""

    def __init__(self, source: int, target: int) -> None:
        weights = period_of_weights(source, target)
        self.period = weights.shape[1]
        # For each target pixel, the first source pixel that it covers, then the second, and so on.
        order = np.argsort(weights == 0, kind="stable")[:, : np.count_nonzero(weights, 1).max()]
        shares = np.take_along_axis(weights, order, 1).astype(np.float64)
        self._terms = list(zip(order.T.copy(), shares.T[..., None].copy(), strict=True))

    def shrink(self, periods: Array) -> Array:
        """Along axis 1 of three. Each term is rounded once, together with its sum."""
        total = np.zeros((), np.float32)
        for pixels, shares in self._terms:
            total = (periods.take(pixels, 1) * shares + total).astype(np.float32)
        return total


def period_of_weights(source: int, target: int) -> Array:
    """The share of each target pixel (rows) that each source pixel (columns) covers."""
    periods = gcd(source, target)
    source, target = source // periods, target // periods
    # Cut the period into source * target equal slivers, and count who has which.
    slivers = np.arange(source * target)
    weights = np.zeros((target, source))
    np.add.at(weights, (slivers // source, slivers // target), 1 / source)
    return weights.astype(np.float32)
