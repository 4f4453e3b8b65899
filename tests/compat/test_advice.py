"""An error says how to go on in the calls of the interface that raised it."""

from functools import partial

import pytest

import stepwell
from stepwell.compat import envpool, gym
from stepwell.compat.gymnasium import VectorEnv
from tests.agents.games import Pair
from tests.support.envs import Counter, Scripted, kill_own_process, throw
from tests.support.marks import slow_if


def report_of(call, *args, **kwargs):
    with pytest.raises((KeyError, stepwell.EnvError)) as caught:
        call(*args, **kwargs)
    report = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert "async_reset" not in report
    return report


@pytest.mark.parametrize(("script", "backend"), [(throw, "inline"), (kill_own_process, "process")])
@pytest.mark.parametrize(
    ("adapt", "action"), [(VectorEnv, [0]), (gym.Env, 0), (lambda pool: pool.env(0), 0)]
)
@slow_if(lambda case: case.backend == "process" and case.adapt is not VectorEnv)
def test_an_adapter_advises_a_reset(adapt, action, script, backend, tmp_path):
    with stepwell.Pool([partial(Scripted, script, once=tmp_path / "f")], backend=backend) as pool:
        env = adapt(pool)
        env.reset()
        assert "Call reset() to go on" in report_of(env.step, action)
        env.reset()
        assert env.step(action)[0] == 1


def test_an_adapter_on_a_seat_advises_a_reset():
    with stepwell.MultiAgentPool(partial(Pair, fault="throw", at=1), 1, backend="inline") as pool:
        envs = VectorEnv(pool.seat("a"))
        envs.reset()
        assert "Call reset() to go on" in report_of(envs.step, [4, 4])
        envs.reset()
        assert envs.step([1, 1])[0].tolist() == [[1, 2]] * 2


def test_envpools_advice_is_its_next_action():
    with stepwell.Pool([Counter, partial(Scripted, throw)], backend="inline") as pool:
        envs = envpool.make_gymnasium(pool)
        envs.reset()
        assert "The next action resets env 1, and recv()" in report_of(envs.step, [0, 0])
        assert envs.recv()[0].tolist() == [1]
        assert envs.step([0, 0])[0].tolist() == [2, 0]


def test_only_the_pools_own_calls_advise_an_async_reset():
    with stepwell.Pool([partial(Scripted, throw)], backend="inline") as pool:
        report_of(stepwell.evaluate, pool, episodes=1)
        report_of(next, stepwell.rollouts(pool, lambda batch: [0], steps=1))
        pool.reset()
        with pytest.raises(stepwell.EnvError, match=r"async_reset\(error.ids\), then recv"):
            pool.step([0])
