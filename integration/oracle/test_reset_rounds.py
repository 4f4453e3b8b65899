"""Resets while steps are in flight, for longer than the light suite has time for."""

import gc

import psutil
import pytest

import stepwell
from tests.pool.test_requests import play_rounds
from tests.support.envs import Counter


@pytest.mark.timeout(600)
def test_many_rounds_of_resets_leave_nothing_behind():
    with stepwell.Pool(Counter, 4, workers=1) as pool:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        play_rounds(pool, 1000, 1)
        gc.collect()
        before = [process.memory_info().rss for process in processes]
        play_rounds(pool, 100_000, 1)
        for process, size in zip(processes, before, strict=True):
            assert process.memory_info().rss - size < 1e6
