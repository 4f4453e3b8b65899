"""The MuJoCo tasks give Gymnasium's trajectories."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest

import stepwell
from integration.engines.reference import compare

HUMAN = {
    "ctrl_cost_weight": 0.3,
    "reset_noise_scale": 0.03,
    "exclude_current_positions_from_observation": False,
}
RUNNER = {**HUMAN, "forward_reward_weight": 2}
FRAGILE = {**RUNNER, "healthy_reward": 0.25}
ARM = {"reward_dist_weight": 3, "reward_control_weight": 0.5}
KWARGS = {
    "Ant-v5": {
        **FRAGILE,
        "contact_cost_weight": 0.01,
        "main_body": "front_left_leg",
        "healthy_z_range": (0.5, 0.8),
        "contact_force_range": (-3, 2),
        "include_cfrc_ext_in_observation": False,
    },
    "HalfCheetah-v5": RUNNER,
    "Hopper-v5": {
        **FRAGILE,
        "healthy_state_range": (-4, 4),
        "healthy_z_range": (1.1, 1.3),
        "healthy_angle_range": (-0.1, 0.5),
    },
    "Humanoid-v5": {
        **FRAGILE,
        "contact_cost_weight": 1e-4,
        "contact_cost_range": (0.1, 2),
        "healthy_z_range": (1.3, 2),
        "terminate_when_unhealthy": False,
        "include_cinert_in_observation": False,
        "include_cfrc_ext_in_observation": False,
    },
    "HumanoidStandup-v5": {
        **HUMAN,
        "uph_cost_weight": 2,
        "impact_cost_weight": 1e-5,
        "impact_cost_range": (0.1, 2),
        "include_cvel_in_observation": False,
        "include_qfrc_actuator_in_observation": False,
    },
    "InvertedDoublePendulum-v5": {"healthy_reward": 3, "reset_noise_scale": 0.02},
    "InvertedPendulum-v5": {"reset_noise_scale": 0.1},
    "Pusher-v5": {**ARM, "reward_near_weight": 2},
    "Reacher-v5": ARM,
    "Swimmer-v5": RUNNER,
    "Walker2d-v5": {**FRAGILE, "healthy_z_range": (1.1, 1.3), "healthy_angle_range": (-0.3, 0.3)},
}


@pytest.mark.parametrize("task", KWARGS)
def test_whole_episodes(task):
    compare(task, episodes=2)


@pytest.mark.parametrize("task", KWARGS)
def test_keyword_arguments_and_subsets(task):
    kwargs = {**KWARGS[task], "frame_skip": 3, "max_episode_steps": 40}
    compare(task, episodes=2, kwargs=kwargs, subsets=True, workers=1)


def test_on_every_backend(backend):
    compare("Humanoid-v5", episodes=2, backend=backend, workers=2)


def test_a_model_of_the_users_own():
    original = Path(gymnasium.make("Hopper-v5").unwrapped.fullpath).read_text()
    path = Path("strong.xml").resolve()
    path.write_text(original.replace('gear="200.0"', 'gear="300.0"'))
    assert path.read_text() != original
    compare("Hopper-v5", episodes=2, kwargs={"xml_file": str(path)})


def test_a_missing_model_is_named():
    with pytest.raises(stepwell.EnvError, match=r"nowhere\.xml"):
        stepwell.Pool("stepwell/Hopper-v5", 2, env_kwargs={"xml_file": "./nowhere.xml"})


def test_async_use_gives_the_episodes_of_the_gymnasium_env():
    def play(env):
        with stepwell.Pool(env, 8, backend="thread", workers=2) as pool:
            return stepwell.evaluate(pool, episodes=20, seed=0)

    ours, theirs = play("stepwell/Hopper-v5"), play("Hopper-v5")
    np.testing.assert_array_equal(ours.lengths, theirs.lengths)
    np.testing.assert_allclose(ours.returns, theirs.returns, atol=1e-6)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"ctrl_cost_wieght": 1}, "Did you mean 'ctrl_cost_weight'"),
        ({"camera_id": 0}, "'camera_id' is not supported"),
        ({"render_mode": "human"}, "takes no render_mode"),
        ({"frame_skip": 0}, "frame_skip must be an integer of 1 or more"),
        ({"healthy_z_range": 1}, "must be a pair"),
        ({"healthy_reward": "1"}, "must be a number"),
        ({"terminate_when_unhealthy": "no"}, "must be True or False"),
    ],
)
def test_refused_options(kwargs, message):
    with pytest.raises(stepwell.UsageError, match=message):
        stepwell.Pool("stepwell/Ant-v5", 2, env_kwargs=kwargs)
