"""`call`, `get_attr`, `set_attr` and `render`."""

import os
import threading
import warnings

import gymnasium
import numpy as np
import pytest

import stepwell
from tests.support.envs import Counter, send_by_value
from tests.support.marks import needs_fork

send_by_value(__name__)


class Rich(Counter):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self):
        super().__init__()
        self.add_one, self.lock = lambda x: x + 1, threading.Lock()

    def render(self):
        return np.full((4, 6, 3), self.t, np.uint8)

    def scale(self, by, *, plus=0):
        self.gain = self.gain * by + plus
        return self.gain


def test_attributes_reach_through_wrappers(backend):
    with stepwell.Pool(Rich, 3, wrappers=[gymnasium.Wrapper] * 2, backend=backend) as pool:
        pool.reset()
        pool.set_attr("gain", [2, 3, 4])
        assert pool.step([0] * 3).rewards.tolist() == [2, 3, 4]
        pool.set_attr("gain", [9], ids=[1])
        with pytest.raises(AttributeError, match="missing") as raised:
            pool.get_attr("missing", [2])
        assert "env 2" in raised.value.__notes__[0]
        for not_three in (5, np.array(5), "abc", [1, 2]):
            with pytest.raises(stepwell.UsageError, match="one value for each of 3"):
                pool.set_attr("gain", not_three)
        assert pool.step([0] * 3).rewards.tolist() == [2, 9, 4]
        assert pool.call("scale", 2, plus=1, ids=[2, 0]) == [9, 5]
        assert pool.call(lambda env, by: env.unwrapped.gain * by, 10) == [50, 90, 90]
        assert pool.env(1).scale(2) == 18 == pool.get_attr("gain")[1]


def test_calls_run_after_the_step_in_flight(backend):
    with stepwell.Pool(Rich, 2, backend=backend) as pool:
        assert pool.render_mode == "rgb_array"
        pool.reset()
        pool.send([0], [1])
        assert [frame.max() for frame in pool.render()] == [0, 1]
        assert pool.recv().obs.tolist() == [1]
        for name in ("step", "reset", "close"):
            with pytest.raises(stepwell.UsageError, match="bypass"):
                pool.call(name)


def test_what_cannot_be_pickled_fails_that_call_alone(killable_backend):
    with stepwell.Pool(Rich, 1, backend=killable_backend) as pool:
        pool.reset()
        assert pool.get_attr("add_one")[0](1) == 2
        with pytest.raises(stepwell.EnvError, match=r"'lock'.* env 0") as raised:
            pool.get_attr("lock")
        assert raised.value.ids == []
        with pytest.raises(stepwell.UsageError, match="cannot be pickled"):
            pool.set_attr("lock", [threading.Lock()])
        with pytest.raises(stepwell.EnvError, match="SystemExit: 3"):
            pool.call(lambda env: __import__("sys").exit(3))
        assert pool.step([0]).obs.tolist() == [1]


def test_an_edit_through_a_single_env_takes_effect_or_raises():
    with stepwell.Pool("CartPole-v1", 1) as pool:
        env = pool.env(0)
        env.reset(seed=0)
        env.unwrapped.gravity = 30
        assert pool.call(lambda env: env.unwrapped.gravity) == [30]

        env.unwrapped.state[0] = 1
        with pytest.raises(stepwell.UsageError, match=r"env\.state was changed in place"):
            env.step(0)
        env.unwrapped.state += [1, 0, 0, 0]
        assert env.step(0)[0][0] == pytest.approx(1, abs=0.1)


class Forking(Counter):
    """The child of each of its calls returns too."""

    def fork(self):
        with warnings.catch_warnings(action="ignore"):
            child = os.fork()
        self.t += 0 if child else 100
        return os.waitpid(child, 0)[1] if child else None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.fork()
        return self.t, {}

    def step(self, action):
        self.fork()
        return super().step(action)


@needs_fork
def test_a_fork_that_returns_from_an_envs_call_exits():
    with stepwell.Pool(Forking, 2, workers=1) as pool:
        assert pool.reset().obs.tolist() == [0, 0]
        assert [pool.step([0, 0]).obs.tolist() for _ in range(3)] == [[1, 1], [2, 2], [3, 3]]
        assert pool.call("fork") == [0, 0]
