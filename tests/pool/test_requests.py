"""Every request gets exactly one reply, and a refused call changes nothing."""

import gc
import threading
from functools import partial

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import stepwell
from stepwell import UsageError
from tests.support.envs import Counter, Gate, Scripted, Walk, send_by_value
from tests.support.processes import wait_until

send_by_value(__name__)


@pytest.fixture
def pool(backend):
    with stepwell.Pool(Counter, 4, workers=2, backend=backend) as pool:
        yield pool


def test_reset_of_some(pool):
    pool.reset()
    pool.step([0] * 4)
    pool.step([0] * 4)
    assert pool.reset([0]).obs.tolist() == [0]
    assert pool.step([0] * 4).obs.tolist() == [1, 3, 3, 3]
    assert pool.reset([]).obs.shape == pool.step([], []).ids.shape == (0,)
    batch = pool.step([0, 0], [3, 0])
    assert (batch.ids.tolist(), batch.obs.tolist()) == ([3, 0], [4, 2])


def test_every_first_observation_can_be_had_in_async_use(pool):
    pool.async_reset()
    halves = [pool.recv(2), pool.recv(2)]
    assert sorted(i for half in halves for i in half.ids) == [0, 1, 2, 3]
    assert all(half.first.all() and not half.rewards.any() for half in halves)
    with pytest.raises(UsageError, match="nothing is in flight"):
        pool.recv(2)
    assert len(pool.recv(timeout=10)) == 0
    pool.send([0], [2])
    assert pool.recv(3).obs.tolist() == [1]


def play_rounds(pool, rounds, pairs):
    for _ in range(rounds):
        pool.async_reset()
        expected = np.zeros(4, int)
        for _ in range(pairs):
            batch = pool.recv(2)
            assert batch.obs.tolist() == expected[batch.ids].tolist()
            expected[batch.ids] += 1
            pool.send([0, 0], batch.ids)


def test_reset_while_steps_are_in_flight(pool):
    play_rounds(pool, 100, 5)


