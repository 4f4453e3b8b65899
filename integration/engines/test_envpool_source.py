"""`envpool/<task>` gives what EnvPool gives, behind the pool's protocol."""

import os
import signal
from contextlib import closing

import envpool
import numpy as np
import pytest

import stepwell

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


@pytest.mark.parametrize(
    "task", ["CartPole-v1", "FrozenLake-v1", "Hopper-v4", "CartpoleSwingup-v1", "BabyAI-GoToObj-v0"]
)
def test_episodes_are_envpools(task):
    kwargs, episodes = {"max_episode_steps": 30}, 0
    with (
        closing(envpool.make_gymnasium(task, seed=[9], **kwargs)) as theirs,
        stepwell.Pool(f"envpool/{task}", 3, seed=[7, 8, 9], env_kwargs=kwargs, workers=2) as pool,
    ):
        assert pool.observation_space == theirs.observation_space
        pool.action_space.seed(0)
        np.testing.assert_equal(pool.reset()[[2]].obs, theirs.reset()[0])
        while episodes < 3:
            actions = np.array([pool.action_space.sample() for _ in range(2)])
            batch = pool.step(actions, [2, 0])[:1]
            *expected, info = theirs.step(actions[:1])
            ours = [batch.step_obs, batch.rewards, batch.terminated, batch.truncated]
            np.testing.assert_equal(ours, expected)
            del info["env_id"], info["players"]
            np.testing.assert_equal(batch.step_infos[0], {key: info[key][0] for key in info})
            if batch.done[0]:
                episodes += 1
                np.testing.assert_equal(batch.obs, theirs.reset()[0])


def test_a_reset_with_steps_in_flight_is_safe(backend):
    with stepwell.Pool("envpool/CartPole-v1", 8, backend=backend, workers=2) as pool:
        for _ in range(50):
            pool.async_reset()
            pool.send([0] * 3, pool.recv(3).ids)
        pool.async_reset()
        batch = pool.recv()
    assert batch.first.all()
    assert [info["elapsed_step"] for info in batch.infos] == [0] * 8
    assert len(np.unique(batch.obs, axis=0)) == 8


def test_a_new_worker_does_not_repeat_the_episodes_of_the_old():
    with stepwell.Pool("envpool/CartPole-v1", 1, seed=0, backend="process") as pool:
        starts = [pool.reset().obs.tobytes()]
        for _ in range(2):
            with pytest.raises(stepwell.WorkerDied):
                pool.call(lambda env: os.kill(os.getpid(), signal.SIGKILL))
            starts.append(pool.reset().obs.tobytes())
    assert len(set(starts)) == 3


def test_episodes_can_be_collected_with_no_seed_only():
    with stepwell.Pool("envpool/CartPole-v1", 3) as pool:
        assert len(stepwell.collect(pool, episodes=5)) == 5
        assert len(stepwell.evaluate(pool, episodes=5).returns) == 5
        for function in (stepwell.collect, stepwell.evaluate):
            with pytest.raises(stepwell.UsageError, match="seed=None"):
                function(pool, episodes=5, seed=0)
        with pytest.raises(stepwell.UsageError, match="takes no seed at a reset"):
            pool.reset(seed=0)


def test_evaluate_reports_unclipped_scores_of_whole_games():
    kwargs = {"episodic_life": True, "reward_clip": True}
    with stepwell.Pool("envpool/SpaceInvaders-v5", 1, seed=0, env_kwargs=kwargs) as pool:
        (score,) = stepwell.evaluate(pool, lambda batch: [1], episodes=1).returns
        assert pool.reset().infos[0]["lives"] == 3
    assert score > 36  # More than there are invaders in a wave, at one point each.


@pytest.mark.parametrize(
    ("task", "kwargs", "message"),
    [
        ("Cartpole-v1", {}, "Did you mean 'envpool/CartPole-v1'"),
        ("CartPole-v1", {"gravity": 1}, "'gravity' is not supported"),
        ("CartPole-v1", {"batch_size": 1}, r"recv\(batch_size\)"),
        ("CartPole-v1", {"seed": 1}, "Pass seed to the pool"),
        ("KuhnPoker-v1", {}, "several players"),
    ],
)
def test_refusals(task, kwargs, message):
    with pytest.raises(stepwell.UsageError, match=message):
        stepwell.Pool(f"envpool/{task}", 2, env_kwargs=kwargs)
