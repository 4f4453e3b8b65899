"""Workers are killed at random under `on_error="replay"`, and each row is checked.

`python -m benchmarks.replay_soak KILLS STEPS [WORKERS [SECONDS]]` goes on until it has had both
counts, or for so many seconds. Half of the envs never end their episode, and a quarter cannot be
copied. A row that differs ends it with a traceback.
"""

import collections
import contextlib
import math
import os
import random
import re
import signal
import sys
import threading
import time
import warnings
from functools import partial

import gymnasium
import numpy as np
import psutil

import stepwell
from benchmarks.tables import table
from stepwell._pool import replay_rules

FIELDS = "obs", "step_obs", "rewards", "done", "interrupted", "episode_returns", "episode_lengths"
MOMENTS = {
    "in step": "in a step, or its replay",
    "in reset": "in a step, or its replay",
    "in snapshot": "in a checkpoint",
    "in restore|constructor|start-up": "in a successor, before its replay",
    "": "between requests",
}


class Wander(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length: int | None, can_be_copied: bool, dies_in_checkpoints: float) -> None:
        self.length, self.can_be_copied, self.risk = length, can_be_copied, dies_in_checkpoints

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x = 0, self.np_random.normal(size=1)
        self.handle = None if self.can_be_copied else (each for each in ())
        return self.x, {}

    def step(self, action):
        self.t, self.x = self.t + 1, 0.9 * self.x + (action + self.np_random.normal())
        return self.x, self.x.item(), self.t == self.length, False, {}

    def __getstate__(self):
        # A checkpoint is too brief to be hit by chance.
        if self.can_be_copied and random.SystemRandom().random() < self.risk:
            os.kill(os.getpid(), signal.SIGKILL)
        return vars(self)


def factories(workers: int, risk: float) -> list:
    kinds = [(None, True), (50, True), (None, True), (70, False)]
    return [partial(Wander, *kind, risk) for kind in kinds] * workers


class Killer:
    """Kills one worker at random instants, up to three times before the caller gets its rows."""

    def __init__(self, worker: int, progress: threading.Condition, pause: float) -> None:
        self._name, self._progress, self._pause = str(worker), progress, pause
        self.is_on = True
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while self.is_on:
            time.sleep(random.uniform(0, self._pause))
            for again in range(random.choice([1, 1, 2, 3])):
                time.sleep(random.uniform(0, 3) * bool(again))
                self._kill()
            for _ in range(2):
                with self._progress:
                    self._progress.wait()

    def _kill(self) -> None:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                is_ours = process.environ().get("SOAK_WORKER") == self._name
                if self.is_on and is_ours and process.ppid() != os.getpid():  # Not its warden.
                    process.kill()


def soak(kills: int, steps: int, workers: int = 2, seconds: float = math.inf) -> str:
    counts, progress, sizes = collections.Counter(), threading.Condition(), []

    def count(message, *_):
        headline = str(message).partition("\n")[0]
        counts[next(name for words, name in MOMENTS.items() if re.search(words, headline))] += 1

    replay_rules.LONGEST_REPLAY = 0.005  # So that many kills meet a checkpoint.
    warnings.simplefilter("always")
    warnings.showwarning = count
    options = {"on_error": "replay", "worker_env": lambda worker: {"SOAK_WORKER": str(worker)}}
    with (
        stepwell.Pool(
            factories(workers, 0.05), seed=0, workers=workers, stall_after=None, **options
        ) as pool,
        stepwell.Pool(factories(workers, 0.0), seed=0, backend="inline") as plain,
    ):
        pool.reset(), plain.reset()
        pause = max(0.5, steps / kills * workers * 2e-4)
        killers = [Killer(worker, progress, pause) for worker in range(workers)]
        choices, started, step = np.random.default_rng(0), time.monotonic(), 0
        while (counts.total() < kills or step < steps) and time.monotonic() < started + seconds:
            actions, step = choices.integers(2, size=pool.num_envs), step + 1
            seen, expected = pool.step(actions), plain.step(actions)
            for field in FIELDS:
                assert getattr(seen, field).tobytes() == getattr(expected, field).tobytes(), field
            with progress:
                progress.notify_all()
            if step % 2000 == 0:
                sizes.append(psutil.Process().memory_info().rss / 1e6)
        for killer in killers:
            killer.is_on = False
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    rows = [
        ["seconds", f"{time.monotonic() - started:.0f}"],
        ["steps of the longest episode", f"{step:,}"],
        ["rows, all equal", f"{step * pool.num_envs:,}"],
        ["kills", f"{counts.total():,}"],
        *([name, f"{number:,}"] for name, number in sorted(counts.items())),
        [
            "caller's MB: first, middle, last",
            ", ".join(f"{sizes[i]:.0f}" for i in (0, len(sizes) // 2, -1)),
        ],
    ]
    return table(["Soak", "Count"], rows)


if __name__ == "__main__":
    print(soak(*map(int, sys.argv[1:])))
