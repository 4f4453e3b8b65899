"""A time limit counts an env's own time, and no other."""

import asyncio
import gc
import logging
import math
import select
import sys
import threading
import time
import traceback
import warnings
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

import stepwell
from stepwell._pool import deadlines, shutdown
from stepwell._system import clock
from stepwell._transport.channel import Channel
from stepwell._transport.status import Doing
from tests.support import inside
from tests.support.envs import Counter, Gate, Scripted, freeze, pid, send_by_value
from tests.support.processes import started_script, suspended
from tests.support.system import stop

send_by_value(__name__)


def test_call_timeout(killable_backend):
    with stepwell.Pool(Counter, 2, workers=1, call_timeout=0.5, backend=killable_backend) as pool:
        with pytest.raises(stepwell.EnvTimeout, match=r"env 1 was in a call \(call_timeout=0.5"):
            pool.call(freeze, ids=[1])
        assert pool.reset().obs.tolist() == [0, 0]


def test_a_pause_after_a_reply_that_was_read_late_is_no_silence(monkeypatch):
    monkeypatch.setitem(deadlines._LEAST_SILENCE, Doing.WAITING, 0.0)
    with stepwell.Pool(Counter, 1, step_timeout=1) as pool:
        pool.reset()
        worker = psutil.Process(pool.call(pid)[0])
        assert worker in psutil.Process().children(recursive=True)
        read_reply = inside.post_call(pool, pid)
        time.sleep(0.2)
        read_reply()
        stop(worker.pid)
        time.sleep(1.1)
        pool.send([0])
        assert len(pool.recv(timeout=0)) == 0
        worker.resume()
        assert pool.recv().obs.tolist() == [1]


def test_a_clock_leaves_out_each_standstill(monkeypatch):
    readings = iter([0.0, 0.1, 10.1, 10.2, 20.2, 20.3, 20.3])
    monkeypatch.setattr(clock, "monotonic", readings.__next__)
    running = clock.RunningClock(ticks_itself=False)
    seconds = [running.since(start) for start in (0, 0, 0, 0, 0, 15)]
    assert seconds == pytest.approx([0.1, 0.15, 0.25, 0.3, 0.4, 0.1])


SUSPENDED = """
    import pathlib, sys, stepwell
    from functools import partial
    from tests.support.envs import Gate, Scripted

    here = pathlib.Path()
    with stepwell.Pool(partial(Scripted, Gate(here)), 1, step_timeout=2) as pool:
        pool.reset()
        pool.send([0])
        if sys.argv[1] == "working":
            Gate(here, "work")(None)
        print(len(pool.recv(timeout=0.1)), flush=True)
        print(pool.recv().obs)
"""


@pytest.mark.parametrize("caller", ["working", pytest.param("waiting", marks=pytest.mark.slow)])
def test_time_in_which_the_job_stood_still_does_not_count(tmp_path, caller):
    with started_script(tmp_path, SUSPENDED, caller) as script:
        Gate(tmp_path).wait_until_reached()
        with suspended(script.pid):
            time.sleep(2.2)
        Gate(tmp_path, "work").open()
        assert script.stdout.readline() == "0\n"
        Gate(tmp_path).open()
        assert (script.stdout.readline(), script.wait(60)) == ("[1]\n", 0)


def test_time_in_which_the_caller_worked_does_count(tmp_path):
    gate = Gate(tmp_path)
    with stepwell.Pool(partial(Scripted, gate), 1, step_timeout=0.3) as pool:
        pool.reset()
        pool.send([0])
        with pytest.raises(stepwell.EnvTimeout):  # noqa: PT012
            while True:
                pool.recv(timeout=0)
                time.sleep(0.25)


class Awaiting(Counter):
    """Its step ends once the file `go` is there."""

    def __init__(self, go, bulk=0):
        super().__init__()
        self.go, self.bulk = go, bulk

    async def step(self, action):
        while not self.bulk and not self.go.exists():
            await asyncio.sleep(0.005)
        return *super().step(action)[:4], {"bulk": bytes(self.bulk)}


