"""OpenMP pins the thread that imports torch, which must not confine a pool."""

import os

import pytest

from stepwell._system import machine
from stepwell._system.posix import LINUX
from tests.support.processes import run_script


@pytest.mark.skipif(
    not LINUX or machine.usable_cores() < 2, reason="needs two cores to be pinned to one"
)
def test_workers_have_the_jobs_cores(tmp_path):
    source = """
        import os
        os.environ["OMP_PROC_BIND"] = "close"
        import torch, stepwell
        from stepwell._system import machine

        def cores(env):
            import torch
            return len(os.sched_getaffinity(0))

        for backend in ("process", "thread"):
            with stepwell.Pool("CartPole-v1", 1, backend=backend) as pool:
                print(*pool.call(cores))
        print(machine.usable_cores(), cores(None))
    """
    count = len(os.sched_getaffinity(0))
    assert run_script(tmp_path, source).stdout == f"{count}\n{count}\n{machine.usable_cores()} 1\n"
