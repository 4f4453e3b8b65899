"""Tensors whose dtype NumPy lacks."""

from functools import partial

import torch
from gymnasium.spaces import Box

import stepwell
from tests.support.envs import Echo


def test_bfloat16_actions():
    actions = torch.tensor([[0.5], [-0.25]], dtype=torch.bfloat16, requires_grad=True)
    with stepwell.Pool(partial(Echo, Box(-1, 1, (1,))), 2, backend="inline") as pool:
        pool.reset()
        for form in (actions, list(actions)):
            assert pool.step(form).obs.tolist() == [[0.5], [-0.25]]
        decide = lambda batch: stepwell.Decision(actions, {"values": actions[:, 0]})  # noqa: E731
        rollout = next(stepwell.rollouts(pool, decide, steps=2))
    assert rollout.extras["values"].tolist() == [[0.5, -0.25]] * 2
