"""A signal handler raises at any instant of any call: the exception arrives, and the pool works."""

import textwrap

import pytest

import stepwell
from tests.support.envs import Counter
from tests.support.marks import needs_fork, windows_lacks
from tests.support.processes import run_script

PROLOGUE = """
    import faulthandler, random, signal, sys, threading, warnings
    import numpy as np, stepwell
    from tests.support.envs import Counter
    from tests.support.system import ALARM, set_alarm

    class Alarm(ValueError):  # Of a kind that the pool catches where it reads arguments.
        pass

    def on_alarm(number, frame):
        raise Alarm

    def interrupted(play):
        try:
            set_alarm(random.uniform(1e-5, 1.5e-3))
            play()
        except Alarm:
            assert signal.getsignal(ALARM) is on_alarm
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def from_another_thread(call):
        results = []
        thread = threading.Thread(target=lambda: results.append(call()))
        thread.start()
        thread.join()
        return results[0]

    warnings.simplefilter("ignore")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(ALARM, on_alarm)
    faulthandler.dump_traceback_later(200, exit=True)
    random.seed(0)
"""


def run(folder, source, *args):
    result = run_script(folder, textwrap.dedent(PROLOGUE) + textwrap.dedent(source), *args)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("where", ["process", "thread"])
def test_each_env_steps_once_or_not_at_all(tmp_path, where):
    source = """
        def play():
            global t
            while True:
                assert pool.step([0] * 4).obs.tolist() == [t + 1] * 4
                t += 1
                pool.send(np.zeros(4, int), [3, 1, 0, 2])
                assert pool.recv().obs.tolist() == [t + 1] * 4
                t += 1
                if t % 10 == 0:
                    assert pool.get_attr("t") == [t] * 4

        with stepwell.Pool(Counter, 4, workers=2, backend=sys.argv[1]) as pool:
            pool.reset()
            t = 0
            for _ in range(400):
                interrupted(play)
                kept = pool.recv(timeout=60).obs.tolist()
                assert kept in ([], [t + 1] * 4)
                counts = from_another_thread(lambda: pool.step([0] * 4).obs.tolist())
                assert counts in ([t + 2] * 4, [t + 1 + bool(kept)] * 4)
                t = counts[0]
    """
    run(tmp_path, source, where)


@pytest.mark.parametrize("where", ["thread", "inline"])
def test_resets_and_failures_are_whole_too(tmp_path, where):
    source = """
        class Brittle(Counter):
            def step(self, action):
                assert not action
                return super().step(action)

        def play():
            while True:
                pool.reset(seed=1, options={"level": 1})
                assert pool.step([0, 1]).interrupted.tolist() == [False, True]
                pool.step([0, 0])
                pool.send([0, 0])

        with stepwell.Pool(Brittle, 2, on_error="restart", backend=sys.argv[1]) as pool:
            for _ in range(300):
                interrupted(play)
                assert from_another_thread(pool.reset).obs.tolist() == [0, 0]
                assert pool.step([0, 0]).obs.tolist() == [1, 1]
    """
    run(tmp_path, source, where)


def test_a_seat_goes_on(tmp_path):
    source = """
        from tests.agents.games import Pair

        def play():
            while True:
                seat.step([0, 0])

        with stepwell.MultiAgentPool(Pair, 1, backend="thread") as pool:
            seat = pool.seat("a")
            for _ in range(200):
                assert from_another_thread(seat.reset).first.all()
                interrupted(play)
    """
    run(tmp_path, source)


@windows_lacks("faulthandler.register")
def test_a_handler_that_c_has_installed_stays(tmp_path):
    source = """
        with open("dump", "w") as dump, stepwell.Pool(Counter, 1, backend="thread") as pool:
            faulthandler.register(signal.SIGINT, dump)
            pool.reset()
            pool.step([0])
            pool.get_attr("t")
            signal.raise_signal(signal.SIGINT)
    """
    run(tmp_path, source)
    assert "most recent call first" in (tmp_path / "dump").read_text()


def test_the_native_path_swaps_no_handler(monkeypatch):

    with stepwell.Pool(Counter, 2) as pool:
        pool.reset()
        swaps = []
        monkeypatch.setattr(
            "stepwell._system.interrupts.swap_handler", lambda *swap: swaps.append(swap)
        )
        for _ in range(300):
            pool.step([0, 0])
            pool.send([0], [1])
            pool.recv()
        pool.reset(seed=0)
        monkeypatch.undo()
        assert bool(swaps) != pool.stats().native


@needs_fork
def test_a_child_that_another_thread_forks_meanwhile_gets_its_signals(tmp_path):
    source = """
        import os
        from stepwell._system.signals import DeferredSignals

        def fork():
            if (child := os.fork()) == 0:
                os._exit(signal.getsignal(ALARM) is not on_alarm)
            return os.waitpid(child, 0)[1]

        with DeferredSignals():
            assert from_another_thread(fork) == 0
    """
    run(tmp_path, source)
