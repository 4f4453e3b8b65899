"""Snapshots of format 2 open in every release.

The files of `format_2/` are never written again. Each name ends with the sum of the rewards of the
eight steps that followed, and a world's with the sum of the observations too.
"""

import os
import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import stepwell
from tests.agents.games import Comings
from tests.journal.envs import BehindHandle, Drift
from tests.snapshots.envs import OldStyle
from tests.snapshots.futures import inline
from tests.snapshots.graphs import Graph
from tests.support.kernels import DRIFT, GRID

FILES = {file.stem.split("_")[0]: file for file in Path(__file__).with_name("format_2").iterdir()}
NODES = ["table", "sparse", "bytearray", "frombuffer", "objects", "tail of objects", "attributes"]
NODES += ["list", "copies on arrival", "remade from arguments"]
CALM = object()
SKIES = {"clear": ["blue"], "cloudy": ["grey"]}


class Logging(Drift):
    def __init__(self):
        super().__init__()
        self.diary = {"steps": 0, "file": open(os.devnull, "w")}  # noqa: SIM115
        self.weather = CALM

    def step(self, action):
        self.diary["steps"] += self.diary["file"].write("x")
        return super().step(action + self.diary["steps"] + (self.weather is CALM))

    def close(self):
        self.diary["file"].close()


class Drawing(Drift):
    """Depends on the global generators, on a set's order, and on objects of its module."""

    def __init__(self):
        super().__init__()
        self.bag = set(range(0, 900, 7))
        self.bag -= set(range(0, 900, 3))
        self.weather, self.sky = CALM, SKIES["clear"]

    def step(self, action):
        action += (self.weather is CALM) + (self.sky is SKIES["clear"])
        return super().step(action + random.gauss() + np.random.normal() + self.bag.pop())


class PaidOldStyle(OldStyle):
    def step(self, action):
        x, _, *rest = super().step(action)
        return x, x[0], *rest


AS_PYTHON = {"env_kwargs": {"compiled": False}}
CASES = {
    "graph": (partial(Graph, [(kind, 0) for kind in NODES], range(2, len(NODES))), {}),
    "recipe": (Logging, {}),
    "recipe-with-calls": (BehindHandle, {"journal": True}),
    "generators-and-sets": (Drawing, {}),
    "set-attr": (Drift, {}),
    "old-gym": (PaidOldStyle, {}),
    "kernel": (DRIFT, AS_PYTHON),
    "kernel-with-fields": (GRID, AS_PYTHON),
}
ROLES = {"stayer": ["a"], "others": ["b", "c"]}


def total_of(case):
    return pytest.approx(float(FILES[case].stem.split("_")[1]), 1e-12)


def future(pool):
    return sum(pool.step([1]).rewards[0] for _ in range(8))


@pytest.mark.parametrize("case", CASES)
def test_it_has_the_future_that_it_had(case):
    env, options = CASES[case]
    with inline(env, **options) as pool:
        pool.restore(FILES[case].read_bytes())
        assert future(pool) == total_of(case)


def future_of_world(pool, stayer):
    pool.set_fallback("others", lambda batch: [2] * len(batch))
    batches = [stayer.recv(), *(stayer.step([1]) for _ in range(8))]
    return sum(each.rewards[0] + each.obs.sum() for each in batches)


def test_a_world_goes_on_with_the_action_that_one_seat_had_given():
    with stepwell.MultiAgentPool(Comings, 1, roles=ROLES, backend="inline") as pool:
        stayer = pool.seat("stayer")
        pool.restore(FILES["world"].read_bytes())
        assert future_of_world(pool, stayer) == total_of("world")
