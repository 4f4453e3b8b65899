"""What holds for a kernel env, compiled or not. The importing module gives the fixture `drift`."""

import dataclasses

import numpy as np
import pytest
from gymnasium.spaces import Discrete, MultiBinary

import stepwell
from tests.support.kernels import POISON, Drift

FIELDS = ("ids", "obs", "step_obs", "rewards", "terminated", "truncated", "first")


def assert_same_batch(ours, theirs):
    for name in FIELDS:
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), name)


@pytest.mark.parametrize("autoreset", [True, False])
def test_a_kernel_matches_the_same_env_in_python(drift, backend, autoreset):
    shared = {"seed": 1, "env_kwargs": {"stride": 0.5}, "autoreset": autoreset}
    rng, endings = np.random.default_rng(0), set()
    with (
        stepwell.Pool(drift, 5, backend=backend, workers=2, **shared) as ours,
        stepwell.Pool(Drift, 5, backend="inline", **shared) as theirs,
    ):
        assert_same_batch(ours.reset(options={"start": 1}), theirs.reset(options={"start": 1}))
        for _ in range(100):
            ids = rng.permutation(5)[: rng.integers(1, 6)]
            actions = rng.integers(2, size=len(ids))
            batch = ours.step(actions, ids)
            assert_same_batch(batch, theirs.step(actions, ids))
            endings.update(zip(batch.terminated.tolist(), batch.truncated.tolist(), strict=True))
            if not autoreset:
                assert_same_batch(ours.reset(ids[batch.done]), theirs.reset(ids[batch.done]))
    assert len(endings) == 4


def test_an_exception_fails_its_own_env_and_no_other(drift):
    shared = {"seed": 0, "workers": 1}
    with (
        stepwell.Pool(drift, 5, **shared) as ours,
        stepwell.Pool(Drift, 5, **shared, backend="inline") as theirs,
    ):
        for pool in (ours, theirs):
            pool.reset()
            pool.set_attr("stride", [100.0] * 5)  # Every episode ends, and is reset, at once.
        with pytest.raises(stepwell.EnvError, match="poisoned") as caught:
            ours.step([0, POISON, 1, POISON, 0])
        assert caught.value.ids == [1, 3]
        assert_same_batch(ours.recv(), theirs.step([0, 1, 0], [0, 2, 4]))
        assert ours.reset([1, 3]).first.all()


def test_a_failed_env_can_be_restarted(drift):
    with stepwell.Pool(drift, 3, seed=0, workers=1, on_error="restart") as pool:
        before = pool.reset()
        with pytest.warns(RuntimeWarning, match="poisoned"):
            batch = pool.step([0, POISON, 0])
        assert batch.interrupted.tolist() == [False, True, False]
        np.testing.assert_array_equal(batch.step_obs[1], before.obs[1])
        assert not pool.step([0, 0, 0]).interrupted.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": -200}, "too far to the left"),
        ({"start": 0.5}, "must be an integer"),
        ({"stride": 2}, "'stride' is not supported"),
    ],
)
def test_a_bad_reset_can_be_made_again(drift, options, message):
    with stepwell.Pool(drift, 2, workers=1) as pool:
        with pytest.raises(stepwell.EnvError, match=message) as caught:
            pool.reset(options=options)
        assert caught.value.ids == [0, 1]
        assert pool.reset().first.all()


def test_each_env_has_its_own_params_and_state(drift):
    with stepwell.Pool(drift, 2) as pool:
        pool.reset()
        pool.set_attr("stride", [1000, -1000])
        pool.set_attr("state", [[0, 3]], [1])
        assert pool.get_attr("stride") == [1000.0, -1000.0]
        assert pool.get_attr("state", [1])[0].tolist() == [0, 3]
        positions, steps = pool.step([1, 1]).step_obs[:, 0].T
        assert np.round(positions, -2).tolist() == [1000, -1000]
        assert steps.tolist() == [1, 4]
        with pytest.raises(stepwell.UsageError, match=r"must have shape \(2,\)"):
            pool.set_attr("state", [0, 0])
        with pytest.raises(stepwell.UsageError, match="Did you mean 'stride'"):
            pool.set_attr("strid", [0, 0])


def test_a_store_can_be_resumed_by_another_pool(drift, tmp_path):
    for count in (2, 3):
        with stepwell.Pool(drift, count) as pool:
            store = stepwell.collect(
                pool, lambda batch: batch.ids * 0, episodes=count, store=tmp_path, resume=count > 2
            )
            assert len(store) == count


def test_unseeded_envs_differ(drift):
    with stepwell.Pool(drift, 4) as pool:
        pool.reset()
        assert len(set(pool.step([0] * 4).rewards)) == 4


def test_a_discrete_observation_no_state_and_no_params(drift):
    def reset(state, obs, params, rng):
        obs[0] = 0

    def step(state, action, obs, params, rng):
        obs[0] = action.sum()
        return 1, obs[0] == 3

    spaces = {"observation_space": Discrete(4), "action_space": MultiBinary(3)}
    empty = {"state_size": 0, "params": {}, "reset_options": {}}
    with stepwell.Pool(
        dataclasses.replace(drift, reset=reset, step=step, **spaces, **empty), 2
    ) as pool:
        pool.reset()
        batch = pool.step([[1, 0, 1], [1, 1, 1]])
    assert (batch.obs.tolist(), batch.step_obs.tolist()) == ([2, 0], [2, 3])


def test_an_index_out_of_bounds_is_an_error(drift):
    too_small = dataclasses.replace(drift, state_size=1)
    with stepwell.Pool(too_small, 2) as pool, pytest.raises(stepwell.EnvError, match="IndexError"):
        pool.reset()
