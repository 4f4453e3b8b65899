"""Episodes that fail: how the error names them, and what `on_failure="record"` keeps."""

import contextlib
import itertools
import time
from functools import partial

import numpy as np
import pytest

from stepwell import EnvError, EnvTimeout, MultiAgentPool, Pool, collect, evaluate
from tests.agents.games import Pair
from tests.episodes.tasks import Errand, assert_same, steady
from tests.support.system import KILLED

anywhere = pytest.mark.parametrize("in_workers", [False, True])


def warns_if(on_error):
    return pytest.warns(RuntimeWarning) if on_error == "restart" else contextlib.nullcontext()


@anywhere
@pytest.mark.parametrize("on_error", ["raise", "restart"])
@pytest.mark.parametrize("at", [0, 2])
def test_an_error_names_the_episode_its_seed_and_its_task(on_error, at, in_workers):
    bad = {"length": 5, "fault": "throw", "at": at}
    pool = Pool(Errand, 2, backend="inline", on_error=on_error)
    with pool, warns_if(on_error), pytest.raises(EnvError) as caught:
        collect(pool, tasks=[{}, {}, {}, bad], seed=[10, 11, 12, 13], in_workers=in_workers)
    assert f"episode 3, with seed 13 and task {bad}" in str(caught.value)
    assert "KeyError: 'level'" in str(caught.value)
    assert "seed 12" not in str(caught.value)


def test_an_error_of_the_policy_names_what_was_played():
    with Pool(Errand, 1, backend="inline") as pool, pytest.raises(ZeroDivisionError) as caught:
        evaluate(pool, lambda batch: 1 / 0, tasks=[{"level": 3}], seed=[4])
    assert caught.value.__notes__ == [
        "Env 0 was playing episode 0, with seed 4 and task {'level': 3}."
    ]


@anywhere
@pytest.mark.parametrize("on_error", ["raise", "restart"])
@pytest.mark.parametrize("at", [0, 1, 3, 64, 65])
def test_a_failed_episode_is_kept_as_far_as_it_went(on_error, at, in_workers):
    tasks = [{"length": 70}, {"length": 70}, {"length": 2}, {"length": 3}]
    arguments = {"policy": steady, "seed": 0, "on_failure": "record", "in_workers": in_workers}
    with Pool(Errand, 2, backend="inline", on_error=on_error) as pool:
        whole = collect(pool, tasks=tasks, **arguments)
        tasks[1] = {"length": 70, "fault": "throw", "at": at}
        with warns_if(on_error):
            episodes = collect(pool, tasks=tasks, **arguments)
            evaluation = evaluate(pool, tasks=tasks, **arguments)
    failed, expected, length = episodes.pop(1), whole.pop(1), max(at - 1, 0)
    assert_same(episodes, whole)
    assert (len(failed), failed.terminated, failed.truncated) == (length, False, True)
    assert failed.error.startswith(f"the env failed in {'step' if at else 'reset'}(): KeyError")
    np.testing.assert_equal(failed.obs, expected.obs[:at] if at else None)
    np.testing.assert_array_equal(failed.actions, expected.actions[:length], strict=True)
    np.testing.assert_array_equal(failed.rewards, expected.rewards[:length], strict=True)
    assert (len(failed.infos), failed.infos[1:]) == (at, expected.infos[1:at])
    assert list(evaluation.errors) == [1]
    assert (evaluation.returns[1], evaluation.lengths[1]) == (failed.total_reward, length)
    assert evaluation.final_infos[1] == (failed.infos[-1] if at else {})


def test_every_reset_may_fail():
    with Pool(Errand, 2, backend="inline") as pool:
        tasks = [{"fault": "throw", "at": 0}]
        episodes = collect(pool, tasks=tasks, group_size=3, on_failure="record")
    assert [(each.obs, len(each), "KeyError" in each.error) for each in episodes] == [
        (None, 0, True)
    ] * 3


@anywhere
def test_an_episode_is_played_again_with_its_task(tmp_path, in_workers):
    task = {"length": 4, "fault": "throw", "at": 3, "once": tmp_path / "once"}
    with Pool(Errand, 2, backend="inline", on_error="restart") as pool:
        with pytest.warns(RuntimeWarning):
            episodes = collect(pool, tasks=[{}, task], seed=0, in_workers=in_workers)
        assert pool.stats().restarts.sum() == 1
        assert_same(episodes, collect(pool, tasks=[{}, task], seed=0))


@anywhere
@pytest.mark.parametrize("on_error", ["raise", pytest.param("restart", marks=pytest.mark.slow)])
def test_a_task_that_kills_its_worker_fails_no_other(on_error, in_workers):
    tasks = [{"length": 9}, {"length": 9, "fault": "die", "at": 3}, {"length": 9}, {}]
    play = partial(collect, policy=steady, seed=0, on_failure="record", in_workers=in_workers)
    with Pool(Errand, 3, workers=1, on_error=on_error) as pool:
        with warns_if(on_error):
            episodes = play(pool, tasks=tasks)
        whole = play(pool, tasks=[tasks[0], {}, *tasks[2:]])
    failed, _ = episodes.pop(1), whole.pop(1)
    assert_same(episodes, whole)
    assert KILLED in failed.error
    assert (failed.task, failed.truncated, len(failed)) == (tasks[1], True, 0 if in_workers else 2)


@pytest.mark.slow
@anywhere
def test_a_time_limit_is_for_the_env_and_not_for_the_policy(in_workers):
    def policy(batch):
        time.sleep(2.5 * batch.first.all())  # Longer than a silent worker is given, too.
        return steady(batch)

    tasks = [{"length": 5}, {"length": 5, "fault": "freeze", "at": 2}]
    with Pool(Errand, 2, workers=1, step_timeout=1) as pool, pytest.raises(EnvTimeout) as caught:
        evaluate(pool, policy, tasks=tasks, seed=[5, 6], in_workers=in_workers)
    assert "env 1 was in step()" in str(caught.value)
    assert "episode 1, with seed 6" in str(caught.value)
    assert "episode 0" not in str(caught.value)


def test_a_world_that_kills_its_worker_fails_no_other():
    def policy(batch):
        return np.where(batch.episode_ids == 1, 4, 0)

    with MultiAgentPool(partial(Pair, fault="die"), 3, workers=1) as pool:
        evaluation = evaluate(pool.seat("a"), policy, episodes=4, on_failure="record")
    assert list(evaluation.errors) == [1]
    assert evaluation.lengths.tolist() == [5, 5, 1, 1, 5, 5, 5, 5]


@pytest.mark.parametrize("on_error", ["raise", "restart"])
def test_a_failed_episode_of_a_seat_is_kept_for_each_agent(on_error):
    actions = itertools.chain([0, 0, 4], itertools.repeat(0))

    def policy(batch):
        return np.full(len(batch), next(actions))

    env = partial(Pair, fault="throw", at=3)
    with MultiAgentPool(env, 1, on_error=on_error, backend="inline") as pool, warns_if(on_error):
        episodes = collect(pool.seat("a"), policy, episodes=2, on_failure="record")
    assert [(e.index, e.agent, len(e), len(e.obs), bool(e.error)) for e in episodes] == [
        (0, "a", 2, 3, True),
        (0, "b", 2, 3, True),
        (1, "a", 5, 6, False),
        (1, "b", 5, 6, False),
    ]
