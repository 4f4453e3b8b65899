"""A time limit fails one `async def` call, and spares the other envs of its worker."""

import subprocess
import sys
import time

import pytest
from gymnasium.wrappers import RecordEpisodeStatistics

import stepwell
from tests.parallel import awaiting_envs as envs
from tests.parallel.awaiting_envs import GO_ON, HANG, Obedient
from tests.support.processes import suspended, wait_until

WHERE = r"(?s:.*Where it waited.*await asyncio.Event)"


def check_late_calls_fail_alone(backend, wrappers):
    limits = {"step_timeout": 1, "call_timeout": 0.5}
    with stepwell.Pool(
        Obedient, 3, workers=1, backend=backend, wrappers=wrappers, **limits
    ) as pool:
        pool.reset()
        with pytest.raises(stepwell.EnvTimeout, match=r"\(step_timeout=1\)" + WHERE) as caught:
            pool.step([HANG, GO_ON, envs.SWALLOW])
        assert caught.value.ids == [0, 2]
        assert pool.recv().obs.tolist() == [1]

        with pytest.raises(stepwell.EnvTimeout, match=r"env 1 .*\(call_timeout=0.5\)" + WHERE):
            pool.call("grade", HANG, ids=[1])
        pool.reset([0, 2])
        assert pool.step([GO_ON] * 3).obs.tolist() == [1, 2, 1]


@pytest.mark.parametrize(
    "wrappers", [[], pytest.param([RecordEpisodeStatistics], marks=pytest.mark.slow)]
)
def test_a_late_step_or_call_fails_alone(wrappers):
    check_late_calls_fail_alone("process", wrappers)


@pytest.mark.slow
def test_a_late_reset_fails_alone():
    with stepwell.Pool(Obedient, 2, workers=1, reset_timeout=5) as pool:  # Building counts too.
        pool.reset()
        with pytest.raises(stepwell.EnvTimeout, match=r"env 0 .*\(reset_timeout=5\)" + WHERE):
            pool.reset([0], options={"do": HANG})
        assert pool.step([GO_ON], [1]).obs.tolist() == [1]


def test_a_restart_cuts_only_the_late_episode():
    with stepwell.Pool(envs.Plain, 2, workers=1, step_timeout=1, on_error="restart") as pool:
        pool.reset(seed=[0, 0])
        with pytest.warns(RuntimeWarning, match=r"env 1 timed out in step.*\nRestarting env 1\."):
            assert pool.step([GO_ON, HANG]).interrupted.tolist() == [False, True]


@pytest.mark.slow
def test_a_replay_tries_the_late_step_again_and_touches_no_other_env():
    with stepwell.Pool(Obedient, 2, workers=1, step_timeout=1, on_error="replay") as pool:
        pool.reset(seed=0)
        pool.step([GO_ON, GO_ON])
        with pytest.warns(RuntimeWarning, match="env 1 timed out in step"):
            batch = pool.step([GO_ON, HANG])
        assert (batch.interrupted.tolist(), batch.obs.tolist()) == ([False, True], [2, 0])


@pytest.mark.parametrize("action", [envs.IGNORE, pytest.param(envs.BLOCK, marks=pytest.mark.slow)])
def test_the_worker_is_killed_if_cancelling_does_not_help(action):
    with stepwell.Pool(Obedient, 2, workers=1, step_timeout=0.1, reset_timeout=60) as pool:
        pool.reset([1])
        pool.async_reset([0], options={"do": HANG})  # The older call, which is not to blame.
        with pytest.raises(stepwell.EnvTimeout, match=r"env 1 was in step.*killed"):
            pool.step([action], [1])


@pytest.mark.slow
def test_time_in_which_an_env_holds_the_event_loop_counts_for_it_alone():
    with stepwell.Pool(Obedient, 5, workers=1, step_timeout=1) as pool:
        pool.reset()
        assert pool.step([envs.BLOCK_BRIEFLY] * 5).obs.tolist() == [1] * 5
        with pytest.raises(stepwell.EnvTimeout, match="was cancelled"):
            pool.step([envs.BLOCK_IN_TURNS], [0])


@pytest.mark.slow
def test_a_call_with_no_limit_outlasts_a_step_that_ends_meanwhile():
    """The status must go on showing the call, or the worker would seem to be frozen."""

    async def linger(env):
        await envs.asyncio.sleep(2.5)
        return env.t

    with stepwell.Pool(Obedient, 2, workers=1, step_timeout=1) as pool:
        pool.reset()
        pool.send([envs.BLOCK_BRIEFLY], [0])
        assert pool.call(linger, ids=[1]) == [0]


JOB = """
import pathlib, sys, stepwell
from tests.parallel.awaiting_envs import Patient
kwargs = {"folder": pathlib.Path(sys.argv[1])}
with stepwell.Pool(Patient, 1, env_kwargs=kwargs, step_timeout=3) as pool:
    pool.reset()
    assert pool.step([0]).obs.tolist() == [1]
"""


@pytest.mark.slow
def test_time_in_which_the_job_was_suspended_does_not_count(tmp_path):
    with subprocess.Popen([sys.executable, "-c", JOB, tmp_path]) as job:
        wait_until((tmp_path / "begun").exists)
        with suspended(job.pid):
            time.sleep(4.5)
            (tmp_path / "go").touch()
    assert job.returncode == 0