def test_an_awaiting_env_does_not_pay_for_a_full_pipe_or_for_its_neighbours(tmp_path):
    go = tmp_path / "go"
    envs = [partial(Awaiting, go), partial(Awaiting, go, 2_000_000)]
    with stepwell.Pool(envs, workers=1, step_timeout=1) as pool:
        pool.reset()
        pool.send([0, 0])
        time.sleep(1.1)
        assert pool.recv(1).ids.tolist() == [1]
        pool.call(lambda env: time.sleep(1.1), ids=[1])
        assert len(pool.recv(timeout=0.1)) == 0
        go.touch()
        assert pool.recv().ids.tolist() == [0]


@pytest.mark.slow
def test_an_env_does_not_pay_for_a_thread_whose_prints_fill_the_pipe(capsys):
    def print_in_a_thread(env):
        thread = threading.Thread(target=print, args=("x" * 2_000_000,))
        thread.start()
        thread.join()

    with stepwell.Pool(partial(Scripted, print_in_a_thread), 1, step_timeout=1) as pool:
        pool.reset()
        pool.send([0])
        time.sleep(1.5)
        assert pool.recv().obs.tolist() == [1]
    assert capsys.readouterr().out.count("x") == 2_000_000


def test_the_time_to_close_is_per_env(tmp_path, monkeypatch):
    def save(number, env):
        time.sleep(0.1)
        (tmp_path / str(number)).touch()

    monkeypatch.setattr(deadlines, "CLOSE_GRACE", 1.0)
    envs = [partial(Scripted, partial(save, number), "close") for number in range(13)]
    stepwell.Pool(envs, workers=1).close()
    assert len(list(tmp_path.iterdir())) == 13


def log_for_ever(env):
    while True:
        logging.getLogger("flood").warning("still trying")


class Chatty(Counter):
    async def step(self, action):
        while True:
            logging.getLogger("flood").warning("still trying")
            await asyncio.sleep(0)


def hang_beside_a_thread_that_logs(env):
    threading.Thread(target=log_for_ever, args=(env,), daemon=True).start()
    time.sleep(1000)


class SlowHandler(logging.Handler):
    """It takes a hundred times as long over a record as the env does."""

    handled = 0

    def emit(self, record):
        self.handled += 1
        time.sleep(0.002)


@pytest.fixture
def slow_handler(monkeypatch):
    monkeypatch.setattr(logging.getLogger("flood"), "handlers", [handler := SlowHandler()])
    monkeypatch.setattr(logging.getLogger("flood"), "propagate", False)
    return handler


@pytest.mark.parametrize(
    "env",
    [partial(Scripted, log_for_ever), partial(Scripted, hang_beside_a_thread_that_logs), Chatty],
)
def test_logging_without_pause_does_not_stretch_a_limit(env, slow_handler):
    with stepwell.Pool(env, 1, step_timeout=0.3) as pool:
        pool.reset()
        with pytest.raises(stepwell.EnvTimeout, match=r"step_timeout=0\.3"):
            pool.step([0])
        # The handler takes 150 records in that time, and a few full pipes come on top. The env's
        # own 0.3 s would be enough for many thousands.
        assert slow_handler.handled < 2500


def test_logging_without_pause_does_not_hold_up_closing(monkeypatch, slow_handler):
    monkeypatch.setattr(deadlines, "STEP_GRACE", 0.1)
    monkeypatch.setattr(shutdown, "MOST_WAITING", 10)
    with stepwell.Pool(partial(Scripted, log_for_ever), 1) as pool:
        pool.reset()
        pool.send([0])
        while not slow_handler.handled:
            pool.recv(timeout=0.01)
    assert slow_handler.handled < 2500


class SlowToLoad:
    """A function whose module takes this long to import."""

    def __init__(self, seconds):
        self.seconds = seconds

    def __call__(self, env):
        return "graded"

    def __setstate__(self, state):
        time.sleep(state["seconds"])


