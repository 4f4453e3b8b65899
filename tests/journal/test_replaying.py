"""`on_error="replay"` with real deaths: the caller sees the rows of a run with no fault."""

import time
import warnings
from functools import partial

import numpy as np
import pytest

import stepwell
from tests.journal.envs import BehindHandle, Chat, Clock, Drift, marks, play, rows
from tests.support.envs import kill_own_process, pid, throw
from tests.support.system import kill

INTERRUPTED = 6  # Its place in a row.
replaying = partial(stepwell.Pool, on_error="replay", workers=1, seed=0)
plain = partial(stepwell.Pool, backend="inline", seed=0)


def kill_worker(pool):
    kill(pool.call(pid, ids=[0])[0])


def said(told):
    return [str(each.message) for each in told if each.category is RuntimeWarning]


def hang(env):
    time.sleep(1000)


def test_a_death_costs_no_step_call_or_setting(tmp_path):
    def program(pool, kill):
        seen = [rows(pool.reset(options={"start": 1.0})), play(pool, 3)]
        pool.call("blow", 0.5)
        pool.set_attr("length", [5, 4, 6])
        pool.set_attr("wind", [1.0], [2])
        seen.append(play(pool, 9))  # Env 1 dies in here.
        saved = pool.snapshot()
        pool.send([0, 1, 0])
        kill(pool)  # With rows that are answered, and not yet taken.
        return [*seen, pool.get_attr("age"), rows(pool.recv()), rows(pool.restore(saved))]

    dying = partial(Drift, kill_own_process, 7, marks(tmp_path, 1))
    with replaying([Drift, dying, BehindHandle]) as pool, pytest.warns(match="Replaying") as told:
        seen = program(pool, kill_worker)
    with plain([Drift, Drift, BehindHandle], journal=True) as pool:
        assert seen == program(pool, id)
    first, _ = said(told)
    assert "while env 1 was in step()" in first


@pytest.mark.parametrize(
    ("script", "options"),
    [
        (throw, {"backend": "inline"}),
        pytest.param(hang, {"step_timeout": 1.0}, marks=pytest.mark.slow),
    ],
)
def test_a_step_that_fails_twice_interrupts_its_env_alone(tmp_path, script, options):
    folder = marks(tmp_path, 3)
    with replaying([Drift, partial(Drift, script, 3, folder), Drift], **options) as pool:
        pool.reset()
        with pytest.warns(match="Replaying|Restarting env 1"):
            seen = play(pool, 4)
    with plain(Drift, 3) as pool:
        pool.reset()
        assert [each[::2] for each in seen] == [each[::2] for each in play(pool, 4)]
    assert [each[1][INTERRUPTED] for each in seen] == [False, False, True, False]
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("env", [Drift, BehindHandle])
@pytest.mark.parametrize(
    "call",
    [
        lambda pool: pool.call("blow", 2.0),
        lambda pool: pool.set_attr("wind", [2.0], [0]),
        lambda pool: pool.get_attr("x"),
    ],
    ids=["call", "set_attr", "get_attr"],
)
def test_a_call_behind_a_step_that_fails_follows_its_second_try(tmp_path, env, call):
    def program(pool):
        pool.reset(), pool.step([0, 0])
        pool.send([1, 1])
        return [call(pool), rows(pool.recv()), play(pool, 4), rows(pool.restore(pool.snapshot()))]

    failing = partial(env, throw, 2, marks(tmp_path, 1))
    with replaying([failing, env], backend="inline") as pool, pytest.warns(match="Replaying"):
        seen = program(pool)
    with plain(env, 2, journal=True) as pool:
        assert seen == program(pool)


def test_a_replay_that_differs_interrupts_its_env_alone():
    with replaying([Clock, Drift], seed=None) as pool:
        pool.reset()
        play(pool, 2)
        kill_worker(pool)
        with pytest.warns(RuntimeWarning) as told:
            batch = pool.step([0, 0])
        assert batch.interrupted.tolist() == [True, False]
        assert batch.episode_lengths.tolist() == [2, 3]
        assert "another reward than the first time" in said(told)[-1]


def test_an_env_that_awaits_is_played_again(tmp_path):
    class Awaiting(Drift):
        async def step(self, action):
            return super().step(action)

    failing = partial(Awaiting, throw, 7, marks(tmp_path, 1))
    with replaying([failing, Awaiting], backend="inline") as pool, plain(Drift, 2) as expected:
        pool.reset(), expected.reset()
        with pytest.warns(match="Replaying env 0"):
            assert play(pool, 9) == play(expected, 9)


@pytest.mark.slow
def test_objects_are_compared_by_value():
    with replaying(Chat, 1) as pool, plain(Chat, 1) as expected:
        for each in (pool, expected):
            each.reset(), each.step(["a"])
            each.restore(each.snapshot())
            each.step(["b"]), each.step(["c"])
        kill_worker(pool)
        with pytest.warns(match="Replaying"):
            assert pool.step(["d"]).obs == expected.step(["d"]).obs


@pytest.mark.slow
def test_time_limits_apply_to_each_step_of_a_replay():
    class Slow(BehindHandle):
        def step(self, action):
            time.sleep(0.02)
            return super().step(action)

    with replaying(partial(Slow, length=None), 1, step_timeout=1.0) as pool:
        pool.reset()
        play(pool, 75)
        kill_worker(pool)
        with pytest.warns(match="Replaying") as told:
            assert pool.step([0]).episode_lengths.tolist() == [76]
        assert len(said(told)) == 1


@pytest.mark.slow
def test_a_call_that_kills_its_worker_twice_fails_alone():
    with replaying(Drift, 2) as pool, plain(Drift, 2) as expected:
        assert rows(pool.reset()) == rows(expected.reset())
        with pytest.warns(match="Replaying"), pytest.raises(stepwell.WorkerDied):
            pool.call(kill_own_process)
        assert play(pool, 6) == play(expected, 6)


@pytest.mark.parametrize("in_workers", [False, True])
@pytest.mark.slow
def test_evaluate_gives_the_same_returns(tmp_path, in_workers):
    run = partial(stepwell.evaluate, policy=None, episodes=8, seed=0)
    dying = partial(Drift, kill_own_process, 7, marks(tmp_path, 1))
    with replaying(dying, 2) as pool, pytest.warns(match="was killed"):
        result = run(pool, in_workers=in_workers)
    with plain(Drift, 2) as pool:
        np.testing.assert_array_equal(result.returns, run(pool).returns)


@pytest.mark.slow
def test_a_worker_that_can_never_start_again_ends_in_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("stepwell._pool.replay.rules.MOST_LOSSES_IN_A_ROW", 1)

    def start_once():
        (tmp_path / "started").touch(exist_ok=False)

    with replaying(Drift, 2, initializer=start_once) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pool.reset()
        kill_worker(pool)
        with pytest.raises(stepwell.WorkerDied):
            pool.step([0, 0])
