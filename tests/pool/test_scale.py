"""With many workers, each costs no more than with few."""

import math
import os
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwell._system import machine
from stepwell._transport.inbox import Inbox
from stepwell._transport.messages import Assignment
from tests.support import scale
from tests.support.marks import windows_lacks
from tests.support.system import WINDOWS

many = pytest.mark.parametrize("workers", [2, 20, 256])


@many
def test_a_small_request_wakes_only_the_threads_that_get_rows(workers):
    assert scale.threads_woken(workers, rows=2) <= 1


@many
def test_a_report_reads_few_counts_and_only_the_last_one_rings(workers):
    rings, reads, last_rings = scale.lockstep(workers)
    assert (rings, last_rings) == (1, True)
    assert reads / workers <= 3 + math.log2(workers)


@many
def test_few_workers_write_one_cache_line(workers):
    assert scale.shared_alarm_lines(workers) == 0
    assert scale.most_writers(workers) <= 8


@pytest.mark.skipif(
    sys.platform != "linux" or not os.path.exists("/proc/thread-self/io"),
    reason="only Linux counts writes",
)
@pytest.mark.parametrize("workers", [2, 40])
def test_a_sleeping_worker_costs_the_caller_one_write(workers):
    assert scale.writes_to_wake(workers) == workers


owed_rows = st.lists(st.integers(0, 2), min_size=6, max_size=6).filter(any)


@given(st.lists(owed_rows, min_size=1, max_size=3), st.permutations([*range(6)] * 2))
def test_quotas_hold_back_no_ring_that_any_waiter_needs(waits, reports):
    alarm = scale.new_alarm(6)
    for owed in waits:
        assert alarm.set(sum(owed), np.array(owed))
    for worker in reports:
        if alarm.count(worker, 1):
            return
        assert not any(np.greater_equal(alarm.counts, owed).all() for owed in waits)


@pytest.mark.parametrize(
    ("cores", "quota", "stays_awake"),
    [(16, None, True), (15, None, False)]
    + [
        pytest.param(*case, marks=windows_lacks("cgroups"))
        for case in [(16, 16, True), (64, 16, False), (64, 17, True)]
    ],
)
def test_a_worker_waits_awake_only_with_a_core_of_its_own(cores, quota, stays_awake, monkeypatch):
    """It has one of 20 envs on 16 workers."""
    if WINDOWS:
        monkeypatch.setattr(machine, "usable_cores", lambda: cores)
    else:
        monkeypatch.setattr(machine, "LINUX", True)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores), raising=False)
        monkeypatch.setattr(machine, "_cpu_quota", lambda: quota or math.inf)
    inbox = Inbox(0, memoryview(b""))
    inbox.note_assignment(Assignment(print, range(19, 20), 20, None, {}, (15, 16), ()))
    assert bool(inbox.awake_seconds) == stays_awake
