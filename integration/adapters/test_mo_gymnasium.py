"""`reward_shape` on MO-Gymnasium's envs, against a plain loop and their own vector env."""

from contextlib import closing
from functools import partial

import mo_gymnasium
import numpy as np
import pytest
from mo_gymnasium.wrappers import LinearReward
from mo_gymnasium.wrappers.vector import MOSyncVectorEnv

import stepwell
from stepwell.compat import dm_env
from stepwell.compat.gymnasium import VectorEnv

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
TREASURE = partial(mo_gymnasium.make, "deep-sea-treasure-v0")


@pytest.mark.parametrize(
    ("name", "objectives", "backend"),
    [("deep-sea-treasure-v0", 2, "process"), ("fruit-tree-v0", 6, "inline")],
)
def test_episodes_equal_a_plain_loop(name, objectives, backend):
    make = partial(mo_gymnasium.make, name)
    with stepwell.Pool(make, 3, reward_shape=(objectives,), backend=backend, workers=1) as pool:
        episodes = stepwell.collect(pool, episodes=6, seed=0)
        evaluation = stepwell.evaluate(pool, episodes=6, seed=0)
    env = make()
    for episode in episodes:
        env.reset(seed=episode.seed)
        assert np.array_equal(episode.rewards, [env.step(a)[1] for a in episode.actions])
    totals = np.array([episode.total_reward for episode in episodes])
    assert np.allclose(evaluation.mean, totals.mean(0))
    margin = 2.5706 * totals.std(0, ddof=1) / 6**0.5
    assert np.allclose(evaluation.interval[1] - evaluation.mean, margin, rtol=1e-3)


def test_the_gymnasium_adapter_equals_their_vector_env():
    def rewards(envs):
        with closing(envs):
            envs.reset(seed=0)
            return np.array([envs.step(each)[1] for each in actions])

    actions = np.random.default_rng(0).integers(4, size=(40, 3))
    theirs = rewards(MOSyncVectorEnv([TREASURE] * 3))
    assert theirs[..., 0].any()
    ours = VectorEnv([TREASURE] * 3, reward_shape=(2,), backend="inline")
    assert np.array_equal(rewards(ours), theirs)


def test_the_error_gives_the_shape_and_a_wrapper_that_sums_needs_none():
    with stepwell.Pool(TREASURE, 1, backend="inline") as pool:
        pool.reset()
        with pytest.raises(stepwell.EnvError, match=r"reward_shape=\(2,\)"):
            pool.step([1])
    summed = partial(LinearReward, weight=np.array([1.0, 2.0]))
    with stepwell.Pool(TREASURE, 1, wrappers=[summed], backend="inline") as pool:
        pool.reset()
        assert pool.step([3]).rewards.tolist() == [-2]


def test_dm_envs_spec_has_the_shape():
    with dm_env.Environment(TREASURE, reward_shape=(2,), backend="inline") as env:
        env.reset()
        assert env.reward_spec().validate(env.step(3).reward).tolist() == [0, -1]
