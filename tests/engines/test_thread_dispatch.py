"""Which thread carries out a request for envs whose cost is known."""

import threading
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Discrete

import stepwell
from stepwell._engines.compiled.block import Simulator
from stepwell._envs import pool as pool_module
from stepwell._sources.base import SimulatorSource
from stepwell._transport.board import SLOT_BYTES
from stepwell._transport.messages import Description


class Witness(Simulator):
    """Observes whether it runs in the main thread. Its infos are `width` bytes long."""

    save = load = reseed = None

    def identity(self):
        return "witness"

    def __init__(self, width, count):
        super().__init__()
        self.width = width

    def describe(self):
        return Description(Discrete(2), Discrete(2), None, {})

    def reset(self, rows, seeds, options):
        return self.step(rows, False)

    def step(self, rows, autoreset):
        self.board.now.arrays[0][rows] = threading.current_thread() is threading.main_thread()
        return {"row": rows.astype(np.uint8).repeat(self.width).reshape(len(rows), -1)}


@pytest.fixture
def make_pool(monkeypatch):
    def make(step_seconds, width=1, **options):
        source = SimulatorSource(
            partial(Witness, width), default_backend="thread", step_seconds=step_seconds
        )
        monkeypatch.setattr(pool_module, "resolve", lambda env, recipe: source)
        pool = stepwell.Pool("witness", 4, **options)
        pool.reset()
        return pool

    return make


def ever_in_caller(step):
    """A request that comes while its worker is still tidying up is queued, so one try can miss."""
    return np.any([step().obs for _ in range(200)], axis=0).tolist()


def test_a_small_pool_uses_no_thread(make_pool):
    with make_pool(1e-8) as pool:
        assert len(pool.stats().worker_load) == 1
        assert all(ever_in_caller(lambda: pool.send([0] * 4) or pool.recv()))


def test_the_caller_takes_the_last_share_only_of_a_lockstep_call_on_all_envs(make_pool):
    with make_pool(1e-3, workers=2) as pool:
        assert ever_in_caller(lambda: pool.step([0] * 4)) == [False, False, True, True]
        assert not any(ever_in_caller(lambda: pool.step([0, 0], [2, 3])))
        assert not any(ever_in_caller(lambda: pool.send([0] * 4) or pool.recv()))


@pytest.mark.parametrize("step_seconds", [None, 1.0])
def test_long_or_unknown_work_stays_off_the_caller(make_pool, step_seconds):
    with make_pool(step_seconds, workers=2) as pool:
        assert not any(ever_in_caller(lambda: pool.step([0] * 4)))


@pytest.mark.parametrize("width", [3, SLOT_BYTES])
def test_infos_of_any_size_reach_their_rows(make_pool, width):
    with make_pool(1e-8, width) as pool:
        infos = pool.step([0, 0], [3, 1]).infos
        assert [info["row"].tolist() for info in infos] == [[3] * width, [1] * width]
