"""Gymnasium's MuJoCo envs that share a worker render as they would with one each."""

from functools import partial

import gymnasium
import numpy as np
import pytest

import stepwell


def cheetah(channel):
    env = gymnasium.make("HalfCheetah-v5", render_mode="rgb_array", width=48, height=48)
    texels = env.unwrapped.model.tex_data.reshape(-1, 3)
    texels[:] = 0
    texels[:, channel] = 255
    return env


def test_each_env_shows_its_own_textures_also_after_a_neighbour_is_rebuilt():
    def pictures(workers):
        envs = [partial(cheetah, 0), partial(cheetah, 2)]
        with stepwell.Pool(envs, workers=workers, worker_env={"MUJOCO_GL": "egl"}) as pool:
            pool.reset(seed=0)
            seen = [pool.render(), pool.render()]
            pool.call(lambda env: setattr(env.unwrapped, "step", None), ids=[0])
            with pytest.raises(stepwell.EnvError):
                pool.step(np.zeros((1, 6)), [0])
            pool.reset(seed=0)
            return np.array([*seen, pool.render(), pool.render()])

    shared = pictures(workers=1)
    assert shared.mean(axis=(2, 3)).argmax(-1).tolist() == [[0, 2]] * 4
    np.testing.assert_array_equal(shared, pictures(workers=2))
