"""The real `gym` package, whichever release is on the path: as a source, and over our face."""

import gym
import numpy as np
import pytest
from gymnasium import spaces

from stepwell import Pool
from stepwell.compat.gym import Env

RELEASE = tuple(int(part) for part in gym.__version__.split(".")[:2])


def make(name):
    import gym

    # Its checker needs names that NumPy 2 has removed.
    return gym.make(name, **({"disable_env_checker": True} if RELEASE >= (0, 24) else {}))


def plain_episode(name, seed):
    env = make(name)
    if RELEASE < (0, 22):
        env.seed(seed)
        observations = [env.reset()]
    else:
        first = env.reset(seed=seed)
        observations = [first[0] if RELEASE >= (0, 26) else first]
    while True:
        obs, _, *ends, _ = env.step(0)
        observations.append(obs)
        if any(ends):
            return np.array(observations, np.float32)


@pytest.mark.parametrize(("name", "cut"), [("CartPole-v1", False), ("MountainCar-v0", True)])
def test_a_pool_matches_a_plain_loop(name, cut):
    expected = plain_episode(name, 5)
    with Pool(lambda: make(name), 1, autoreset=False) as pool:
        assert isinstance(pool.observation_space, spaces.Box)
        batches = [pool.reset(seed=[5])]
        while not batches[-1].done[0]:
            batches.append(pool.step([0]))
    np.testing.assert_array_equal([batch.obs[0] for batch in batches], expected)
    assert (batches[-1].terminated[0], batches[-1].truncated[0]) == (not cut, cut)


def test_attributes_reach_the_env_under_gyms_wrappers():
    with Pool(lambda: make("CartPole-v1"), 2, backend="inline") as pool:
        pool.set_attr("force_mag", [0.0, 20.0])
        assert pool.get_attr("force_mag") == [0.0, 20.0]
        before = pool.reset(seed=[1, 1]).obs[:, 1]
        speeds = pool.step([1, 1]).obs[:, 1] - before
    assert abs(speeds[0]) < 0.01
    assert speeds[1] > 0.3


def nested(module):
    parts = module.Discrete(3), module.MultiBinary(2), module.MultiDiscrete([2, 5])
    box = module.Box(np.float32([-1, 0]), np.float32([2, np.inf]))
    return module.Dict({"a": box, "b": module.Tuple(parts)})


def test_spaces_are_converted_both_ways():
    class Echo(gym.Env):
        observation_space = action_space = nested(gym.spaces)

        def reset(self):
            return self.observation_space.sample()

        def step(self, action):
            return action, 0, False, {}

    with Pool(Echo, 1, backend="inline") as pool:
        assert pool.observation_space == nested(spaces)
        env = Env(pool.env(0))
        assert env.action_space == nested(gym.spaces)
        env.reset()
        action = env.action_space.sample()
        np.testing.assert_equal(env.step(action)[0], dict(action))


def test_gyms_wrappers_work_over_the_face():
    class Doubled(gym.Wrapper):
        def step(self, action):
            obs, reward, done, info = self.env.step(action)
            return obs, 2 * reward, done, info

    with Env("CartPole-v1", backend="inline") as face:
        env = Doubled(face)
        assert gym.spaces.flatdim(env.observation_space) == 4
        assert env.observation_space.contains(env.reset())
        assert env.step(0)[1:] == (2, False, {})
        assert env.gravity == 9.8