def test_bad_calls_are_refused_and_move_nothing(pool):
    with pytest.raises(UsageError, match=r"envs \[0, 1, 2, 3\]: new.*reset\(\)"):
        pool.step([0] * 4)
    pool.reset()
    for call, message in [
        (lambda: pool.step([0] * 3), r"shape \(3,\), but expected \(4,\)"),
        (lambda: pool.step([0] * 5), r"shape \(5,\), but expected \(4,\)"),
        (lambda: pool.step(0), r"shape \(\), but expected \(4,\)"),
        (lambda: pool.step([0, 0, 2, 0]), "env 2 is out of range"),
        (lambda: pool.step([0, -1, 0, 0]), "env 1 is out of range"),
        (lambda: pool.step([0, 0, 0, 0.5]), "env 3 is not a whole number"),
        (lambda: pool.step([0, np.nan], [2, 1]), "env 1 holds NaN"),
        (lambda: pool.step([0, 0, 0, None]), "must be numbers"),
        (lambda: pool.step([0, 0, 0, [0]]), "cannot be read as an array"),
        (lambda: pool.send([0, 0], [1, 1]), r"\[1\] are given twice"),
        (lambda: pool.send([0, 0], [0, 7]), r"\[7\] are out of range"),
        (lambda: pool.send([0], [-1]), r"\[-1\] are out of range"),
        (lambda: pool.reset(np.ones(4, bool)), "flatnonzero"),
        (lambda: pool.reset([0.5]), "list of integers"),
        (lambda: pool.reset(seed=[1, 2]), "2 seeds for 4 envs"),
        (lambda: pool.reset(seed=-1), "0 or more"),
        (lambda: pool.reset(options=3), "must be a dict"),
        (lambda: pool.view(autoreset="disabled"), "True or False"),
        (lambda: pool.recv(0), "1 or more"),
        (lambda: pool.recv(timeout=float("nan")), "0 or more seconds"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
    pool.send([0], [1])
    with pytest.raises(UsageError, match=r"env 1: busy.*recv\(\)"):
        pool.step([0] * 4)
    assert pool.step([0] * 3, [0, 2, 3]).obs.tolist() == [1, 1, 1]
    assert pool.recv().obs.tolist() == [1]


def test_finished_rows_come_while_a_neighbour_holds_the_worker(concurrent_backend, tmp_path):
    gate = Gate(tmp_path)
    envs = [Counter, Counter, partial(Scripted, gate)]
    with stepwell.Pool(envs, workers=1, backend=concurrent_backend) as pool:
        pool.reset()
        pool.send([0, 0, 0])
        batch = pool.recv(2)
        assert (batch.ids.tolist(), batch.infos) == ([0, 1], [{"t": 1}] * 2)
        assert len(pool.recv(timeout=0.01)) == 0
        gate.open()
        assert pool.recv().ids.tolist() == [2]


def test_recv_takes_the_oldest_replies(pool):
    pool.reset()
    for i in (3, 0, 2):
        pool.send([0], [i])
        pool.get_attr("t", [i])  # It runs after the step.
    assert pool.recv(2).ids.tolist() == [0, 3]


def test_views_have_their_own_ids_and_replies(pool):
    left, right = pool.view([3, 0]), pool.view([1, 2])
    left.async_reset()
    with pytest.raises(UsageError, match="nothing is in flight"):
        right.recv()
    with pytest.raises(UsageError, match="env 0: busy"):
        left.step([0], [0])
    assert left.recv().ids.tolist() == [0, 1]
    left.view([0]).step([0])
    assert pool.get_attr("t") == [0, 0, 0, 1]
    left.close()
    with pytest.raises(stepwell.Closed):
        left.reset()
    assert len(right.reset()) == 2


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_one_env_is_a_gymnasium_env(backend):
    with stepwell.Pool(Walk, 2, workers=1, backend=backend) as pool:
        env = pool.env(1)
        check_env(env, skip_render_check=True, skip_close_check=True)
        env.reset()
        assert [env.step(0)[2] for _ in range(env.length)] == [False] * 4 + [True]
        with pytest.raises(UsageError, match="ended"):
            env.step(0)
        assert not hasattr(env, "missing")
        env.close()
        assert len(pool.reset()) == 2


class Closing(Counter):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def close(self):
        with self.path.open("a") as file:
            file.write("closed\n")


def test_close_closes_each_env_once(backend, tmp_path):
    paths = [tmp_path / str(i) for i in range(4)]
    pool = stepwell.Pool([partial(Closing, path) for path in paths], workers=2, backend=backend)
    view = pool.view([0])
    pool.async_reset()
    pool.close()
    pool.close()
    assert [path.read_text() for path in paths] == ["closed\n"] * 4
    for call in (pool.reset, view.reset, pool.recv, pool.render, pool.view, pool.stats):
        with pytest.raises(stepwell.Closed, match="closed"):
            call()


def test_a_view_keeps_its_pool_alive_and_a_dropped_pool_closes(backend, tmp_path):
    view = stepwell.Pool(partial(Closing, tmp_path / "log"), 1, backend=backend).view()
    gc.collect()
    assert view.reset().obs.tolist() == [0]
    del view
    wait_until((tmp_path / "log").exists)


class Loyal(Counter):
    def __init__(self):
        super().__init__()
        self.thread = threading.get_ident()

    def step(self, action):
        assert self.is_at_home()
        return super().step(action)

    def is_at_home(self):
        return self.thread == threading.get_ident()


def test_each_env_stays_with_one_thread(concurrent_backend):
    with stepwell.Pool(Loyal, 3, workers=2, backend=concurrent_backend) as pool:
        pool.reset()
        assert pool.step([0] * 3).obs.tolist() == [1] * 3
        assert pool.call("is_at_home") == [True] * 3


def test_an_env_that_pops_its_options_leaves_its_neighbours_theirs(backend):
    class Popping(Counter):
        def reset(self, *, seed=None, options=None):
            return options.pop("start", 0), {}

    with stepwell.Pool(Popping, 2, workers=1, backend=backend) as pool:
        assert pool.reset(options={"start": 4}).obs.tolist() == [4, 4]
