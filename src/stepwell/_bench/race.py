"""Runs contenders in turns, so that a noisy machine slows them all alike."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from time import perf_counter
from typing import TypeAlias

# Runs for about so many seconds, and returns its steps per second.
Lap: TypeAlias = Callable[[float], float]
Contender: TypeAlias = AbstractContextManager[Lap]


@dataclass(frozen=True)
class Rate:
    laps: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.laps)

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a share of the median."""
        if len(self.laps) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.laps, method="inclusive")
        return (high - low) / 2 / self.median

    def ratio_to(self, other: "Rate") -> float:
        """The median over the rounds of one race, which cancels the machine's drift."""
        return statistics.median(a / b for a, b in zip(self.laps, other.laps, strict=True))

    def __str__(self) -> str:
        return f"{abbreviate(self.median)} ±{self.spread:.0%}"


def abbreviate(number: float) -> str:
    """Three digits: 9.42k, 132k, 5.9M."""
    number = float(f"{number:.3g}")
    scale, suffix = (1e6, "M") if number >= 1e6 else (1e3, "k") if number >= 1e3 else (1, "")
    return f"{number / scale:g}{suffix}"


def lap_of(advance: Callable[[], int]) -> Lap:
    """A lap that calls `advance`, which returns how many steps it made, until the time is up."""

    def lap(seconds: float) -> float:
        steps, started = 0, perf_counter()
        while True:
            steps += advance()
            if (elapsed := perf_counter() - started) >= seconds:
                return steps / elapsed

    return lap


def race(
    contenders: Mapping[str, Contender],
    *,
    rounds: int = 5,
    seconds: float = 0.4,
    warm_up: bool = True,
) -> dict[str, Rate]:
    """Start them all, warm each up, then give each one lap per round."""
    with ExitStack() as stack:
        laps = {name: stack.enter_context(contender) for name, contender in contenders.items()}
        count = rounds + warm_up
        results = [{name: lap(seconds) for name, lap in laps.items()} for _ in range(count)]
    return {name: Rate([result[name] for result in results[-rounds:]]) for name in laps}
