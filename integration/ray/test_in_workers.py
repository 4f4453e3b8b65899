"""`in_workers=True` on Ray's actors."""

import itertools
from functools import partial

import pytest

from stepwell import EnvTimeout, Pool, collect, rollouts
from tests.episodes.tasks import Errand, assert_same, assert_same_rollouts, steady


def test_rollouts_lose_no_step_and_leave_the_envs_ready(tmp_path):
    def play(fault, in_workers, **options):
        tasks = [{"length": 3}] * 6 + [{"length": 3, **fault}]
        with Pool(Errand, 3, on_error="replay", **options) as pool:
            stream = rollouts(pool, steady, steps=4, seed=0, tasks=tasks, in_workers=in_workers)
            return [
                *itertools.islice(stream, 2),
                next(rollouts(pool, steady, steps=1, reset=False)),
            ]

    dying = {"fault": "die", "at": 1, "once": str(tmp_path / "once")}
    with pytest.warns(RuntimeWarning, match="was killed"):
        kept = play(dying, True, backend="ray", workers=2)
    assert_same_rollouts(kept, play({}, False, backend="inline"))


def test_an_iterators_tasks_travel_with_the_steps():
    def play(**options):
        tasks = ({"length": 1 + number % 3} for number in itertools.count())
        with Pool(Errand, 3, **options) as pool:
            return [next(rollouts(pool, steady, steps=16, seed=0, tasks=tasks))]

    assert_same_rollouts(play(backend="ray", workers=2), play(backend="inline", journal=True))


def test_episodes_failures_and_time_limits_are_as_in_the_caller():
    tasks = [{}, {"length": 9, "fault": "throw", "at": 3}, {"length": 80}]
    with Pool(Errand, 4, workers=2, backend="ray", step_timeout=2) as pool:
        play = partial(collect, pool, steady, seed=0, group_size=2, on_failure="record")
        expected = play(tasks=tasks)
        assert_same(play(tasks=tasks, in_workers=True), expected)

        tasks[1] = {"length": 9, "fault": "die", "at": 3}
        episodes = play(tasks=tasks, in_workers=True)
        assert [each.index for each in episodes if each.error] == [2, 3]
        assert_same(episodes[:2] + episodes[4:], expected[:2] + expected[4:])

        tasks[1] = {"length": 9, "fault": "freeze", "at": 3}
        with pytest.raises(EnvTimeout, match="was playing episode 2"):
            play(tasks=tasks, in_workers=True, on_failure="raise")
        pool.reset(options={"length": 2})
        assert pool.step([0] * 4).obs[:, 0].tolist() == [1] * 4
