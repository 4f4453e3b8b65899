"""`make_vec` finds what Gymnasium's does."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

from stepwell.compat.gymnasium import make_vec


@pytest.mark.filterwarnings("ignore:.*latest versioned")
@pytest.mark.parametrize("env_id", ["CartPole", "gymnasium.envs:CartPole"])
def test_an_id_with_no_version_has_the_spec_of_the_highest(env_id):
    with closing(make_vec(env_id, 2, backend="inline")) as envs:
        assert envs.spec.id == gymnasium.make_vec(env_id, 2).spec.id == "CartPole-v1"
        with closing(make_vec(envs.spec)) as again:
            assert again.num_envs == 2


@pytest.mark.filterwarnings("ignore:.*latest versioned")
@pytest.mark.parametrize("name", ["Many-v0", "Many", "its spec"])
def test_an_id_with_only_a_vector_entry_point(name, monkeypatch):
    entry_point = "gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv"
    spec = EnvSpec("Many-v0", vector_entry_point=entry_point, max_episode_steps=7)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    given = spec if name == "its spec" else name
    ours, theirs = (
        make(given, 3, sutton_barto_reward=True) for make in (make_vec, gymnasium.make_vec)
    )
    assert ours.spec == theirs.spec
    np.testing.assert_array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
    assert ours.step(np.ones(3, int))[1].tolist() == [0, 0, 0]
    with pytest.raises(gymnasium.error.Error, match="doesn't have an entry point"):
        make_vec(given, 3, "async")
