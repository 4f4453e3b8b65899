"""The returns of some episodes, and what they say about the policy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell._store.episode import plain, spell
from stepwell._values.hints import Reward


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The results of episodes, in the order of their index; on a seat, one for each agent.

    Where rewards have several objectives, the statistics are arrays with one entry for each.

    Attributes:
        returns: Each episode's sum of rewards.
        lengths: Each episode's number of steps.
        final_infos: Each episode's last info, which is empty if its reset failed.
        errors: By episode index, what ended an episode early under `on_failure="record"`.
    """

    returns: NDArray[np.float64]
    lengths: NDArray[np.int64]
    final_infos: Sequence[dict[str, Any]] = ()
    errors: Mapping[int, str] = field(default_factory=dict)
    _groups: NDArray[np.int64] | None = None  # Of each return. None if each stands alone.

    @property
    def mean(self) -> Reward:
        """The mean return."""
        return plain(self.returns.mean(0))

    @property
    def std(self) -> Reward:
        """The standard deviation of the returns, as `returns.std(0)` gives it."""
        return plain(self.returns.std(0))

    @property
    def interval(self) -> tuple[Reward, Reward]:
        """Student's 95% confidence interval of the mean, `(low, high)`.

        The agents of an episode count as one sample, and so do the episodes of a group. One sample
        leaves it unbounded.
        """
        mean = self.returns.mean(0)
        with np.errstate(invalid="ignore"):
            deviations = self._sum_by_group(self.returns - mean)
        count, margin = len(deviations), math.inf
        if count > 1:
            variance = np.square(deviations).sum(0) * count / (count - 1)
            margin = _student_975(count - 1) * np.sqrt(variance) / len(self.returns)
        return plain(mean - margin), plain(mean + margin)

    def _sum_by_group(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        if self._groups is None:
            return values
        groups, places = np.unique(self._groups, return_inverse=True)
        sums = np.zeros((len(groups), *values.shape[1:]))
        np.add.at(sums, places, values)
        return sums

    def __repr__(self) -> str:
        mean, std, low, high = map(spell, (self.mean, self.std, *self.interval))
        errors = f", errors={len(self.errors)}" if self.errors else ""
        return (
            f"Evaluation(episodes={len(self.returns)}, mean={mean}, std={std}, "
            f"interval=({low}, {high}){errors})"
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
