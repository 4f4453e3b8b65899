"""A program's own signal handler uses the pool that the program is waiting for."""

import signal
import threading
from functools import partial

import pytest

import stepwell
from stepwell._pool.wait_loop import WaitLoop
from stepwell._pool.waiting import Waiters
from stepwell._system import pipes
from tests.support.envs import Counter, Gate, Scripted
from tests.support.system import USER_SIGNAL, WINDOWS

# Where a handler finds a thread that sleeps: with the C, and on the general path.
SLEEPING = {each.__code__ for each in (WaitLoop.run, Waiters._listen, pipes.poll)}


@pytest.fixture
def on_signal():
    earlier = signal.getsignal(USER_SIGNAL)
    yield partial(signal.signal, USER_SIGNAL)
    signal.signal(USER_SIGNAL, earlier)


def test_a_handler_can_call_the_envs_during_a_wait(concurrent_backend, tmp_path, on_signal):
    gate, saved, main = Gate(tmp_path), [], threading.get_ident()

    def save(number, frame):
        if not saved and frame.f_code in SLEEPING:
            saved.append("begun")
            gate.open()
            saved.append(pool.get_attr("t"))

    def signal_until_saved():
        gate.wait_until_reached()
        while not stepped.wait(0.01):
            signal.raise_signal(USER_SIGNAL) if WINDOWS else signal.pthread_kill(main, USER_SIGNAL)

    on_signal(save)
    stepped, sender = threading.Event(), threading.Thread(target=signal_until_saved)
    envs = [Counter, partial(Scripted, gate)]
    with stepwell.Pool(envs, backend=concurrent_backend) as pool:
        pool.reset()
        sender.start()
        try:
            assert pool.step([0, 0]).obs.tolist() == [1, 1]
        finally:
            stepped.set()
            sender.join()
    assert saved == ["begun", [1, 1]]


@pytest.mark.parametrize("call", [lambda pool: pool.get_attr("t"), lambda pool: pool.recv()])
def test_a_handler_that_has_interrupted_an_inline_env_is_refused(on_signal, call):
    def save(number, frame):
        with pytest.raises(stepwell.UsageError, match="signal handler"):
            call(pool)
        refusals.append(number)

    on_signal(save)
    refusals = []
    env = partial(Scripted, lambda env: signal.raise_signal(USER_SIGNAL))
    with stepwell.Pool(env, 1, backend="inline") as pool:
        pool.reset()
        pool.send([0])
        assert [pool.recv().obs.item(), pool.step([0]).obs.item()] == [1, 2]
    assert refusals == [USER_SIGNAL]
