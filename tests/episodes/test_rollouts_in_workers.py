"""`rollouts(in_workers=True)`: the same rollouts, limits and recovery as from the caller."""

import itertools
import warnings
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from stepwell import Decision, EnvError, EnvTimeout, Pool, UsageError, WorkerDied, rollouts
from tests.episodes.tasks import Errand, assert_same_rollouts, steady
from tests.journal.envs import BehindHandle
from tests.support.envs import Counter, Echo, Scripted, kill_own_process, send_by_value
from tests.support.system import KILLED

send_by_value(__name__)


def first(count, *arguments, **options):
    return list(itertools.islice(rollouts(*arguments, **options), count))


def telling(batch):
    seen = {"id": batch.ids, "paid": batch.rewards, "so far": batch.episode_returns}
    ragged = [np.arange(env % 3) for env in batch.ids]
    return Decision(steady(batch), seen | {"ragged": ragged, "nested": (batch.first, {})})


def assert_same_either_way(envs, make_policy, **options):
    expected = first(3, envs, make_policy(), **options)
    assert_same_rollouts(first(3, envs, make_policy(), in_workers=True, **options), expected)


def test_the_rollouts_are_the_callers(backend):
    with Pool(Errand, 5, workers=2, backend=backend) as pool:
        assert_same_either_way(pool, lambda: None, steps=7, seed=1)
        assert pool.stats().steps.tolist() == [42] * 5
        assert_same_either_way(pool.view([4, 0, 3]), lambda: telling, steps=7, seed=1)

        def afterwards(in_workers):
            first(2, pool, steady, steps=3, seed=2, in_workers=in_workers)
            saved = pool.snapshot()
            batches = pool.step([1] * 5), pool.restore(saved), pool.step([1] * 5)
            return [(each.obs, each.episode_lengths) for each in batches[::2]], batches[1].obs

        np.testing.assert_equal(afterwards(True), afterwards(False))


def test_large_and_pickled_values():
    def policy(batch):
        return ["x" * 3000 * (1 + length % 3) for length in batch.episode_lengths]

    with Pool(partial(Echo, spaces.Text(9000)), 3, workers=2, backend="thread") as pool:
        assert_same_either_way(pool, lambda: policy, steps=3, seed=0)
        assert next(rollouts(pool, policy, steps=1, reset=False)).obs[0, 2] == "x" * 9000


def test_an_update_applies_to_the_next_rollout_and_the_envs_may_be_used():
    action = [1]
    with Pool(partial(Counter, 9), 2, backend="inline") as pool:
        stream = rollouts(pool, lambda batch: action * len(batch), steps=2, in_workers=True)
        assert next(stream).actions.tolist() == [[1, 1]] * 2
        action[0] = 0
        pool.step([0], [1])
        rollout = next(stream)
        assert (rollout.actions.max(), rollout.obs[0].tolist()) == (0, [2, 3])
        assert np.array_equal(rollout.episode_lengths, rollout.next_obs)


def test_a_recurrent_policy_keeps_its_memory():
    class Recurrent:
        def __init__(self):
            self.memory, self.is_training = np.zeros((2, 5, 3)), True

        def __call__(self, batch):
            self.is_training = False
            self.memory[:, batch.ids] += batch.obs[:, 1:]
            return Decision(steady(batch), {"memory": self.memory[1, batch.ids]})

    with Pool(Errand, 5, workers=2, backend="thread") as pool:
        assert_same_either_way(pool, Recurrent, steps=4, seed=0)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_change_that_would_be_lost_is_an_error(steps):
    mean, seen, calls = np.zeros(2), [], 0

    def normalising(batch):
        mean[:] += batch.obs.mean(0) + 1
        return steady(batch)

    def logging(batch):
        seen.append(batch.obs)
        return steady(batch)

    def counting(batch):
        nonlocal calls
        calls += 1
        return steady(batch)

    with Pool(Errand, 3, backend="inline") as pool:
        for policy, name in [(normalising, "mean"), (logging, "seen"), (counting, "calls")]:
            with pytest.raises(UsageError, match=f"changed policy.{name}"):
                next(rollouts(pool, policy, steps=steps, in_workers=True))


