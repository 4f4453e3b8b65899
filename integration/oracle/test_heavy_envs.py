"""MuJoCo and Atari envs give exactly what they give under SyncVectorEnv."""

from functools import partial

import gymnasium
import pytest

from tests.support.oracle import assert_matches_sync


@pytest.mark.parametrize(("workers", "autoreset"), [(1, True), (2, True), (2, False)])
@pytest.mark.parametrize("env_id", ["HalfCheetah-v5", "ale_py:ALE/Pong-v5"])
def test_matches_sync_vector_env(backend, env_id, workers, autoreset):
    factory = partial(gymnasium.make, env_id, max_episode_steps=20)
    options = {"backend": backend, "workers": workers, "autoreset": autoreset}
    assert assert_matches_sync(factory, 3, 45, **options) == 6
