"""Counts costs that grow with the number of workers, with no need for so many cores."""

import collections
import ctypes
import io
import os
import random
import time
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import numpy as np

import stepwell
from stepwell import _system
from stepwell._backends.process_link import ProcessLink
from stepwell._engines.compiled.threads import Threads, _Job
from stepwell._transport.alarm import OFF, Alarm, alarm_bytes
from stepwell._transport.messages import Work
from tests.support import inside
from tests.support.envs import Counter

LINE = 64


def threads_woken(count, rows=2):
    threads, job = Threads(count), _Job(lambda *claim: None)
    time.sleep(0.05)  # They fall asleep. One that has not needs no waking, which only counts less.
    threads.run(ctypes.cast(job, ctypes.c_void_p).value, 0, rows, 1)
    woken = threads.wake_ups()
    threads.close()
    return woken


class Reports(NamedTuple):
    rings: int
    reads: int
    last_rings: bool


class _Counted:
    """Stands in for the alarm's counts, and counts the reads of other workers' cells."""

    def __init__(self, cells):
        self.cells, self.reads = cells, 0

    def __getitem__(self, worker):
        self.reads += 1
        return self.cells[worker]

    def __setitem__(self, worker, count):
        self.reads -= 1
        self.cells[worker] = count

    def __iter__(self):
        self.reads += len(self.cells)
        return iter(self.cells)


def new_alarm(workers):
    alarm = Alarm(memoryview(bytearray(alarm_bytes(workers))).cast("q"), workers)
    alarm.setting[0] = OFF
    return alarm


def lockstep(workers):
    """The caller sleeps until each worker has answered a row, which they do in a random order."""
    alarm = new_alarm(workers)
    alarm.set(workers, np.ones(workers, np.int64))
    alarm.counts = counted = _Counted(alarm.counts)
    rings = [alarm.count(worker, 1) for worker in random.Random(0).sample(range(workers), workers)]
    return Reports(sum(rings), counted.reads, rings[-1])


def _writers_by_line(array, rows_each):
    writers, start = collections.defaultdict(set), array.ctypes.data
    for row in range(len(array)):
        first = start + row * array.strides[0]
        for line in range(first // LINE, (first + array[row].nbytes - 1) // LINE + 1):
            writers[line].add(row // rows_each)
    return [len(each) for each in writers.values()]


def shared_alarm_lines(workers):
    return sum(n > 1 for n in _writers_by_line(np.asarray(new_alarm(workers).counts), 1))


def most_writers(workers, envs_each=1):
    """Of the columns that every step writes. The C writes flags and sizes only as they change."""
    with stepwell.Pool(Counter, workers * envs_each, backend="inline") as pool:
        board = inside.driver(pool).board
        columns = *board.now.arrays, board.rewards, board.step_seconds, board.answered
        return max(max(_writers_by_line(column, envs_each)) for column in columns)


def writes_to_wake(workers):
    """The system calls of one `send` to sleeping workers, whose processes are left unstarted."""

    def unstarted(descriptors):
        pipes.append(stack.enter_context(io.FileIO(os.dup(descriptors[0]))))
        return mock.Mock()

    def writes_so_far():
        with open("/proc/thread-self/io") as file:
            return int(dict(line.split(": ") for line in file)["syscw"])

    _system.pipes.allow_descriptors(7 * workers)
    with ExitStack() as stack:
        pool = stack.enter_context(
            stepwell.Pool(Counter, workers, workers=workers, backend="inline")
        )
        pool.reset()
        pipes, links = [], inside.links(pool)
        stack.callback(links.__setitem__, slice(None), links[:])
        for worker in range(workers):
            links[worker] = ProcessLink(unstarted, inside.driver(pool).supervisor.backend.shared)
            stack.callback(links[worker].close)
        before = writes_so_far()
        pool.send(np.zeros(workers, int))
        writes = writes_so_far() - before
        # Each has its size before it.
        (work,) = {Work.unpack(pipe.read(4096)[8:])[:4] for pipe in pipes}
        assert work[0] == inside.ledger(pool).tickets[0]
    return writes
