"""`snapshot` and `restore` as requests to a pool, and what a journal adds to them."""

import os
import pickle
import tracemalloc
from functools import partial

import gymnasium
import numpy as np
import pytest

import stepwell
from stepwell._state.snapshot import Snapshot
from stepwell.compat.gymnasium import VectorEnv
from tests.agents.games import Pair
from tests.journal.envs import BehindHandle, Clock, Drift, Handle, marks, play, rows
from tests.support import inside
from tests.support.envs import Counter, throw

inline = partial(stepwell.Pool, backend="inline")


@pytest.mark.parametrize("where", ["process", "thread", "inline"])
def test_another_pool_goes_on_from_any_row(where):
    with inline(Drift, 3, seed=0) as pool, stepwell.Pool(Drift, 3, backend=where, workers=1) as new:
        shown, saved = [rows(pool.reset())], [pool.snapshot()]
        for t in range(12):
            shown += play(pool, 1, t)
            saved.append(pool.snapshot())
        for t in (5, 0, 3, 6):
            assert rows(new.restore(saved[t])) == shown[t]
            assert rows(new.restore(new.snapshot())) == shown[t]
            assert play(new, 12 - t, t) == shown[t + 1 :]
        assert new.stats().steps.tolist() == [34] * 3


def test_a_restore_is_legal_in_every_state_and_an_ended_env_is_ended(tmp_path):
    make = partial(Drift, throw, 7, marks(tmp_path, 1))
    with inline(make, 4, seed=0, autoreset=False) as pool:
        pool.reset([1, 2, 3])
        for _ in range(5):
            last = pool.step([0, 0], [1, 2])
        ended = pool.snapshot([1])[0]
        pool.reset([2])
        pool.step([0], [2])
        with pytest.raises(stepwell.EnvError):
            pool.step([0], [2])
        pool.send([0], [3])
        with pytest.raises(stepwell.UsageError, match=r"env 0: new.* env 3: busy.* env 2: failed"):
            pool.snapshot()
        assert rows(pool.restore(ended)) == rows(last)[:1] * 4
        with pytest.raises(stepwell.UsageError, match=r"envs \[0, 1, 2, 3\]: ended"):
            pool.step([0] * 4)


@pytest.mark.parametrize("env", [Drift, BehindHandle])
def test_branches_differ_only_by_their_seeds(env):
    with inline(env, 4, seed=0, journal=True) as pool:
        pool.reset()
        play(pool, 2)
        (root,), view = pool.snapshot([0]), pool.view([3, 1, 2])
        view.restore(root, seed=[7, 7, 8])
        a, b, c = rows(view.step([0] * 3))
        assert a == b != c
        pool.restore(view.snapshot([0]), [0])  # The new seed is part of it now.
        a, b = rows(pool.step([1, 1], [0, 3]))
        assert a == b


def test_what_is_refused_changes_no_env():
    with inline(Drift, 2, seed=0) as pool, inline(Counter, 1) as other:
        pool.reset(), other.reset()
        good = pool.snapshot()
        expected = play(pool, 2)
        pool.restore(good)
        wrong = {
            "got 1 snapshots for 2 envs": good[:1],
            "damaged": [good[1], good[0][:-1]],
            "another env": [good[1], *other.snapshot()],
            "must be bytes": [good[1], None],
            "needs what snapshot": "saved.bin",
        }
        for message, snapshots in wrong.items():
            with pytest.raises(stepwell.UsageError, match=message):
                pool.restore(snapshots)
        assert play(pool, 2) == expected


def test_seats_refuse():
    with stepwell.MultiAgentPool(Pair, 1, backend="inline") as pool:
        seat = pool.seat(next(iter(pool.roles)))
        for call in (seat.snapshot, partial(seat.restore, b"")):
            with pytest.raises(stepwell.UsageError, match="a seat has no snapshots"):
                call()


