"""What a small pool takes to start and to keep, and what a large one keeps of the rate."""

import sys
from importlib import import_module
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest.mock import patch

import gymnasium
import numpy as np
import psutil

import stepwell
from benchmarks.tables import Figure, beside
from stepwell._bench.contenders import pool_contender
from stepwell._bench.race import race

_SOURCE = """
RATE_{n}, NAME_{n} = {n} / 7, "name {n}"
CONFIG_{n} = dict(size={n}, shape=(2, 3), flags=[True])

class Kind{n}:
    lives = 3
    def act(self, gain=1.0): ...
    def rest(self): ...

def function_{n}(x): ...
"""


def start() -> tuple[float, float]:
    started = perf_counter()
    with stepwell.Pool("CartPole-v1", 32) as pool:
        pool.reset()
        seconds, caller = perf_counter() - started, psutil.Process()
        family = [caller, *caller.children(recursive=True)]
        return seconds, sum(process.memory_info().rss for process in family) / 1e6


def start_of_a_project(modules: int) -> float:
    """The seconds that `start` takes more once this many modules of the user's are imported."""
    source = "".join(_SOURCE.format(n=n) for n in range(8))
    with TemporaryDirectory() as folder, patch.object(sys, "path", [folder, *sys.path]):
        for number in range(modules):
            Path(folder, f"project_{number}.py").write_text(source)
        project = {name: import_module(name) for name in map("project_{}".format, range(modules))}
        growths = []
        for _ in range(5):
            for name in project:
                del sys.modules[name]
            without = start()[0]
            sys.modules.update(project)
            growths.append(start()[0] - without)
        for name in project:
            del sys.modules[name]
    return median(growths)


class Noise(gymnasium.ObservationWrapper):
    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation + np.float32(np.random.normal(0, 0.01))


def own_generators() -> Figure:
    options = {"env": "CartPole-v1", "num_envs": 64, "wrappers": [Noise]}
    rates = race({own: pool_contender(**options, isolate_rng=own) for own in (None, False)})
    job = "CartPole x 64, with a draw from `np.random` at each step"
    return beside(job, rates[None], "With shared global generators", rates[False])


def report() -> list[Figure]:
    seconds, megabytes = sorted(start() for _ in range(5))[2]
    rates = race({count: pool_contender("CartPole-v1", count) for count in (256, 4096)})
    return [
        Figure(
            "32 CartPoles: start and first reset; resident memory of all processes",
            f"{seconds:.2f} s; {megabytes:.0f} MB",
        ),
        Figure(
            "The same start from a project of 100 modules, with 40 names each",
            f"{start_of_a_project(100) * 1000:+.0f} ms",
        ),
        beside("CartPole x 4,096", rates[4096], "256 of them", rates[256]),
        own_generators(),
    ]
