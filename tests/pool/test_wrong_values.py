"""A wrong value does not pass in silence, and a right one is not refused."""

import warnings
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import stepwell
from stepwell import UsageError
from stepwell.compat.gymnasium import VectorEnv
from tests.support.envs import Counter, Walk, send_by_value

send_by_value(__name__)


class Strict(Counter):
    def __init__(self, action_space):
        super().__init__(length=30)
        self.action_space = action_space

    def step(self, action):
        assert self.action_space.contains(action)
        return super().step(action)


@pytest.mark.parametrize("sizes", [(6, 2), (2, 6)])
def test_actions_are_checked_against_each_envs_own_space(backend, sizes):
    small, large = np.argsort(sizes).tolist()
    envs = [partial(Strict, spaces.Discrete(size)) for size in sizes]
    with stepwell.Pool(envs, workers=1, backend=backend) as pool:
        pool.reset()
        pool.step(np.array(sizes) - 1)
        pool.view([large, small]).step([5, 1])
        with pytest.raises(UsageError, match=rf"env {small} is out of range.*Discrete\(2\)"):
            pool.step(np.array([5, 5]))
        with pytest.raises(UsageError, match=r"env 0 is out of range.*Discrete\(6\)"):
            pool.view([large]).step([6])
        assert [pool.env(i).action_space.n for i in range(2)] == list(sizes)


@pytest.mark.parametrize(
    "make",
    [
        spaces.Discrete,
        lambda n: spaces.Discrete(2, start=n),
        lambda n: spaces.Dict(a=spaces.MultiDiscrete([n, 8 - n]), b=spaces.Box(n, n + 1, (2,))),
    ],
)
def test_random_actions_are_of_each_envs_own_space(make):
    with stepwell.Pool([partial(Strict, make(n)) for n in (6, 2)], backend="inline") as pool:
        for envs in (pool, pool.view([1, 0])):
            assert [len(each) for each in stepwell.collect(envs, episodes=2, seed=0)] == [30, 30]
            assert next(stepwell.rollouts(envs, None, steps=30)).rewards.sum() == 60


class Returns(Walk):
    def __init__(self, result):
        super().__init__()
        self.result = result

    def step(self, action):
        return self.result


def step_that_returns(*result):
    with stepwell.Pool(partial(Returns, result), 1, backend="inline", autoreset=False) as pool:
        pool.reset()
        return pool.step([0])


@pytest.mark.parametrize("flag", [[False, False], np.zeros(2, bool), "no", {"a": False}, np.nan])
def test_a_flag_that_is_not_one_bool_is_named(flag):
    with pytest.raises(stepwell.EnvError, match="terminated must be one bool"):
        step_that_returns([0.0], 0.0, flag, False, {})
    with pytest.raises(stepwell.EnvError, match="truncated must be one bool"):
        step_that_returns([0.0], 0.0, False, flag, {})


@pytest.mark.parametrize(
    ("flag", "meaning"),
    [([False], False), (np.ones(1), True), (0, False), (1, True), (None, False), ({}, False)],
)
def test_a_flag_in_another_form(flag, meaning):
    assert step_that_returns([0.0], 0.0, flag, False, {}).terminated.tolist() == [meaning]


def test_nan_in_a_reward_warns_once_and_in_an_observation_takes_the_blame():
    envs = [Walk, partial(Returns, ([np.nan], np.nan, False, False, {}))]
    with stepwell.Pool(envs, backend="inline") as pool:
        pool.reset()
        with (
            warnings.catch_warnings(action="error"),
            pytest.raises(RuntimeWarning, match="env 1 returned a reward that is NaN"),
        ):
            pool.step([0, 0])
        assert np.isnan(pool.recv().rewards).tolist() == [False, True]
        pool.step([0, 0])
        with pytest.raises(UsageError, match=r"env 1 holds NaN.*observation was NaN"):
            pool.step([0, np.nan])
        with pytest.raises(UsageError, match=r"env 0 holds NaN.*the space is"):
            pool.step([np.nan, 0])


def test_set_attr_warns_of_a_near_name_only():
    with stepwell.Pool("CartPole-v1", 2, backend="inline") as pool:
        with pytest.warns(RuntimeWarning, match="added 'gravtiy'.*Did you mean 'gravity'") as told:
            pool.set_attr("gravtiy", [1, 2])
        assert len(told) == 1
        pool.set_attr("gravity", [1, 2])
        pool.set_attr("curriculum", [1, 2])


class NoDefaults(Counter):
    def reset(self, seed, options):
        return super().reset(seed=seed, options=options)


class AwaitedNoDefaults(Counter):
    async def reset(self, seed, options):
        return super().reset(seed=seed, options=options)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("env", [NoDefaults, AwaitedNoDefaults])
def test_a_reset_with_no_defaults(env, mode):
    with closing(VectorEnv([partial(env, 1)], autoreset_mode=mode, backend="inline")) as envs:
        envs.reset()
        envs.step([0])
        envs.step([0])
        assert envs.get_attr("resets") == (2 if mode == "NextStep" else 3,)


@pytest.mark.parametrize(
    ("reward", "flag", "kind", "message"),
    [
        (0.0, [False, False], stepwell.EnvError, r"terminated\['a'\] must be one bool"),
        (np.nan, True, RuntimeWarning, "0 returned a reward that is NaN"),
    ],
)
def test_the_values_of_an_agent(reward, flag, kind, message):
    class Alone:
        def reset(self):
            return {"a": 0.0}

        def step(self, actions):
            return {"a": 0.0}, {"a": reward}, {"a": flag}, {}, {}

    with stepwell.MultiAgentPool(Alone, 1, backend="inline") as pool:
        (seat := pool.seat("a")).reset()
        with pytest.raises(kind, match=message):
            seat.step([0])
