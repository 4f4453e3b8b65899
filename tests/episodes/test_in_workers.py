"""The policy in the workers: the same episodes, errors and limits as with it in the caller."""

import os
import threading
import weakref
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import stepwell
from stepwell import Decision, MultiAgentPool, Pool, UsageError, collect, evaluate
from tests.agents.games import Pair
from tests.episodes.tasks import Errand, assert_same, steady
from tests.support.envs import Counter, Echo, kill_own_process, send_by_value
from tests.support.marks import wine_cannot_show
from tests.support.system import stop

send_by_value(__name__)


def telling(batch):
    return Decision(steady(batch), {"episode": batch.episode_ids, "so far": batch.episode_returns})


@pytest.fixture
def pool(backend):
    with Pool(Errand, 5, workers=2, backend=backend) as pool:
        yield pool


def test_the_episodes_are_the_callers(pool, tmp_path):
    arguments = {"tasks": [{}, {"length": 70}, {}], "episodes": 25, "group_size": 2, "seed": 1}
    arguments["max_episode_steps"] = 66
    for policy in (None, telling):
        expected = collect(pool, policy, **arguments)
        assert_same(collect(pool, policy, in_workers=True, **arguments), expected)
    for episode in expected:
        assert episode.extras["episode"].tolist() == [episode.index] * len(episode)
    evaluation = evaluate(pool, telling, in_workers=True, **arguments)
    assert evaluation.returns.tolist() == [each.total_reward for each in expected]
    assert evaluation.final_infos == [each.infos[-1] for each in expected]
    assert pool.stats().steps.sum() == 2 * sum(map(len, expected)) + 3 * evaluation.lengths.sum()

    stored = partial(collect, pool, telling, in_workers=True, store=tmp_path, resume=True)
    stored(**arguments | {"episodes": 7})
    assert_same(stored(**arguments), expected)

    with pytest.raises(UsageError, match="call reset"):
        pool.step([0] * 5)
    assert pool.reset().episode_ids is None
    assert pool.step([0] * 5).episode_lengths.tolist() == [1] * 5


def test_each_worker_has_one_copy_and_the_views_ids(pool):
    class Counting:
        def __init__(self):
            self.calls = np.zeros(3, int)

        def __call__(self, batch):
            self.calls[batch.ids] += 1
            seen = {"id": batch.ids, "calls": self.calls[batch.ids]}
            return Decision(steady(batch), seen | {"pid": [os.getpid()] * len(batch)})

    other, view, policy = pool.view([1]), pool.view([4, 2, 0]), Counting()
    other.async_reset(seed=0, options={"length": 9})
    episodes = collect(view, policy, tasks=[{"length": 3}], episodes=3, in_workers=True)
    assert [each.extras["id"][0] for each in episodes] == [0, 1, 2]
    assert [each.extras["calls"].tolist() for each in episodes] == [[1, 2, 3]] * 3
    assert [each.extras["pid"][0] for each in episodes] == view.call(lambda _: os.getpid())
    assert not policy.calls.any()
    assert other.recv().first.tolist() == [True]
    assert other.step([0]).obs[0, 0] == 1


def test_an_error_of_the_policy_is_raised_and_the_pool_works_on(pool):
    def policy(batch):
        return steady(batch) if batch.obs[:, 0].max() < 2 else 1 / 0

    with pytest.raises(ZeroDivisionError) as caught:
        evaluate(pool, policy, tasks=[{"length": 5}], seed=[7], in_workers=True)
    assert "1 / 0" in caught.value.__notes__[0]
    assert "episode 0, with seed 7" in caught.value.__notes__[1]
    with pytest.raises(UsageError, match="action for env 3 is out of range"):
        evaluate(pool, lambda batch: 5 * (batch.ids == 3), episodes=5, in_workers=True)
    pool.async_reset()
    assert evaluate(pool, tasks=[{"length": 2}] * 9, in_workers=True).lengths.tolist() == [2] * 9


def test_large_and_pickled_values(backend):
    def policy(batch):
        return ["x" * 3000 * (1 + length) for length in batch.episode_lengths]

    with Pool(partial(Echo, spaces.Text(9000)), 2, workers=1, backend=backend) as pool:
        play = partial(collect, pool, policy, episodes=3, seed=0, max_episode_steps=3)
        assert_same(play(in_workers=True), play())


def test_each_env_keeps_its_own_action_space():
    envs = [partial(Echo, spaces.Discrete(n)) for n in (6, 6, 2)]
    with Pool(envs, workers=2, backend="thread") as pool:
        play = partial(collect, pool, episodes=3, seed=0, max_episode_steps=30)
        assert_same(play(in_workers=True), play())
        with pytest.raises(UsageError, match="action for env 2"):
            play(policy=lambda batch: [3] * len(batch), in_workers=True)


def test_a_reward_that_is_nan_is_warned_of():
    with Pool(partial(Counter, 2), 2, backend="inline") as pool:
        pool.set_attr("gain", [1, np.nan])
        with pytest.warns(RuntimeWarning, match="env 1 returned a reward that is NaN"):
            evaluate(pool, episodes=2, in_workers=True)


def test_async_envs():
    class Awaiting(Errand):
        async def step(self, action):
            return super().step(action)

    tasks = [{}, {"length": 3, "fault": "throw", "at": 2}, {}, {}]
    with Pool(Awaiting, 3, workers=1, backend="thread") as pool:
        play = partial(collect, pool, steady, tasks=tasks, seed=0, on_failure="record")
        assert_same(play(in_workers=True), play())


def test_the_workers_let_go_of_the_policy():
    class Policy:
        def __call__(self, batch):
            return Decision(steady(batch), {"copy": [weakref.ref(self)] * len(batch)})

    with Pool(Errand, 1, backend="inline") as pool:
        (episode,) = collect(pool, Policy(), episodes=1, in_workers=True)
        pool.reset()
        assert episode.extras["copy"][0]() is None


def test_a_policy_that_kills_its_worker_is_named():
    with Pool(Errand, 1) as pool, pytest.raises(stepwell.WorkerDied, match="in the policy"):
        evaluate(pool, kill_own_process, episodes=1, in_workers=True)


@wine_cannot_show("that a process is suspended")
def test_a_worker_that_is_stopped_in_the_policy_times_out():
    with Pool(Errand, 1, call_timeout=2) as pool:
        with pytest.raises(stepwell.EnvTimeout, match="no sign of life"):
            evaluate(pool, lambda batch: stop(), episodes=1, in_workers=True)
        assert pool.reset().first.all()


def test_what_cannot_run_in_workers_is_refused():
    lock = threading.Lock()
    with Pool(Errand, 1, backend="inline") as pool:
        pool.reset(options={"length": 2})
        with pytest.raises(UsageError, match=r"the policy .* cannot be pickled"):
            collect(pool, lambda batch: lock, episodes=1, in_workers=True)
        with pytest.raises(UsageError, match="in_workers must be"):
            collect(pool, episodes=1, in_workers="no")
        assert pool.step([0]).obs[0, 0] == 1
    with MultiAgentPool(Pair, 1, backend="inline") as worlds:  # noqa: SIM117
        with pytest.raises(UsageError, match="needs a pool or a view"):
            collect(worlds.seat("a"), episodes=1, in_workers=True)
