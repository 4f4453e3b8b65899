"""The time limits of `async def` envs, on Ray's actors."""

import pytest

import stepwell
from tests.parallel.awaiting_envs import IGNORE, Obedient
from tests.parallel.test_async_limits import check_late_calls_fail_alone


def test_a_late_step_or_call_fails_alone():
    check_late_calls_fail_alone("ray", [])


def test_the_worker_is_killed_if_a_call_ignores_its_cancellation():
    with stepwell.Pool(Obedient, 1, backend="ray", step_timeout=0.1) as pool:
        pool.reset()
        with pytest.raises(stepwell.EnvTimeout, match="was killed"):
            pool.step([IGNORE])
