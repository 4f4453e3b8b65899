"""However the pool or its program ends, nothing is left. Ctrl-C and forks leave it working."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

import stepwell
from stepwell._pool import deadlines
from tests.support import inside
from tests.support.envs import (
    Counter,
    Gate,
    Scripted,
    freeze,
    kill_own_process,
    start_children,
    throw,
)
from tests.support.marks import needs_fork
from tests.support.processes import assert_ended, press_ctrl_c, run_script, started_script
from tests.support.system import (
    INTERRUPTED_CODE,
    KILLED_CODE,
    WINDOWS,
    descriptors,
    interrupt,
    kill,
)


def holdings():
    """Elsewhere than on Linux, a mapping shows only by the descriptor that Python keeps for it."""
    maps = Path("/proc/self/maps").read_text() if sys.platform == "linux" else ""
    return descriptors(), [line for line in maps.splitlines() if " rw-s " in line]


@pytest.mark.parametrize("moment", ["init", "step", "never"])
def test_no_descriptor_or_mapping_is_left(backend, moment):
    gc.collect()  # What earlier tests have dropped must not be released during this one.
    before, kept = holdings(), []
    try:
        with stepwell.Pool([Counter, partial(Scripted, throw, moment)], backend=backend) as pool:
            kept += [pool, pool.reset()]
            pool.step([0, 0])
    except stepwell.EnvError as error:
        kept.append(error)
    assert kept
    assert holdings() == before


@pytest.mark.filterwarnings("error::stepwell.StallWarning")
def test_an_exception_that_left_a_wait_keeps_no_mapping(tmp_path):
    gc.collect()
    before, gate = holdings(), Gate(tmp_path)
    with stepwell.Pool(partial(Scripted, gate), 1) as pool:
        pool.reset()
        inside.set_stall_after(pool, 0.01)
        with pytest.raises(stepwell.StallWarning) as kept:
            pool.step([0])
        gate.open()
    assert kept.tb
    assert holdings() == before


@pytest.mark.parametrize("dies", [False, True])
def test_an_envs_children_end_with_its_worker(killable_backend, dies):
    with stepwell.Pool(Counter, 1, backend=killable_backend) as pool:
        (children,) = pool.call(start_children)
        if dies:
            with pytest.raises(stepwell.WorkerDied):
                pool.call(kill_own_process)
            assert_ended(children)
    assert_ended(children)


def test_an_env_can_start_a_multiprocessing_pool(killable_backend):
    def work(env):
        with multiprocessing.Pool(2) as workers:
            return workers.map(abs, [-1, -2])

    with stepwell.Pool(Counter, 1, backend=killable_backend) as pool:
        assert pool.call(work) == [[1, 2]]


def test_close_gives_up_on_an_env_that_does_not_close(killable_backend, monkeypatch):
    monkeypatch.setattr(deadlines, "CLOSE_GRACE", 0.3)
    pool = stepwell.Pool(partial(Scripted, freeze, "close"), 1, backend=killable_backend)
    with pytest.warns(RuntimeWarning, match="gave up on env 0's close"):
        pool.close()


def test_an_error_in_close_is_a_warning(backend):
    pool = stepwell.Pool(partial(Scripted, throw, "close"), 2, workers=1, backend=backend)
    with pytest.warns(RuntimeWarning, match=r"(?s)failed in close.*KeyError") as warned:
        pool.close()
    assert len(warned) == 2


PROGRAM = """
    import sys, pathlib, stepwell
    from functools import partial
    from tests.support.envs import Gate, Scripted, freeze, start_children

    def stick(env):
        pathlib.Path("stuck.reached").touch()
        freeze(env)

    closes = partial(Scripted, lambda env: pathlib.Path("closed").touch(), "close")
    pool = stepwell.Pool([closes, partial(Scripted, stick)], workers=2)
    pool.reset()
    pool.call(start_children, ids=[1])
    print("ready", flush=True)
    exec(input())
"""


def kill_job(pid):
    kill(pid) if WINDOWS else os.killpg(pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("ending", "end", "code", "complaint"),
    [
        ("pass", None, 0, ""),
        ("1 / 0", None, 1, "ZeroDivisionError"),
        ("input()", kill_job, KILLED_CODE, ""),
        ("pool.step([0, 0])", kill_job, KILLED_CODE, ""),
        ("pool.step([0, 0])", press_ctrl_c, INTERRUPTED_CODE, "KeyboardInterrupt"),
    ],
)
def test_a_program_ends_without_close(tmp_path, ending, end, code, complaint):
    with started_script(tmp_path, PROGRAM, stdin=subprocess.PIPE) as program:
        assert program.stdout.readline() == "ready\n"
        family = psutil.Process(program.pid).children(recursive=True)
        print(ending, file=program.stdin, flush=True)
        if "step" in ending:
            Gate(tmp_path, "stuck").wait_until_reached()
        if end:
            end(program.pid)
        assert program.wait(30) == code
        assert_ended(family)
        stderr = program.stderr.read()
    assert complaint in stderr
    assert "stepwell/_engines" not in stderr
    assert bool(stderr) == bool(complaint)
    assert (tmp_path / "closed").exists() == (end is not kill_job)


def test_ctrl_c_in_a_step_keeps_its_rows(concurrent_backend, tmp_path):
    gate, caller = Gate(tmp_path), os.getpid()

    def press_and_wait(env):
        interrupt(caller)
        gate(env)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with stepwell.Pool(
            [Counter, partial(Scripted, press_and_wait)], backend=concurrent_backend
        ) as p:
            p.reset()
            with pytest.raises(KeyboardInterrupt):
                p.step([0, 0])
            gate.open()
            assert p.recv().obs.tolist() == [1, 1]
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("where", ["process", "thread", "inline"])
def test_ctrl_c_at_any_instant_leaves_a_working_pool(tmp_path, where):
    result = run_script(
        tmp_path,
        """
        import random, signal, sys, warnings, stepwell
        from tests.support.envs import Counter
        from tests.support.system import ALARM, set_alarm

        warnings.simplefilter("ignore")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(ALARM, lambda *_: signal.raise_signal(signal.SIGINT))
        random.seed(0)
        with stepwell.Pool(Counter, 4, workers=2, backend=sys.argv[1]) as pool:
            for _ in range(300):
                assert pool.reset().obs.tolist() == [0] * 4
                try:
                    set_alarm(random.uniform(1e-5, 1e-3))
                    for t in range(1, 10**9, 2):
                        assert pool.step([0] * 4).obs.tolist() == [t] * 4
                        pool.send([0] * 4)
                        assert pool.recv().obs.tolist() == [t + 1] * 4
                except KeyboardInterrupt:
                    pass
        """,
        where,
    )
    assert (result.returncode, result.stderr) == (0, "")


@needs_fork
def test_a_forked_child_cannot_use_or_harm_the_pool(tmp_path):
    result = run_script(
        tmp_path,
        """
        import os, sys, stepwell
        from tests.support.envs import Counter

        pool = stepwell.Pool(Counter, 2, workers=1)
        pool.reset()
        if os.fork() == 0:
            try:
                pool.step([0, 0])
            except stepwell.UsageError as error:
                print("forked" in str(error))
            pool.close()
            sys.exit()
        os.wait()
        print(pool.step([0, 0]).obs)
        """,
    )
    assert (result.returncode, result.stdout) == (0, "True\n[1 1]\n")
