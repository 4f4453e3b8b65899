"""Looks for the fastest settings of a pool by changing one at a time.

Starting a pool is what costs, and the machine's speed drifts. So each challenger is started once,
tried with every `recv` size, and raced in turns against the best so far, which stays open.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from stepwell._bench.contenders import pool_lap
from stepwell._bench.race import Lap, race
from stepwell._envs.internals import internals
from stepwell._envs.pool import Pool
from stepwell._errors import Error
from stepwell._system import machine, monotonic

BACKENDS = ("process", "thread", "inline")
_MOST_WORKERS_PER_CORE = 4  # More than one pays where envs wait, on a simulator's socket say.
_FIRST_ENVS_PER_CORE = 8
_MARGIN = 1.03  # What a challenger must win by, so that noise does not grow the pool.
_CLOSE = 0.8  # Within this ratio, a first short race settles nothing.


class Shape(NamedTuple):
    """What is fixed when a pool starts."""

    backend: str
    workers: int | None  # None for a compiled env's default, which no number gives.
    num_envs: int

    def recv_sizes(self) -> list[int | None]:
        """Return the sizes to try, with None for lockstep. Inline envs gain nothing by others."""
        shares = () if self.backend == "inline" else (2, 4)
        return [None, *(self.num_envs // share for share in shares if self.num_envs >= share)]


@dataclass(frozen=True)
class Trial:
    """A shape at its best `recv` size, or the reason why it did not run."""

    shape: Shape
    recv: int | None = None
    steps_per_second: float = 0.0
    failure: str | None = None


@dataclass(frozen=True)
class Findings:
    best: Trial
    trials: list[Trial]
    complete: bool  # No single change is left to try.


def most_workers() -> int:
    return _MOST_WORKERS_PER_CORE * machine.usable_cores()


def neighbours(shape: Shape, max_envs: int) -> Iterator[Shape]:
    """The shapes one change away, the most promising first."""
    backend, workers, num_envs = shape
    yield Shape(backend, workers, min(4 * num_envs, max_envs))
    if workers is None:
        workers = min(machine.usable_cores(), num_envs)
    if backend != "inline":
        more = min(2 * workers, most_workers(), max_envs)
        yield Shape(backend, more, max(more, num_envs))
        yield Shape(backend, max(1, workers // 2), num_envs)
    shared = min(machine.usable_cores(), num_envs) if backend == "inline" else workers
    for other in BACKENDS:
        yield Shape(other, 1 if other == "inline" else shared, num_envs)
    yield Shape(backend, shape.workers, max(workers, num_envs // 4))


def search(
    env: Any,
    env_kwargs: Mapping[str, Any],
    *,
    policy_seconds: float,
    max_envs: int,
    seconds: float,
    on_trial: Callable[[Trial], None] = lambda trial: None,
) -> Findings:
    """Start from the pool's defaults. No new shape is started once `seconds` have passed."""
    deadline, lap_seconds = monotonic() + seconds, min(0.25, seconds / 200)
    first_count = min(_FIRST_ENVS_PER_CORE * machine.usable_cores(), max_envs)
    best = _Entrant(Pool(env, first_count, env_kwargs=env_kwargs, seed=0))
    trials: dict[Shape, Trial] = {}

    def record(trial: Trial) -> None:
        trials[trial.shape] = trial
        on_trial(trial)

    def untried() -> Shape | None:
        return next((each for each in neighbours(best.shape, max_envs) if each not in trials), None)

    try:
        best.try_recv_sizes(policy_seconds, lap_seconds)
        record(best.trial())
        while (shape := untried()) and monotonic() < deadline:
            challenger = None
            try:
                options: dict[str, Any] = shape._asdict()
                challenger = _Entrant(Pool(env, env_kwargs=env_kwargs, seed=0, **options))
                challenger.try_recv_sizes(policy_seconds, lap_seconds, rival=best)
                won = challenger.beats(best, lap_seconds)
                record(challenger.trial())
                if won:
                    best, challenger = challenger, best
            except Error as error:
                record(Trial(shape, failure=str(error).splitlines()[0]))
                best.pool.reset()  # It may be the one that failed.
            finally:
                if challenger is not None:
                    challenger.pool.close()
    finally:
        best.pool.close()
    return Findings(trials[best.shape], list(trials.values()), complete=untried() is None)


class _Entrant:
    """An open pool. Its rate is relative to the first entrant's, so that drift cancels out."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        origin = internals(pool).origin
        workers = None if origin.source.threads else origin.workers
        self.shape = Shape(origin.backend, workers, pool.num_envs)
        self.recv: int | None = None
        self.laps: dict[int | None, Lap] = {}
        self.rate = 0.0

    def trial(self) -> Trial:
        return Trial(self.shape, self.recv, self.rate)

    def try_recv_sizes(
        self, policy_seconds: float, seconds: float, rival: "_Entrant | None" = None
    ) -> None:
        self.pool.reset()
        sizes = self.shape.recv_sizes()
        self.laps = {recv: pool_lap(self.pool, recv, policy_seconds) for recv in sizes}
        rates = _medians(self.laps, 1, seconds)
        if rival is None or max(rates.values()) > _CLOSE**2 * rival.rate:
            rates = _medians(self.laps, 3, seconds)
        # Lockstep is the simplest loop to write, so async use must win by the margin too.
        self.recv = max(rates, key=lambda recv: rates[recv] * (1 if recv else _MARGIN))
        self.rate = rates[self.recv]

    def beats(self, rival: "_Entrant", seconds: float) -> bool:
        laps = {entrant: entrant.laps[entrant.recv] for entrant in (self, rival)}
        for rounds in (1, 4):
            rates = _medians(laps, rounds, seconds)
            ratio = rates[self] / rates[rival]
            if ratio < _CLOSE:
                break
        self.rate = ratio * rival.rate
        return ratio > _MARGIN


def _medians(laps: Mapping[Any, Lap], rounds: int, seconds: float) -> dict[Any, float]:
    contenders = {key: nullcontext(lap) for key, lap in laps.items()}
    rates = race(contenders, rounds=rounds, seconds=seconds, warm_up=False)
    return {key: rate.median for key, rate in rates.items()}