@pytest.mark.parametrize("on_error", ["restart", "replay"])
@pytest.mark.parametrize("where", ["step", "reset"])
def test_an_exception_costs_what_it_costs_in_the_caller(tmp_path, on_error, where):
    def play(in_workers):
        fault = {"fault": "throw", "at": 2 * (where == "step"), "once": f"{tmp_path}/{in_workers}"}
        tasks = [{"length": 3}] * 4 + [{"length": 3, **fault}]
        with Pool(Errand, 3, backend="inline", on_error=on_error, seed=0) as pool:
            with pytest.warns(RuntimeWarning, match="env 1 failed"):
                kept = first(2, pool, steady, steps=6, seed=0, tasks=tasks, in_workers=in_workers)
            assert pool.stats().restarts[1] == 1
        return kept

    expected = play(False)
    assert expected[0].valid.all() == ((on_error, where) != ("restart", "step"))
    assert_same_rollouts(play(True), expected)


@pytest.mark.parametrize("on_error", ["raise", "restart", "replay"])
def test_an_env_that_keeps_failing_raises(on_error):
    tasks = [{}, {"fault": "throw", "at": 1}]
    with Pool(Errand, 2, backend="inline", on_error=on_error) as pool:
        with warnings.catch_warnings(action="ignore"), pytest.raises(EnvError) as caught:
            next(rollouts(pool, steady, steps=9, tasks=tasks, in_workers=True))
        assert "env 1 failed in step(): KeyError" in str(caught.value)
        assert list(caught.value.ids) == [1]
        assert next(rollouts(pool, steady, steps=2, in_workers=True)).valid.all()


def test_replay_loses_no_step_in_a_rollout_or_between_two(tmp_path):
    def play(backend, fault, meanwhile):
        tasks = [{"length": 3}] * 2 + [{"length": 3, **fault}]
        with Pool(Errand, 2, workers=1, backend=backend, on_error="replay") as pool:
            stream = rollouts(pool, steady, steps=5, seed=0, tasks=tasks, in_workers=True)
            kept = [next(stream)]
            meanwhile(pool)
            return [*kept, next(stream)]

    def kill(pool):
        pool.call(Dying(tmp_path / "between"), ids=[0])

    with pytest.warns(RuntimeWarning, match=f"{KILLED}.*\nReplaying") as told:
        kept = play("process", {"fault": "die", "at": 1, "once": str(tmp_path / "in")}, kill)
    assert len(told) == 2
    assert_same_rollouts(kept, play("inline", {}, id))


class Dying:
    def __init__(self, once):
        self.once = once

    def __call__(self, env):
        if not self.once.exists():
            self.once.touch()
            kill_own_process(env)


def test_restart_begins_new_episodes_after_a_death(tmp_path):
    dying = partial(Scripted, kill_own_process, nth=5, once=tmp_path / "once")
    with Pool([dying, Counter], workers=1, on_error="restart") as pool:
        with pytest.warns(RuntimeWarning, match=KILLED):
            kept = first(3, pool, None, steps=3, in_workers=True)
        assert [each.obs[0].tolist() for each in kept] == [[0, 0], [0, 0], [3, 3]]
        assert kept[1].first[0].all()


def test_time_limits_and_deaths_are_raised():
    with Pool(Errand, 1, step_timeout=1) as pool:
        for fault, kind in [("freeze", EnvTimeout), ("die", WorkerDied)]:
            tasks = [{"fault": fault, "at": 1}]
            with pytest.raises(kind, match=r"env 0 was in step\(\)"):
                next(rollouts(pool, steady, steps=2, tasks=tasks, in_workers=True))


def test_a_journal_needs_envs_that_can_be_copied():
    with Pool(BehindHandle, 1, backend="inline", journal=True) as pool:  # noqa: SIM117
        with pytest.raises(UsageError, match="needs envs that can be copied"):
            next(rollouts(pool, None, steps=1, in_workers=True))
