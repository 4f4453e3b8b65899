"""Looking at a worker's stack never disturbs its env."""

import ctypes
import re
import sys
import threading
import warnings
from functools import partial

import pytest

import stepwell
from tests.support.envs import Scripted
from tests.support.system import crash, hold_the_gil, sleep_in_c, stop


def poll_in_c(library, milliseconds):
    if sleep_in_c(milliseconds, library):
        raise InterruptedError


def recurse(depth):
    return depth and recurse(depth - 1)


def wait_beside_busy_threads(env):
    def churn():
        while not done.is_set():
            recurse(100)

    done = threading.Event()
    sys.setswitchinterval(1e-3)
    for _ in range(2):
        threading.Thread(target=churn).start()
    while not env.enough.exists():
        poll_in_c(ctypes.CDLL, 100)
    done.set()
    poll_in_c(ctypes.PyDLL, 300)  # With the GIL.


def test_warnings_show_the_stack_and_break_no_system_call(killable_backend, tmp_path):
    def on_warning(message, *rest):
        if re.search("(?s)in poll_in_c.*in churn", str(message)):
            (tmp_path / "enough").touch()

    env = partial(Scripted, wait_beside_busy_threads, nth="every")
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = on_warning
        with stepwell.Pool(env, 1, stall_after=0.01, backend=killable_backend) as pool:
            pool.set_attr("enough", [tmp_path / "enough"])
            pool.reset()
            assert [pool.step([0]).obs[0] for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("library", [ctypes.CDLL, ctypes.PyDLL])
def test_a_timeout_has_the_stack_and_is_not_turned_into_a_row(killable_backend, library):
    def wait(env):
        sleep_in_c(-1, library)  # A signal would make the step return.

    envs = partial(Scripted, wait)
    with stepwell.Pool(envs, 1, step_timeout=0.3, backend=killable_backend) as pool:
        pool.reset()
        with pytest.raises(stepwell.EnvTimeout, match=r"(?s)stood.* in wait"):
            pool.step([0])
        assert len(pool.recv(timeout=0)) == 0


def test_a_timeout_has_the_stack_of_a_worker_that_is_stopped(killable_backend):
    def stand_still(env):
        stop()
        threading.Event().wait()

    envs = partial(Scripted, stand_still)
    with stepwell.Pool(envs, 1, step_timeout=0.3, backend=killable_backend) as pool:
        pool.reset()
        with pytest.raises(stepwell.EnvTimeout, match=r"(?s)stood.* in stand_still"):
            pool.step([0])


def at_depth(depth, function):
    return at_depth(depth - 1, function) if depth else function()


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        (crash, stepwell.WorkerDied),
        (hold_the_gil, stepwell.EnvTimeout),
    ],
)
def test_deep_stacks_of_many_threads_do_not_hold_up_a_death(killable_backend, ending, kind):
    def end_among_threads(env):
        all_there = threading.Barrier(31)

        def stand():
            all_there.wait()
            threading.Event().wait()

        for _ in range(30):
            threading.Thread(target=at_depth, args=(90, stand), daemon=True).start()
        all_there.wait()
        at_depth(90, ending)

    limit = 2 if kind is stepwell.EnvTimeout else None
    env = partial(Scripted, end_among_threads)
    with stepwell.Pool(env, 1, step_timeout=limit, backend=killable_backend) as pool:
        pool.reset()
        with pytest.raises(kind, match=r"(?si)thread 0x.* in end_among_threads") as raised:
            pool.step([0])
    assert str(raised.value).count(" in stand") == 8
