"""The real dm_env: as a source, and as a face that passes dm_env's own contract tests."""

import collections
import types
import unittest

import dm_env
import numpy as np
import pytest
from dm_env import specs, test_utils
from gymnasium import spaces

from stepwell import Closed, EnvError, ObjectSpace, Pool, UsageError
from stepwell.compat.dm_env import Environment
from tests.support.envs import Counter, Echo

Action = collections.namedtuple("Action", "button stick")


class Corridor(dm_env.Environment):
    """Three steps long. It checks each action against its spec, as strict envs do."""

    def __init__(self, last_discount=0.0):
        self.last_discount, self.gain = last_discount, 1.0
        self.task = types.SimpleNamespace(random=np.random.RandomState(0))

    def observation_spec(self):
        return {
            "t": specs.Array((), np.int16),
            "noise": specs.BoundedArray((2,), np.float64, 0, [1, 2]),
            "parts": [specs.Array((1,), bool), specs.Array((), np.float32)],
        }

    def action_spec(self):
        return Action(specs.DiscreteArray(3), specs.BoundedArray((2,), np.float32, -1, 1))

    def observe(self):
        parts = [np.array([self.t == 1]), np.float32(0.5)]
        return {"t": np.int16(self.t), "noise": self.task.random.rand(2), "parts": parts}

    def reset(self):
        self.t = 0
        return dm_env.restart(self.observe())

    def step(self, action):
        self.action_spec().button.validate(action.button)
        self.action_spec().stick.validate(action.stick)
        self.t += 1
        if self.t < 3:
            return dm_env.transition(self.gain, self.observe(), discount=0.9)
        return dm_env.truncation(self.gain, self.observe(), self.last_discount)


ACTIONS = (np.array([0, 2]), np.zeros((2, 2)))


def test_specs_become_spaces():
    with Pool(Corridor, 1, backend="inline") as pool:
        parts = spaces.Box(0, 1, (1,), bool), spaces.Box(-np.inf, np.inf, ())
        assert list(pool.observation_space.items()) == [
            ("t", spaces.Box(-(2**15), 2**15 - 1, (), np.int16)),
            ("noise", spaces.Box(0, np.array([1.0, 2.0]), dtype=np.float64)),
            ("parts", spaces.Tuple(parts)),
        ]
        assert pool.action_space == spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))])


def test_the_discount_tells_termination_from_truncation(backend):
    with Pool([Corridor, lambda: Corridor(1.0)], backend=backend) as pool:
        pool.reset()
        pool.set_attr("gain", [2.0, 3.0])
        first, _, last = (pool.step(ACTIONS) for _ in range(3))
        assert pool.call("discount_spec") == [Corridor().discount_spec()] * 2
    assert (list(first.infos), first.done.any()) == ([{"discount": 0.9}] * 2, False)
    assert (last.terminated.tolist(), last.truncated.tolist()) == ([True, False], [False, True])
    assert last.episode_returns.tolist() == [6, 9]
    assert (last.step_obs["t"].tolist(), last.obs["t"].tolist()) == ([3, 3], [0, 0])


def test_a_seed_reaches_the_tasks_generator_and_no_seed_leaves_it():
    with Pool(Corridor, 2, backend="inline") as pool:
        noise = pool.reset(seed=[7, None]).obs["noise"]
        with pytest.raises(EnvError, match="no options"):
            pool.reset(options={"level": 1})
    np.testing.assert_array_equal(noise, [np.random.RandomState(seed).rand(2) for seed in (7, 0)])


def test_strings_travel_as_objects():
    class Talker(Corridor):
        def observation_spec(self):
            return specs.StringArray(())

        def observe(self):
            return "é" * (self.t + 1)

    with Pool(Talker, 2, backend="inline") as pool:
        assert pool.observation_space == ObjectSpace()
        assert pool.reset().obs == ("é", "é")


class Contract(test_utils.EnvironmentTestMixin):
    def make_action_sequence(self):
        return (self.make_action() for _ in range(40))  # Longer than any of the episodes.


class TestAnId(Contract, unittest.TestCase):
    def make_object_under_test(self):
        return Environment("CartPole-v1", seed=0)


class TestATimeLimit(Contract, unittest.TestCase):
    def make_object_under_test(self):
        return Environment("Pendulum-v1", env_kwargs={"max_episode_steps": 5}, backend="thread")


class TestADmEnv(Contract, unittest.TestCase):
    def make_object_under_test(self):
        return Environment(Corridor, backend="inline")


class TestEverySpaceInALentEnv(Contract, unittest.TestCase):
    def make_object_under_test(self):
        parts = [spaces.Discrete(3, start=-1), spaces.MultiBinary((2, 2)), spaces.Text(4)]
        counts = spaces.MultiDiscrete([2, 3], start=[1, 1])
        space = spaces.Dict(parts=spaces.Tuple(parts), counts=counts, x=spaces.Box(1, 2, ()))
        pool = Pool(lambda: Echo(space), 2, backend="inline", seed=0)
        self.addCleanup(pool.close)
        return Environment(pool.env(1))


@pytest.mark.parametrize(
    ("factory", "action", "discounts"),
    [
        (lambda: Counter(3), 0, [1, 1, 0]),
        (lambda: Counter(3, truncates=True), 0, [1, 1, 1]),
        (lambda: Corridor(0.5), (0, [0, 0]), [0.9, 0.9, 0.5]),
    ],
)
def test_the_face_gives_each_step_its_discount(factory, action, discounts):
    with Environment(factory, backend="inline") as env:
        steps = [env.step(action) for _ in range(5)]
        assert env.gain == 1
    assert [step.discount for step in steps] == [None, *discounts, None]
    assert [step.step_type for step in steps] == [0, 1, 1, 2, 0]
    with pytest.raises(Closed):
        env.reset()


def test_a_space_with_no_spec_is_named():
    space = spaces.Sequence(spaces.Discrete(2))
    env = Environment(lambda: Echo(space), backend="inline")
    with env, pytest.raises(UsageError, match="no spec for Sequence"):
        env.action_spec()