def test_the_imports_of_a_call_count_against_the_limit_for_resets():
    with stepwell.Pool(Counter, 1, call_timeout=1, reset_timeout=100) as pool:
        assert pool.call(SlowToLoad(1.2)) == ["graded"]
        inside.shorten_limit(pool, Doing.IMPORTING, 0.1)
        with pytest.raises(stepwell.EnvTimeout, match=r"imports of a call \(reset_timeout"):
            pool.call(SlowToLoad(1000))


class TakesAnything:
    def reset(self):
        return 0

    def step(self, action):
        return 0, 1, False, {}


def test_the_imports_of_an_action_count_against_the_limit_for_resets():
    with stepwell.Pool(TakesAnything, 1, step_timeout=100, reset_timeout=100) as pool:
        pool.reset()
        inside.shorten_limit(pool, Doing.UNPICKLING, 0.1)
        with pytest.raises(stepwell.EnvTimeout, match=r"its action \(reset_timeout"):
            pool.step([SlowToLoad(1000)])


def print_for_ever(env):
    while True:
        print("still trying " * 100)


def test_printing_without_pause_does_not_stretch_a_limit(slow_handler, monkeypatch):
    stream = SimpleNamespace(write=slow_handler.emit, flush=lambda: None)
    monkeypatch.setattr("sys.stdout", stream)
    with stepwell.Pool(partial(Scripted, print_for_ever), 1, step_timeout=0.3) as pool:
        pool.reset()
        with pytest.raises(stepwell.EnvTimeout, match=r"step_timeout=0\.3"):
            pool.step([0])
        assert 0 < slow_handler.handled < 2500


def collects_during_a_send(env):
    """Return whether a collection, and so a finalizer, ran in the middle of a send."""
    within = []

    def note(phase, info):
        frames = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
        within.append(Channel.send.__code__ in frames)

    gc.callbacks.append(note)
    gc.set_threshold(1)
    logging.getLogger("flood").warning("once")
    gc.set_threshold(700)
    gc.callbacks.remove(note)
    return set(within)


def test_no_finalizer_runs_during_a_send_where_it_could_wait_for_a_logging_thread(slow_handler):
    with stepwell.Pool(Counter, 1) as pool:
        assert pool.call(collects_during_a_send) == [{False}]


@pytest.mark.parametrize("wait", ["recv", "step", "call"])
def test_a_stalled_env_is_reported_by_waits_that_do_not_need_it(tmp_path, wait):
    gate = Gate(tmp_path)
    envs = [Counter, Counter, partial(Scripted, gate)]
    with stepwell.Pool(envs, workers=2, backend="thread") as pool:
        pool.reset()
        pool.send([0], [2])
        gate.wait_until_reached()
        inside.set_stall_after(pool, 0.05)
        with warnings.catch_warnings(record=True, action="always") as told:
            while not any("in step() of env 2" in str(each.message) for each in told):
                if wait == "recv":
                    pool.send([0], [0])
                    pool.recv(1)
                elif wait == "step":
                    pool.step([0], [0])
                else:
                    pool.get_attr("t", [0])
            gate.open()
            inside.set_stall_after(pool, math.inf)
        assert {each.category for each in told} == {stepwell.StallWarning}
        assert pool.recv().ids.tolist() == [2]


def test_a_worker_that_waits_for_the_caller_has_not_stalled():
    class Bulky(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"bulk": bytes(2_000_000)}

    with stepwell.Pool(Bulky, 1) as pool:
        pool.reset()
        pool.send([0])
        inside.set_stall_after(pool, 1.0)
        select.select([inside.links(pool)[0].read_descriptor], [], [])
        for pause in (0.05, 0.05, 1.1, 0.0):
            assert len(pool.recv(timeout=0)) == 0
            time.sleep(pause)
        inside.set_stall_after(pool, math.inf)
        assert pool.recv().obs.tolist() == [1]
