"""`rollouts(tasks=...)`: every episode is reset with its task, by whichever route."""

import enum
import itertools

import numpy as np
import pytest

from stepwell import MultiAgentPool, Pool, UsageError, evaluate, rollouts
from tests.agents.games import Pair
from tests.episodes.tasks import Errand, assert_same_rollouts, steady
from tests.support.processes import ROOT, run_script

TASKS = [{"length": length} for length in (1, 2, 5, 3)]


def first(count, *arguments, **options):
    return list(itertools.islice(rollouts(*arguments, **options), count))


def assert_lengths_are_the_tasks(rollout, tasks):
    lengths = np.array([task["length"] for task in tasks])[rollout.task_ids]
    assert np.array_equal(rollout.terminated, rollout.episode_lengths == lengths)


@pytest.mark.parametrize("steps", [5, 25])  # With many steps, the tasks are sent ahead.
def test_each_episode_gets_its_task_of_a_sequence(backend, steps):
    with Pool(Errand, 3, workers=1 + (backend == "thread"), backend=backend) as pool:
        kept = first(3, pool, steady, steps=steps, seed=0, tasks=TASKS)
        pool.reset(options={"length": 1})
        assert list(pool.step([0] * 3).infos) == [{"name": None, "task": None}] * 3
        with Pool(Errand, 3, backend="inline", journal=True) as by_hand:
            assert_same_rollouts(first(3, by_hand, steady, steps=steps, seed=0, tasks=TASKS), kept)
        assert_same_rollouts(
            first(3, pool, steady, steps=steps, seed=0, tasks=TASKS, in_workers=True), kept
        )
    for rollout in kept:
        assert_lengths_are_the_tasks(rollout, TASKS)
    begun, ids = (np.concatenate([vars(r)[name] for r in kept]) for name in ("first", "task_ids"))
    assert np.array_equal(ids, (np.arange(3) + (begun.cumsum(0) - 1) * 3) % 4)


def test_async_envs_get_their_tasks():
    class Awaiting(Errand):
        async def step(self, action):
            return super().step(action)

    with Pool(Awaiting, 3, backend="thread", workers=1) as pool:
        assert_lengths_are_the_tasks(next(rollouts(pool, steady, steps=25, tasks=TASKS)), TASKS)


def test_an_iterator_is_read_one_task_ahead_per_env():
    given, level = [], [2]

    def curriculum():
        while True:
            given.append({"length": level[0]})
            yield given[-1]

    with Pool(Errand, 2, backend="inline") as pool:
        stream = rollouts(pool, steady, steps=3, tasks=curriculum())
        assert next(stream).task_ids.T.tolist() == [[0, 0, 2], [1, 1, 3]]
        level[0] = 1
        rollout = next(stream)
        assert rollout.task_ids.T.tolist() == [[2, 4, 4], [3, 5, 5]]
        assert_lengths_are_the_tasks(rollout, given)
        assert len(given) == 10
        with pytest.raises(UsageError, match="tasks has ended after 4"):
            first(9, pool, steady, steps=3, tasks=iter(TASKS))


def test_an_iterator_gives_the_same_rollouts_whether_or_not_its_tasks_are_sent_ahead(backend):
    class Level(enum.IntEnum):  # It can be pickled only by value.
        EASY = 1

    odd = [{"length": Level.EASY}, {"length": np.int64(1)}, {"length": 1, "text": "long" * 200}]
    listed = [*TASKS, {"length": 1}] * 12 + odd

    def play(pool):
        tasks = itertools.cycle(listed)
        return first(2, pool, steady, steps=20, seed=0, tasks=tasks)

    with Pool(Errand, 12, backend="inline", journal=True) as by_hand:
        expected = play(by_hand)
    with Pool(Errand, 12, workers=1 + (backend == "thread"), backend=backend) as pool:
        kept = play(pool)
        assert_same_rollouts(expected, kept)
        assert_lengths_are_the_tasks(kept[1], listed * 9)
        pool.reset(options={"length": 1})
        assert list(pool.step([0] * 12).infos) == [{"name": None, "task": None}] * 12

        with pytest.raises(UsageError, match="tasks has ended after 24"):
            next(rollouts(pool, steady, steps=20, tasks=iter([{"length": 1}] * 24)))
        with pytest.raises(UsageError, match="reset"):
            pool.step([0] * 12)


@pytest.mark.parametrize("in_workers", [False, True])
def test_a_long_list_may_change_and_the_envs_may_be_used(in_workers):
    tasks = [{"length": 2} for _ in range(1000)]
    with Pool(Errand, 2, backend="inline") as pool:
        stream = rollouts(pool, steady, steps=3, tasks=tasks, in_workers=in_workers)
        next(stream)
        tasks[4:] = [{"length": 1}] * 99
        evaluate(pool, episodes=2, max_episode_steps=1)
        rollout = next(stream)
        assert rollout.task_ids.T.tolist() == [[4, 6, 8], [5, 7, 9]]
        assert rollout.terminated.all()

        pool.reset(options={"length": 2})
        options = {"steps": 3, "tasks": tasks, "reset": False, "in_workers": in_workers}
        assert next(rollouts(pool, steady, **options)).task_ids[:, 1].tolist() == [-1, -1, 1]


@pytest.mark.parametrize("steps", [4, 16])
def test_an_env_cannot_change_a_task(steps):
    class Greedy(Errand):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed, options={"length": options["lengths"].pop()})

    tasks = [{"lengths": [1]}]
    with Pool(Greedy, 2, backend="inline") as pool:
        assert next(rollouts(pool, steady, steps=steps, tasks=tasks)).terminated.all()
    assert tasks == [{"lengths": [1]}]


def test_bad_tasks_are_refused():
    with Pool(Errand, 1, backend="inline") as pool:
        assert next(rollouts(pool, None, steps=1)).task_ids is None
        for tasks, text in [
            ([], "empty"),
            ({"length": 1}, "list of dicts"),
            (iter([3]), r"tasks\[0\]"),
        ]:
            with pytest.raises(UsageError, match=text):
                next(rollouts(pool, None, steps=1, tasks=tasks))
        with pytest.raises(UsageError, match="must be a sequence"):
            rollouts(pool, None, steps=1, tasks=iter(TASKS), in_workers=True)
    with MultiAgentPool(Pair, 1, backend="inline") as worlds:
        seat = worlds.seat("a")
        for option in ({"tasks": TASKS}, {"in_workers": True}):
            with pytest.raises(UsageError, match=f"takes no {next(iter(option))}"):
                rollouts(seat, None, steps=1, **option)


def test_curriculum_example(tmp_path):
    result = run_script(tmp_path, (ROOT / "examples/curriculum.py").read_text())
    assert "solved the corridor of 12" in result.stdout, result.stderr
