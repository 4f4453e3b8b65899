"""Rewards with several objectives, through every interface."""

import re
from functools import partial

import numpy as np
import pytest

import stepwell
from stepwell import EnvError, MultiAgentPool, Pool, UsageError
from stepwell.compat import gym
from stepwell.compat.gymnasium import VectorEnv
from tests.agents.games import Nim
from tests.support.stores import Scripted, assert_same

PAID = np.array([[1, -0.5, 0], [2, -1, 0], [3, -1.5, 0]])


class Trader(Scripted):
    """Step t pays `PAID[t - 1]`, in the given form. It fails on the action 1."""

    def __init__(self, form=np.float32):
        super().__init__()
        self.form = form

    def step(self, action):
        assert not action
        obs, _, *rest = super().step(action)
        return obs, self.form(PAID[self.t - 1]), *rest


def idle(batch):
    return np.zeros(len(batch), int)


def traders(count=2, **options):
    return Pool(Trader, count, **{"backend": "inline", "reward_shape": (3,), **options})


def test_batches_have_the_last_axis(backend):
    with traders(3, backend=backend, workers=1) as pool:
        assert_same([pool.reset().rewards], [np.zeros((3, 3))])
        batches = [pool.step([0, 0], [2, 0]) for _ in range(4)]
        assert pool.recv(timeout=0).episode_returns.shape == (0, 3)
        assert pool.reset([0]).episode_returns.tolist() == [[0, 0, 0]]
    assert_same([batch.rewards[1] for batch in batches], [*PAID, PAID[0]])
    assert_same([batch.episode_returns[0] for batch in batches], [*PAID.cumsum(0), PAID[0]])


def test_an_interrupted_row_pays_nothing_and_keeps_its_return():
    with traders(on_error="restart") as pool:
        pool.reset()
        pool.step([0, 0])
        with pytest.warns(RuntimeWarning):
            batch = pool.step([0, 1])
    assert_same(batch.rewards, [PAID[1], np.zeros(3)])
    assert_same(batch.episode_returns, [PAID[:2].sum(0), PAID[0]])


def test_an_objective_that_is_nan_is_warned_of():
    with traders(env_kwargs={"form": lambda row: row * [1, np.nan, 1]}) as pool:
        with pytest.warns(RuntimeWarning, match="NaN"):
            mean = stepwell.evaluate(pool, idle, episodes=2).mean
        assert np.isnan(mean).tolist() == [False, True, False]


def test_collectors_and_the_store(tmp_path):
    with traders() as pool:
        rollout = next(stepwell.rollouts(pool, idle, steps=3))
        evaluation = stepwell.evaluate(pool, idle, episodes=3)
        episodes = stepwell.collect(pool, idle, episodes=2, seed=0)
        assert_same(stepwell.collect(pool, idle, episodes=2, seed=0, store=tmp_path), episodes)
    assert_same([rollout.rewards[:, 1], rollout.episode_returns[:, 1]], [PAID, PAID.cumsum(0)])
    assert_same([episodes[1].rewards, episodes[1].total_reward], [PAID, PAID.sum(0)])
    assert_same([evaluation.mean, *evaluation.interval], [PAID.sum(0)] * 3)
    with (
        Pool(partial(Trader), 1, backend="inline") as pool,
        pytest.raises(UsageError, match=r"reward_shape was \[3\] and is now None"),
    ):
        stepwell.collect(pool, idle, episodes=3, store=tmp_path, resume=True)


def test_a_policy_in_the_workers():
    with traders(backend="process", workers=1) as pool:
        [episode] = stepwell.collect(pool, idle, episodes=1, in_workers=True)
        evaluation = stepwell.evaluate(pool, idle, episodes=2, in_workers=True)
    assert_same([episode.rewards, evaluation.mean], [PAID, PAID.sum(0)])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_episode_that_failed_in_its_reset_has_the_shape_too():
    broken = type("Broken", (Trader,), {"reset": lambda self, **_: 1 / 0})
    with Pool([Trader, broken], backend="inline", reward_shape=(3,)) as pool:
        evaluation = stepwell.evaluate(pool, idle, episodes=2, on_failure="record")
        episodes = stepwell.collect(pool, idle, episodes=2, on_failure="record")
    assert_same(evaluation.returns, [PAID.sum(0), np.zeros(3)])
    assert episodes[1].rewards.shape == (0, 3)


def test_adapters():
    with traders() as pool:
        for env in (pool.env(0), gym.Env(pool.env(1))):
            env.reset()
            assert_same([env.step(0)[1]], PAID[:1])
    envs = VectorEnv([Trader] * 2, backend="inline", reward_shape=(3,))
    envs.reset()
    assert_same([envs.step([0, 0])[1][0] for _ in range(5)], [*PAID, np.zeros(3), PAID[0]])
    envs.close()


@pytest.mark.parametrize("form", [list, tuple, lambda row: row[None]])
def test_a_reward_may_come_in_any_container(form):
    with traders(1, env_kwargs={"form": form}) as pool:
        pool.reset()
        assert_same(pool.step([0]).rewards, PAID[:1])


@pytest.mark.parametrize(
    ("shape", "form", "words"),
    [
        ((), np.float32, "give the pool reward_shape=(3,)"),
        ((), list, "give the pool reward_shape=(3,)"),
        ((2,), np.float32, "must be 2 numbers"),
        ((3,), lambda row: 1.0, "give the pool reward_shape=()"),
        ((3,), lambda row: ["1", "2", "3"], "must be 3 numbers"),
    ],
)
def test_a_reward_of_another_shape_is_not_broadcast(shape, form, words):
    with traders(1, env_kwargs={"form": form}, reward_shape=shape) as pool:
        pool.reset()
        with pytest.raises(EnvError, match=re.escape(words)):
            pool.step([0])


@pytest.mark.parametrize("shape", [3, (0,), (2, 2), None, (1.5,)])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(UsageError, match="reward_shape"):
        traders(reward_shape=shape)


def test_compiled_envs_have_one_objective():
    with pytest.raises(UsageError, match="reward_shape cannot be used"):
        Pool("stepwell/CartPole-v1", 1, reward_shape=(2,), env_kwargs={"compiled": False})


class CostlyNim(Nim):
    """The second objective is a cost of 1 for each move, which the mover pays."""

    def step(self, actions):
        obs, rewards, *rest = super().step(actions)
        paid = {agent: [rewards.get(agent, 0), -(agent in actions)] for agent in "xo"}
        return obs, paid, *rest


def test_seats():
    with MultiAgentPool(partial(CostlyNim, 3), 1, reward_shape=(2,), backend="inline") as pool:
        seat = pool.seat("x")
        x, o = stepwell.collect(seat, idle, episodes=1)
        assert (x.rewards.tolist(), o.rewards.tolist()) == ([[0.25, -1], [1, -1]], [[-0.75, -1]])
        rollout = next(stepwell.rollouts(seat, idle, steps=3))
        assert rollout.episode_returns[2, 0].tolist() == [1.25, -2]
        assert rollout.episode_lengths[2, 0] == 2
        envs = VectorEnv(seat, autoreset_mode="SameStep")
        envs.reset()
        assert [envs.step([0, 0])[1].tolist() for _ in range(2)][1] == [[0.25, -1], [0, 0]]
