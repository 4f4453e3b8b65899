"""The episode store: its cost and size on Pong, its memory, and opening 100,000 episodes."""

import contextlib
import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import numpy as np

import stepwell
from benchmarks.tables import Figure, beside
from stepwell._bench.race import Lap, abbreviate, race
from stepwell._store.folder import episode_path
from stepwell._system import machine

PONG, PONG_EPISODES = "stepwell/Pong-v5", 2
PLAYED, OPENED = 10_000, 100_000


@contextlib.contextmanager
def collecting(pool: stepwell.Pool, *, stored: bool) -> Iterator[Lap]:
    def lap(_seconds: float) -> float:
        with tempfile.TemporaryDirectory() as folder:
            before, started = pool.stats().steps.sum(), perf_counter()
            stepwell.collect(pool, episodes=PONG_EPISODES, seed=0, store=folder if stored else None)
            return (pool.stats().steps.sum() - before) / (perf_counter() - started)

    yield lap


def pong() -> Figure:
    with (
        stepwell.Pool(PONG, PONG_EPISODES) as pool,
        tempfile.TemporaryDirectory() as folder,
    ):
        contenders = {name: collecting(pool, stored=name == "store") for name in ("list", "store")}
        rates = race(contenders, rounds=7)
        store = stepwell.collect(pool, episodes=PONG_EPISODES, seed=0, store=folder)
        raw = sum(e.obs.nbytes + e.actions.nbytes + e.rewards.nbytes for e in store)
        size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    job = f"Pong into a store, at {size / raw:.1%} of its raw size"
    return beside(job, rates["store"], "Into a list", rates["list"])


def many_episodes(folder: Path) -> Figure:
    resident: dict[int, int] = {}  # By the episodes begun, in tenths of all.
    begun = 0

    def policy(batch: stepwell.Batch) -> np.ndarray:
        nonlocal begun
        begun += np.count_nonzero(batch.first)
        if (tenth := 10 * begun // PLAYED) not in resident:
            resident[tenth] = machine.resident_memory()
        return np.zeros(len(batch), int)

    with stepwell.Pool("stepwell/CartPole-v1", 64) as pool:
        started = perf_counter()
        stepwell.collect(pool, policy, episodes=PLAYED, seed=0, store=folder)
        rate = PLAYED / (perf_counter() - started)
    # Opening reads names and no content, so links stand in for the rest at a fraction of the time.
    for index in range(PLAYED, OPENED):
        os.link(episode_path(folder, index % PLAYED, 1), episode_path(folder, index, 1))
    seconds = []
    for _ in range(5):
        started = perf_counter()
        count = len(stepwell.EpisodeStore(folder))
        seconds.append(perf_counter() - started)
    growth, opening = (resident[10] - resident[1]) / 1e6, statistics.median(seconds)
    return Figure(
        f"Short episodes stored; memory's growth over {PLAYED:,}; opening {count:,}",
        f"{abbreviate(rate)}/s; {growth:+.1f} MB; {opening:.2f} s",
    )


def report() -> list[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        many = many_episodes(Path(folder))
    return [pong(), many]
