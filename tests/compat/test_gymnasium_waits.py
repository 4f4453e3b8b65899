"""The Gymnasium adapter's async pairs, their timeouts, and envs that fail."""

import multiprocessing
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError, ResetNeeded

import stepwell
from stepwell.compat.gymnasium import VectorEnv
from tests.support.adapters import Fragile, Gated
from tests.support.envs import Counter, send_by_value

send_by_value(__name__)

STARTS = {"reset": (), "step": ([0, 0],), "call": ("pass_gate",)}


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


@pytest.fixture
def envs(gate):
    """Env 0 waits at the gate, and env 1 does not."""
    env_fns = [partial(Gated, gate, 1), partial(Gated, gate.with_name("open"), 1)]
    with closing(
        VectorEnv(env_fns, autoreset_mode="SameStep", backend="thread", workers=2)
    ) as envs:
        envs.reset()
        yield envs


@pytest.mark.parametrize("call", STARTS)
def test_one_call_is_pending_at_a_time(envs, call):
    with pytest.raises(NoAsyncCallError):
        getattr(envs, f"{call}_wait")()
    getattr(envs, f"{call}_async")(*STARTS[call])
    for other, arguments in STARTS.items():
        with pytest.raises(AlreadyPendingCallError, match=f"Call {call}_wait") as refusal:
            getattr(envs, f"{other}_async")(*arguments)
        assert refusal.value.name == call
        if other != call:
            with pytest.raises(NoAsyncCallError):
                getattr(envs, f"{other}_wait")()
    getattr(envs, f"{call}_wait")()
    assert envs.step([0, 0])[1].tolist() == [1, 1]


def time_out(envs, gate, call):
    gate.touch()
    getattr(envs, f"{call}_async")(*STARTS[call])
    with pytest.raises(multiprocessing.TimeoutError, match="Wait again"):
        getattr(envs, f"{call}_wait")(0.05)
    gate.unlink()


def test_a_wait_that_timed_out_can_be_taken_up_again(envs, gate):
    time_out(envs, gate, "step")
    obs, rewards, terminated, truncated, info = envs.step_wait()
    assert (obs.tolist(), rewards.tolist()) == ([0, 0], [1, 1])
    assert (terminated.tolist(), truncated.tolist()) == ([True, True], [False, False])
    assert info["final_obs"].tolist() == info["final_info"]["t"].tolist() == [1, 1]
    time_out(envs, gate, "reset")
    assert envs.reset_wait()[1]["_t"].tolist() == [True, True]
    time_out(envs, gate, "call")
    assert envs.call_wait() == ("through", "through")


@pytest.mark.parametrize("call", STARTS)
def test_a_reset_replaces_a_call_that_timed_out(envs, gate, call):
    time_out(envs, gate, call)
    assert envs.reset()[1].keys() == {"t", "_t"}
    assert envs.step([0, 0])[1].tolist() == [1, 1]


def test_close_ends_an_env_that_is_stuck(gate):
    envs = VectorEnv([partial(Gated, gate)])
    gate.touch()
    envs.reset_async()
    envs.close(timeout=0, terminate=True)
    assert envs.closed


@pytest.mark.parametrize(
    ("error", "kind"), [(KeyError("no such tile"), KeyError), (None, stepwell.WorkerDied)]
)
def test_an_envs_exception_keeps_its_type_and_a_reset_goes_on(error, kind):
    with closing(VectorEnv([Counter, partial(Fragile, error)], workers=1)) as envs:
        envs.reset()
        with pytest.raises(kind, match="env 1"):
            envs.step([1, 1])
        with pytest.raises(ResetNeeded, match="failed"):
            envs.step([0, 0])
        with pytest.raises(ResetNeeded, match="Leave reset_mask out"):
            envs.reset(options={"reset_mask": np.array([False, True])})
        envs.reset()
        assert envs.step([0, 0])[0].tolist() == [1, 1]


def test_an_exception_without_a_message_is_given_one():
    with closing(VectorEnv([partial(Fragile, ValueError())], backend="thread")) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="In the worker") as raised:
            envs.step([1])
    assert "env 0 failed" in raised.value.args[0]


def test_a_factorys_exception_keeps_its_type():
    with pytest.raises(ZeroDivisionError, match="env 1"):
        VectorEnv([Counter, lambda: 1 / 0], backend="thread")


@pytest.mark.parametrize(("mode", "after"), [("NextStep", 0), ("SameStep", 1)])
def test_with_restarts_a_failure_is_a_truncation(mode, after):
    env_fns = [Counter, partial(Fragile, ValueError("broken"))]
    envs = VectorEnv(env_fns, autoreset_mode=mode, on_error="restart", backend="thread")
    with closing(envs):
        envs.reset()
        with pytest.warns(RuntimeWarning, match="broken"):
            assert envs.step([1, 1])[3].tolist() == [False, True]
        assert envs.step([0, 0])[0].tolist() == [2, after]


class FailsSecondReset(Counter):
    """Ends at every step. Until it is built again, it fails as `Fragile` does when it is reset."""

    def __init__(self, error):
        super().__init__(1)
        self.fragile = Fragile(error)

    def reset(self, **arguments):
        if self.resets:
            self.fragile.step(1)
        return super().reset(**arguments)


@pytest.mark.parametrize("error", [ValueError("broken"), None])
def test_a_next_step_reset_that_fails_is_tried_again_as_a_reset(error):
    with closing(VectorEnv([partial(FailsSecondReset, error)], on_error="restart")) as envs:
        envs.reset()
        envs.step([0])
        with pytest.warns(RuntimeWarning, match="Restarting env 0"):
            *arrays, _ = envs.step([0])
        assert [array.item() for array in arrays] == [0, 0, False, False]
        assert envs.step([0])[2].item()
