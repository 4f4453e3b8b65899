"""Plays a pool beside Gymnasium's envs, and compares everything that they return."""

import gymnasium
import numpy as np
import pytest

import stepwell

SEEDS = [11, 2**40, 0]


def assert_close(actual, expected, what, tolerance=1e-6):
    assert np.shape(actual) == np.shape(expected), what
    error = np.abs(np.subtract(actual, expected, dtype=np.float64)).max()
    assert error <= tolerance, f"{what} is off by {error}"


def assert_same_info(actual, expected):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert_close(actual[key], value, key)


def random_policy(space, scale=1.2):
    """Box actions go beyond their bounds, which each task handles in its own way."""
    space.seed(0)
    if isinstance(space, gymnasium.spaces.Box):
        return lambda obs: space.sample() * np.float32(scale)
    return lambda obs: space.sample()


def compare(task, *, episodes, kwargs=None, policy=None, subsets=False, each_step=None, **options):
    """Return the (length, terminated) of each episode, once every env has ended `episodes`."""
    references = [gymnasium.make(task, **kwargs or {}) for _ in SEEDS]
    policy = policy or random_policy(references[0].action_space)
    endings, rng = [[] for _ in SEEDS], np.random.default_rng(0)
    with stepwell.Pool(f"stepwell/{task}", 3, seed=SEEDS, env_kwargs=kwargs, **options) as pool:
        assert pool.observation_space == references[0].observation_space
        assert pool.action_space == references[0].action_space
        batch = pool.reset()
        latest, lengths = batch.obs.copy(), [0] * 3
        for env, (reference, seed) in enumerate(zip(references, SEEDS, strict=True)):
            _assert_same_start(batch, env, *reference.reset(seed=seed))

        while min(map(len, endings)) < episodes:
            ids = rng.permutation(3)[: rng.integers(1, 4)] if subsets else np.arange(3)
            if each_step:
                each_step(pool, references)
            actions = [policy(latest[env]) for env in ids]
            batch = pool.step(actions, ids if subsets else None)
            latest[ids] = batch.obs
            for row, env in enumerate(ids):
                obs, reward, terminated, truncated, info = references[env].step(actions[row])
                lengths[env] += 1
                assert_close(batch.step_obs[row], obs, "obs")
                assert batch.rewards[row] == pytest.approx(float(reward), abs=1e-6, rel=0)
                assert (batch.terminated[row], batch.truncated[row]) == (terminated, truncated)
                assert batch.episode_lengths[row] == lengths[env]
                assert_same_info(batch.step_infos[row], info)
                if terminated or truncated:
                    endings[env].append((lengths[env], terminated))
                    lengths[env] = 0
                    _assert_same_start(batch, row, *references[env].reset())
    return [ending for each in endings for ending in each]


def _assert_same_start(batch, row, obs, info):
    assert batch.first[row]
    assert_close(batch.obs[row], obs, "the first obs")
    assert_same_info(batch.infos[row], info)
