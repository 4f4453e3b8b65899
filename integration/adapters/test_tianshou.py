"""Tianshou's `Collector` records the same on the EnvPool adapter as on its own vector env."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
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
