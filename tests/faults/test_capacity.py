"""Full buffers, many descriptors, and pools that cannot fit."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import stepwell
from tests.support.envs import Counter, Echo, send_by_value
from tests.support.marks import needs_proc, needs_rlimit
from tests.support.processes import run_script
from tests.support.system import LINUX, WINDOWS

send_by_value(__name__)


class Bulky(Counter):
    def __init__(self, size, length=None):
        super().__init__(length)
        self.size = size

    def step(self, action):
        return *super().step(action)[:4], {"bulk": np.full(self.size, self.t % 256, np.uint8)}


def test_fifty_megabytes_of_info_while_the_caller_sends_as_much(backend):
    with stepwell.Pool(partial(Bulky, 50_000_000), 2, workers=1, backend=backend) as pool:
        pool.reset()
        pool.send([0], [0])
        pool.async_reset([1], options={"bulk": bytes(50_000_000)})
        bulk = pool.recv().infos[0]["bulk"]
    assert (bulk.size, bulk.min(), bulk.max()) == (50_000_000, 1, 1)


def test_thousands_of_unread_replies(backend):
    with stepwell.Pool(Counter, 2, workers=1, backend=backend) as pool:
        for _ in range(12_000):
            pool.async_reset()
        assert pool.recv().obs.tolist() == [0, 0]
        assert pool.get_attr("resets") == [12_000] * 2


@pytest.mark.slow
def test_infos_are_not_kept():
    with stepwell.Pool(partial(Bulky, 10_000, 10), 2, workers=1) as pool:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]

        def sizes_after(steps):
            for _ in range(steps):
                pool.step([0, 0])
            return np.array([process.memory_info().rss for process in processes])

        pool.reset()
        before = sizes_after(500)
        assert (sizes_after(3000) - before).max() < 10e6  # Keeping them would take 60 MB.


@pytest.fixture
def descriptor_limit():
    if WINDOWS:  # Its limit is fixed, at 8,192.
        yield lambda limit: None
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield lambda limit: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_descriptors_beyond_1024(backend, descriptor_limit):
    descriptor_limit(4096)
    held = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
    try:
        with stepwell.Pool(Counter, 2, workers=1, backend=backend) as pool:
            assert pool.reset().obs.tolist() == [0, 0]
    finally:
        for descriptor in held:
            os.close(descriptor)


@needs_rlimit
def test_the_soft_limit_on_descriptors_is_raised_and_the_hard_one_refuses(tmp_path):
    source = """
        import resource, pytest, stepwell
        from tests.support.envs import Counter

        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 256))
        with pytest.raises(stepwell.UsageError, match=r"need 716 file descriptors.*limit of 32"):
            stepwell.Pool(Counter, 100, workers=100)
        with stepwell.Pool(Counter, 40, workers=40, backend="thread") as pool:
            assert len(pool.reset()) == 40
    """
    result = run_script(tmp_path, source)
    assert result.returncode == 0, result.stderr


def test_observations_that_cannot_fit_are_refused():
    with pytest.raises(stepwell.UsageError, match=r"100,000 envs need 6,400.0 GB"):
        stepwell.Pool(lambda: Echo(spaces.MultiBinary(16_000_000)), 100_000, workers=1)


@pytest.mark.skipif(not (LINUX or WINDOWS), reason="the portable path cannot weigh an env")
def test_envs_that_cannot_fit_are_refused():
    class Heavy(Counter):
        def __init__(self):
            super().__init__()
            self.ballast = np.ones(50_000_000, np.uint8)

    with pytest.raises(stepwell.Error, match=r"each env takes \d\d MB, so 500,000 envs need"):
        stepwell.Pool(Heavy, 500_000, workers=1)


@needs_proc
def test_dev_shm_is_not_used():
    """So its size, 64 MB in a default container, does not matter."""
    with stepwell.Pool(Counter, 1) as pool:
        pool.reset()
        (maps,) = pool.call(lambda env: Path("/proc/self/maps").read_text())
    shared = [line for line in maps.splitlines() if " rw-s " in line]
    assert shared
    for line in shared:
        assert ("/memfd:stepwell" if LINUX else "/stepwell") in line
        assert line.endswith("(deleted)")
    assert "/dev/shm" not in maps
