"""The returns of some episodes, and what they say about the policy."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The `returns` and `lengths` of episodes, in the order of their index."""

    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]

    @property
    def mean(self) -> float:
        """The mean return."""
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        """The standard deviation of the returns, as `returns.std()` gives it."""
        return float(self.returns.std())

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 95% confidence interval of the mean. One episode leaves it unbounded."""
        degrees = len(self.returns) - 1
        margin = _student_975(degrees) * self.std / math.sqrt(degrees) if degrees else math.inf
        return self.mean - margin, self.mean + margin

    def __repr__(self) -> str:
        low, high = self.interval
        return (
            f"Evaluation(episodes={len(self.returns)}, mean={self.mean:.6g}, std={self.std:.6g}, "
            f"interval=({low:.6g}, {high:.6g}))"
        )


def _student_975(degrees: int) -> float:
    """The 97.5% quantile of Student's t, within 0.01%. SciPy is too heavy for one number."""
    if degrees <= 4:
        return (12.7062, 4.30265, 3.18245, 2.77645)[degrees - 1]
    z = NormalDist().inv_cdf(0.975)
    cornish_fisher = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / degrees**power for power, term in enumerate(cornish_fisher))
