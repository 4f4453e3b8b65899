"""TorchRL's `GymWrapper` records the same on the Gymnasium adapter as on `SyncVectorEnv`."""

from contextlib import closing
from functools import partial

import gymnasium
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from torchrl.envs import GymWrapper, check_env_specs

from stepwell.compat.gymnasium import VectorEnv

torch.set_num_threads(1)


def record(kind, mode):
    envs = kind([partial(gymnasium.make, "CartPole-v1")] * 3, autoreset_mode=mode)
    with closing(GymWrapper(envs)) as env:
        check_env_specs(env)
        env.set_seed(0)
        torch.manual_seed(0)
        rollout = env.rollout(80, break_when_any_done=False)
    assert envs.closed
    return rollout


@pytest.mark.parametrize("mode", ["Disabled", "SameStep"])
def test_a_rollout_equals_syncs(mode):
    ours, theirs = record(VectorEnv, mode), record(SyncVectorEnv, mode)
    assert theirs["next", "done"].sum() > 3
    assert (ours == theirs).all()
