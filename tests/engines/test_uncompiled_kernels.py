"""Kernel envs run as Python, which needs no Numba."""

import dataclasses

import pytest
from gymnasium.spaces import Dict, Discrete

import stepwell
from tests.support.kernel_contract import *  # noqa: F403
from tests.support.kernels import DRIFT


@pytest.fixture
def drift():
    return dataclasses.replace(DRIFT, compiled=False)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"step": lambda state, action: (0, False)}, r"step\(state, action, obs, params, rng\)"),
        ({"reset": None}, "reset must be a plain function"),
        ({"observation_space": Dict(x=Discrete(2))}, "must be one array"),
        ({"state_size": 2.0}, "state_size must be an integer"),
        ({"max_episode_steps": 0}, "max_episode_steps must be an integer of 1 or more"),
        ({"step_seconds": float("nan")}, "step_seconds must be a positive number"),
        ({"compiled": "no"}, "compiled must be True or False"),
        ({"params": [1]}, "must be dicts"),
        ({"params": {"level": "hard"}}, "the default of 'level' must be a number"),
        ({"params": {"state": 1}}, "'state' cannot be the name"),
        ({"params": {"size": 1}}, "'size' cannot be the name"),
        ({"reset_options": {"stride": 1}}, "'stride' cannot be the name"),
    ],
)
def test_a_wrong_definition_is_refused(fields, message):
    with pytest.raises(stepwell.UsageError, match=message):
        dataclasses.replace(DRIFT, **fields)
