"""Several threads on one pool."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import stepwell
from tests.support.envs import Counter, Gate, Scripted
from tests.support.processes import wait_until


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as executor:
        yield executor


def test_threads_on_different_envs_get_their_own_rows(concurrent_backend, threads):
    def play(i):
        view = pool.view([i])
        view.reset()
        for t in range(1, 201):
            if t % 2:
                batch = pool.step([0], [i])
            else:
                view.send([0])
                batch = view.recv()
            assert (batch.obs.tolist(), batch.rewards.tolist()) == ([t], [i])

    with stepwell.Pool(Counter, 8, workers=3, backend=concurrent_backend) as pool:
        pool.set_attr("gain", range(8))
        list(threads.map(play, range(8)))


@pytest.fixture
def gated(concurrent_backend, tmp_path):
    """A pool whose env 0 stops in its first step, and the gate at which it stops."""
    gate = Gate(tmp_path)
    envs = [partial(Scripted, gate), Counter]
    with stepwell.Pool(envs, workers=2, backend=concurrent_backend) as pool:
        pool.reset()
        yield pool, gate
        gate.open()


def test_a_waiting_thread_holds_up_nobody(gated, threads):
    pool, gate = gated
    waiting = threads.submit(pool.step, [0], [0])
    gate.wait_until_reached()
    with pytest.raises(stepwell.UsageError, match="busy"):
        pool.step([0], [0])
    with pytest.raises(stepwell.UsageError, match="nothing is in flight"):
        pool.recv()
    assert pool.step([0], [1]).obs.tolist() == [1]
    gate.open()
    assert waiting.result().ids.tolist() == [0]


def test_a_reset_tells_the_thread_that_waited(gated, threads):
    pool, gate = gated
    waiting = threads.submit(pool.step, [0, 0])
    gate.wait_until_reached()
    pool.async_reset([0])
    with pytest.raises(stepwell.UsageError, match="another thread reset env 0"):
        waiting.result()
    gate.open()
    assert pool.recv().obs.tolist() == [0, 1]


def test_close_wakes_every_waiter_and_only_one_may_receive(gated, threads):
    pool, gate = gated
    pool.send([0], [0])
    waiters = [threads.submit(call) for call in (pool.recv, pool.recv, pool.render)]
    wait_until(lambda: any(waiter.done() for waiter in waiters))
    (second,) = [waiter for waiter in waiters if waiter.done()]
    assert "recv() already" in str(second.exception())
    closing = threads.submit(pool.close)
    for waiter in set(waiters) - {second}:
        assert type(waiter.exception()) is stepwell.Closed
    gate.open()
    closing.result()


def test_the_pool_outlives_the_thread_that_made_it(concurrent_backend):
    with ThreadPoolExecutor(1) as maker:
        options = {"workers": 1, "backend": concurrent_backend}
        pool = maker.submit(stepwell.Pool, Counter, 2, **options).result()
    with pool:
        pool.reset()
        assert pool.step([0, 0]).obs.tolist() == [1, 1]
