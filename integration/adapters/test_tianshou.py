"""Tianshou's `Collector` records the same on the EnvPool adapter as on its own vector env."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

from stepwell.compat import envpool

torch.set_num_threads(1)
gymnasium.register(
    "ShortPole-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=9
)


def record(envs, **amount):
    torch.manual_seed(0)
    net = Net(state_shape=(4,), action_shape=2, hidden_sizes=[8])
    policy = DiscreteQLearningPolicy(model=net, action_space=gymnasium.spaces.Discrete(2))
    buffer = VectorReplayBuffer(900, 3)
    with closing(envs):
        collector = Collector(policy, envs, buffer)
        collector.reset()
        collector.collect(**amount)
    return buffer[buffer.sample_indices(0)]


@pytest.mark.parametrize("amount", [{"n_step": 120}, {"n_episode": 7}])
@pytest.mark.parametrize("name", ["CartPole-v1", "ShortPole-v0"])
def test_the_buffer_equals_that_of_a_dummy_vector_env(name, amount):
    adapter = envpool.make_gymnasium(name, num_envs=3, seed=5)
    adapter.reset()  # Tianshou's `seed` resets too.
    own = DummyVectorEnv([partial(gymnasium.make, name)] * 3)
    own.seed(5)
    ours, theirs = record(adapter, **amount), record(own, **amount)
    assert theirs.done.sum() >= 7
    for field in ("obs", "act", "rew", "done", "truncated", "obs_next"):
        np.testing.assert_allclose(ours[field], theirs[field], atol=1e-6, err_msg=field)


def test_its_trainer_runs():
    envs, test_envs = (envpool.make_gymnasium("CartPole-v1", num_envs=4, seed=s) for s in (0, 4))
    net = Net(state_shape=(4,), action_shape=2, hidden_sizes=[8])
    policy = DiscreteQLearningPolicy(model=net, action_space=envs.action_space, eps_training=0.1)
    dqn = DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-3), target_update_freq=100)
    buffer = VectorReplayBuffer(2_000, len(envs))
    with closing(envs), closing(test_envs):
        params = OffPolicyTrainerParams(
            training_collector=Collector(dqn, envs, buffer, exploration_noise=True),
            test_collector=Collector(dqn, test_envs),
            max_epochs=1,
            epoch_num_steps=240,
            collection_step_num_env_steps=80,
            update_step_num_gradient_steps_per_sample=0.1,
            test_step_num_episodes=4,
            show_progress=False,
        )
        assert dqn.run_training(params).best_reward > 0
    assert len(buffer) == 240
