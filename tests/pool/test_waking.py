"""The caller is woken when its rows are there: not once per worker, and never too late."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepwell
from stepwell._transport.alarm import OFF, Alarm, alarm_bytes
from tests.support import inside
from tests.support.envs import Counter, Gate, Scripted, send_by_value
from tests.support.processes import wait_until

send_by_value(__name__)

WORKERS = 3
counts = st.tuples(st.just("count"), st.integers(0, WORKERS - 1), st.integers(1, 4))
waits = st.tuples(st.just("wait"), st.just(0), st.integers(0, 9))


@given(st.lists(counts | waits))
def test_the_alarm_rings_exactly_when_the_first_waiter_has_its_rows(moves):
    alarm = Alarm(memoryview(bytearray(alarm_bytes(WORKERS))).cast("q"), WORKERS)
    total, wanted = 0, [0]  # A new alarm rings at the first report.
    for move, worker, rows in moves:
        if move == "wait":
            assert alarm.set(total + rows) == (rows > 0)
            wanted.append(total + rows)
        else:
            total += rows
            rings = any(target <= total for target in wanted)
            assert alarm.count(worker, rows) == rings
            wanted = [] if rings else wanted
        assert sum(alarm.counts) == total


@pytest.mark.parametrize("count", [32, 64, 128])
@pytest.mark.slow
def test_an_answer_that_comes_during_a_look_does_not_pass_for_all(count):
    actions = np.zeros(count, int)
    with stepwell.Pool(Counter, count, workers=1) as pool:
        pool.reset()
        for t in range(1, 3000):
            pool.send(actions)
            seen = []
            while len(seen) < count:
                seen += pool.recv(timeout=0).obs.tolist()
            assert seen == [t] * count


def test_a_lockstep_call_is_woken_only_by_the_last_worker(no_patrol, tmp_path):
    gates = [Gate(tmp_path, f"gate {i}") for i in range(WORKERS)]
    envs = [partial(Scripted, gate) for gate in gates]
    with (
        stepwell.Pool(envs, workers=WORKERS) as pool,
        ThreadPoolExecutor() as threads,
    ):
        alarm = inside.alarm(pool)
        pool.reset()
        pool.get_attr("t")  # Its replies come after any ring of the reset.
        alarm.setting[0] = OFF  # Whatever the call above has left.
        stepping = threads.submit(pool.step, [0] * WORKERS)
        for done, gate in enumerate(gates):
            wait_until(lambda done=done: sum(alarm.counts) == WORKERS + done)
            wait_until(lambda: alarm.setting[0] != OFF)
            assert alarm.setting[0] == 2 * WORKERS  # A worker that rings turns it off.
            gate.open()
        assert stepping.result().obs.tolist() == [1] * WORKERS
        assert alarm.setting[0] == OFF


@pytest.mark.parametrize("callers", [1, 3])
def test_no_ring_is_missed(concurrent_backend, callers, request):
    workers = 7 if concurrent_backend == "thread" else WORKERS  # Seven are enough for quotas.

    def play(first):
        view, random = pool.view(range(first, 12, callers)), np.random.default_rng(first)
        view.reset()
        for _ in range(400):
            view.step([0] * view.num_envs)
            view.send([0] * view.num_envs)
            ids = view.recv(int(random.integers(1, view.num_envs + 1))).ids
            view.async_reset(ids)
            assert len(view.recv()) == view.num_envs

    with (
        ThreadPoolExecutor() as threads,
        stepwell.Pool(Counter, 12, workers=workers, backend=concurrent_backend) as pool,
    ):
        request.getfixturevalue("no_patrol")  # Only now: Ray's actors need it to start.
        list(threads.map(play, range(callers)))


class Wordy(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"text": "x" * 20_000}


@pytest.mark.parametrize("name", ["process", "thread"])
def test_a_row_that_comes_as_a_message_keeps_its_place_in_the_queue(name, no_patrol):
    with stepwell.Pool([Wordy, Counter], workers=1, backend=name) as pool:
        pool.reset()
        pool.send([0, 0])
        wait_until(lambda: not inside.ledger(pool).unanswered(slice(1, 2)).any())
        assert pool.recv(1).ids.tolist() == [0]