def test_what_cannot_be_copied_needs_a_journal():
    with inline(BehindHandle, 1) as pool:
        pool.reset()
        with pytest.raises(stepwell.UsageError, match=r"handle.*journal=True"):
            pool.snapshot()


def test_a_recipe_has_options_calls_and_no_need_of_a_seed():
    with inline(BehindHandle, 2, journal=True) as pool, inline(BehindHandle, 2) as new:
        pool.call("blow", 1.0)
        pool.reset()
        play(pool, 7)
        pool.reset(seed=[2**70, None], options={"start": 3.0})
        pool.call("blow", 2.0)
        pool.set_attr("length", [4, 6])
        (last,) = play(pool, 1)
        new.set_attr("wind", [9.0, 9.0])
        assert rows(new.restore(pool.snapshot())) == last
        assert play(new, 9) == play(pool, 9)


def test_a_recipe_starts_at_a_recent_reset(eager_checkpoints):
    with inline(BehindHandle, 1, journal=True) as pool, inline(BehindHandle, 1) as new:
        pool.reset()
        sizes = []
        for _ in range(2):
            play(pool, 33)
            new.restore(saved := pool.snapshot())
            assert play(new, 7) == play(pool, 7)
            sizes.append(len(saved[0]))
        assert sizes[1] < sizes[0] + 300  # An entry takes 30 bytes.


def test_a_search_over_recipes_leaves_none_of_them_in_the_journal(eager_checkpoints):
    with inline(BehindHandle, 1, journal=True) as pool:
        pool.reset()
        root, expected = pool.snapshot(), play(pool, 2)
        for _ in range(20):
            pool.restore(root)
            assert play(pool, 2) == expected
        assert len(inside.journal(pool).requests(0, 0)) <= 6
        assert [rows(pool.restore(pool.snapshot()))] == expected[1:]


@pytest.mark.parametrize("on_error", ["raise", "replay"])
def test_a_recipe_that_plays_differently_is_an_error(on_error):
    with inline(Clock, 1, journal=True, on_error=on_error) as pool:
        pool.reset()
        play(pool, 2)
        with pytest.raises(stepwell.EnvError, match="another reward than the first time"):
            pool.restore(pool.snapshot())
        assert pool.reset().first.all()


@pytest.mark.parametrize("env", [Drift, BehindHandle])
def test_an_error_can_be_seen_again(tmp_path, env):
    make = partial(env, throw, 8, marks(tmp_path, 2))
    with inline(make, 1, journal=True) as pool, inline(make, 1) as new:
        pool.reset()
        (last,) = play(pool, 7)[-1]
        with pytest.raises(stepwell.EnvError) as caught:
            pool.step([1])
        error = pickle.loads(pickle.dumps(caught.value))
        (row,) = rows(new.restore(error.snapshot))
        assert (row[0], row[7:], error.action) == (last[0], last[7:], 1)
        with pytest.raises(stepwell.EnvError, match="KeyError") as again:
            new.step([error.action])
        assert (again.value.snapshot, again.value.action) == (None, None)


def test_a_request_that_cannot_be_pickled_hides_no_error(tmp_path):
    with inline(partial(BehindHandle, throw, 1, marks(tmp_path, 1)), 1, journal=True) as pool:
        pool.reset(options={"handle": Handle()})
        with pytest.raises(stepwell.UsageError, match="cannot pickle a Handle"):
            pool.snapshot()
        with pytest.raises(stepwell.EnvError, match="KeyError") as caught:
            pool.step([1])
        assert (caught.value.snapshot, caught.value.action) == (None, 1)


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
def test_a_vector_env_keeps_its_pending_autoreset(mode):
    envs, new = (VectorEnv([Drift] * 2, backend="inline", autoreset_mode=mode) for _ in range(2))
    envs.reset(seed=0)
    for _ in range(5):
        last, *_ = envs.step([0, 1])
    obs, info = new.restore(envs.snapshot())
    assert (obs.tolist(), set(info)) == (last.tolist(), {"age", "_age"})
    if mode is gymnasium.vector.AutoresetMode.DISABLED:
        with pytest.raises(gymnasium.error.ResetNeeded):
            new.step([0, 1])
    else:
        np.testing.assert_equal(new.step([0, 1]), envs.step([0, 1]))
    envs.close(), new.close()


