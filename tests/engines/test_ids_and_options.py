"""What is refused before any engine starts."""

import sys

import gymnasium
import pytest

import stepwell
from stepwell._sources.compiled import has_engine


@pytest.mark.parametrize(
    ("env_id", "module", "command"),
    [
        ("stepwell/CartPole-v1", "numba", r"pip install 'stepwell\[fast\]'"),
        ("stepwell/Ant-v5", "mujoco.batch", r"pip install 'stepwell\[mujoco\]'"),
        ("stepwell/Pong-v5", "ale_py", r"pip install 'stepwell\[atari\]'"),
        ("envpool/Pong-v5", "envpool", "pip install envpool"),
    ],
)
def test_a_missing_library_comes_with_its_command(monkeypatch, env_id, module, command):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(stepwell.UsageError, match=command):
        stepwell.Pool(env_id, 2)
    assert env_id.startswith("envpool/") or not has_engine(env_id.removeprefix("stepwell/"))


def test_a_misspelt_id_gets_a_suggestion():
    with pytest.raises(stepwell.UsageError, match="Did you mean 'stepwell/CartPole-v1'"):
        stepwell.Pool("stepwell/cartpole-v1", 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env_kwargs": {"gravity": 1}}, "'gravity' is not supported.*Supported: g, "),
        ({"env_kwargs": {"g": "9.8"}}, "g must be a number"),
        ({"env_kwargs": {"g": float("nan")}}, "g must be a number"),
        ({"env_kwargs": {"max_episode_steps": 2.5}}, "max_episode_steps must be an integer"),
        ({"env_kwargs": {"render_mode": "human"}}, "takes no render_mode"),
        ({"wrappers": [gymnasium.wrappers.ClipAction]}, "wrappers cannot be used"),
    ],
)
def test_what_an_engine_cannot_honour_is_refused(arguments, message):
    kwargs = {"compiled": False, **arguments.get("env_kwargs", {})}
    with pytest.raises(stepwell.UsageError, match=message):
        stepwell.Pool("stepwell/Pendulum-v1", 2, **{**arguments, "env_kwargs": kwargs})