def test_rollouts_go_on_from_a_restore():
    def policy(batch):
        return (batch.obs[:, 0] < 0).astype(int)

    with inline(Drift, 2) as pool, inline(Drift, 2) as new:
        unbroken = stepwell.rollouts(pool, policy, steps=7, seed=0)
        next(unbroken)
        new.restore(pool.snapshot())
        resumed, expected = (
            next(stepwell.rollouts(new, policy, steps=7, reset=False)),
            next(unbroken),
        )
        for name in ("obs", "next_obs", "first", "valid", "episode_returns", "episode_lengths"):
            np.testing.assert_array_equal(getattr(resumed, name), getattr(expected, name))


@pytest.mark.parametrize("journal", [False, True])
def test_what_was_set_travels_in_a_snapshot_and_outlasts_a_rebuild(journal):
    with inline(Drift, 1) as pool:
        pool.reset()
        pool.set_attr("wind", [3.7])
        saved = pool.snapshot()
    with stepwell.Pool(Drift, 1, backend="process", journal=journal) as pool:
        pool.set_attr("length", [9])
        pool.restore(saved)
        pool.call(lambda env: setattr(env, "x", None))
        with pytest.raises(stepwell.EnvError):
            pool.step([0])
        pool.reset()  # In the same worker.
        assert pool.call(lambda env: (env.wind, env.length)) == [(3.7, 5)]
        with pytest.raises(stepwell.WorkerDied):
            pool.call(lambda env: os._exit(1))
        pool.reset()
        assert pool.call(lambda env: (env.wind, env.length)) == [(3.7, 5)]


@pytest.mark.parametrize("seeded", [False, True])
def test_a_recipe_is_only_the_latest_episode(seeded, monkeypatch):
    monkeypatch.setattr("stepwell._pool.supervisor._PATROL_INTERVAL", 0.0)
    monkeypatch.setattr("stepwell._pool.replay.journaling._LOOK_INTERVAL", 0.0)
    monkeypatch.setattr("stepwell._engines.python.engine._WORK_PER_SAVE", 0)
    with inline(BehindHandle, 1, journal=True) as pool, inline(BehindHandle, 1) as new:
        pool.reset()
        for episode in range(30):
            if seeded:
                pool.reset(seed=episode)
            play(pool, 4)
        saved = pool.snapshot()
        assert len(Snapshot.from_bytes(saved[0]).parts["requests.kind"]) <= 7
        new.restore(saved)
        assert play(new, 8) == play(pool, 8)


def test_the_journal_lets_go_of_large_values_that_were_set(monkeypatch):
    monkeypatch.setattr("stepwell._pool.supervisor._PATROL_INTERVAL", 0.0)
    monkeypatch.setattr("stepwell._pool.replay.journaling._LOOK_INTERVAL", 0.0)
    monkeypatch.setattr("stepwell._pool.replay.rules._WORK_PER_CHECKPOINT", 0)
    with inline(Drift, 1, journal=True) as pool:
        pool.reset()
        tracemalloc.start()
        try:
            for _ in range(80):
                pool.set_attr("terrain", [np.zeros(500_000)])
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < 20 * 4e6


def test_a_recipe_draws_nothing_again():
    class Drawn(BehindHandle):
        def render(self):
            frames.append(self.t)

    frames = []
    envs = VectorEnv([Drawn], backend="inline", journal=True)
    envs.reset()
    for _ in range(5):
        envs.render()
    envs.restore(envs.snapshot())
    envs.close()
    assert len(frames) == 5
