"""An env raises, crashes or hangs: the error says so, and the pool goes on."""

import os
import pickle
import re
import sys
import threading
import warnings
from functools import partial

import pytest

import stepwell
from stepwell import EnvError, EnvTimeout, WorkerDied
from tests.support.envs import (
    Counter,
    Gate,
    Scripted,
    freeze,
    kill_own_process,
    pid,
    segfault,
    send_by_value,
    throw,
)
from tests.support.marks import needs_fork, slow_if
from tests.support.processes import assert_ended
from tests.support.system import CRASHED, KILLED, kill, stop

send_by_value(__name__)


def throw_unpicklable(env):
    class Odd(Exception):
        pass

    raise Odd("level", threading.Lock())


@pytest.mark.parametrize(
    ("script", "message", "cause"),
    [
        (throw, "KeyError: 'level'", KeyError),
        (throw_unpicklable, r"Odd: \('level'", type(None)),
        (lambda env: sys.exit(7), "SystemExit: 7", SystemExit),
    ],
)
@slow_if(lambda case: case.backend == "process" and case.cause is SystemExit)
def test_step_raises(backend, script, message, cause):
    envs = [Counter, partial(Scripted, script, nth=2), Counter]
    with stepwell.Pool(envs, workers=1, backend=backend) as pool:
        pool.reset()
        pool.step([0] * 3)
        with pytest.raises(EnvError, match=rf"(?s)env 1 failed in step\(\): {message}.*_play") as r:
            pool.step([0] * 3)
        assert (type(r.value), r.value.ids, type(r.value.__cause__)) == (EnvError, [1], cause)
        assert pickle.loads(pickle.dumps(r.value)).ids == [1]
        with pytest.raises(stepwell.UsageError, match="env 1: failed"):
            pool.send([0], [1])
        assert pool.get_attr("t", [1]) == [1]  # It can be looked into until its reset.
        pool.async_reset(r.value.ids)
        assert pool.recv().obs.tolist() == [2, 0, 2]
        assert pool.get_attr("resets") == [1, 1, 1]  # It was built again.
        assert pool.step([0] * 3).obs.tolist() == [3, 1, 3]


def test_autoreset_raises(backend):
    envs = [partial(Counter, 1), partial(Scripted, throw, "reset", 2, length=1)]
    with stepwell.Pool(envs, backend=backend) as pool:
        pool.reset()
        with pytest.raises(EnvError, match=r"(?s)env 1 failed in reset\(\): KeyError.*Traceback"):
            pool.step([0, 0])


def test_all_failures_of_a_call_are_reported_in_the_views_ids(backend):
    envs = [partial(Scripted, throw), Counter, partial(Scripted, lambda env: 1 / 0)]
    with stepwell.Pool(envs, workers=1, backend=backend) as pool:
        view = pool.view([1, 2, 0])
        view.reset()
        with pytest.raises(EnvError, match=r"env 2 .*KeyError.*\nenv 1 .*ZeroDivision") as raised:
            view.step([0] * 3)
        assert raised.value.ids == [1, 2]


def test_an_error_is_not_held_back_by_a_stuck_env(concurrent_backend, tmp_path):
    gate = Gate(tmp_path)
    envs = [partial(Scripted, throw), partial(Scripted, gate)]
    with stepwell.Pool(envs, workers=2, backend=concurrent_backend) as pool:
        pool.reset()
        with pytest.raises(EnvError, match="env 0"):
            pool.step([0, 0])
        gate.open()
        assert pool.recv().ids.tolist() == [1]


def test_an_info_that_cannot_be_pickled_is_named(backend):
    class Leaky(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"fine": 1, "handle": threading.Lock()}

    with stepwell.Pool(Leaky, 1, backend=backend) as pool:
        pool.reset()
        with pytest.raises(EnvError, match=r"info\['handle'\] cannot be pickled"):
            pool.step([0])
        assert len(pool.reset()) == 1


@pytest.mark.parametrize(
    ("factory", "kind", "message"),
    [
        (partial(Scripted, throw, "init"), EnvError, "KeyError.*Traceback"),
        (lambda: None, EnvError, "not an env"),
        (partial(Scripted, segfault, "init"), WorkerDied, f"{re.escape(CRASHED)}.*in segfault"),
        (partial(Scripted, freeze, "init"), EnvTimeout, "reset_timeout=3.*in freeze"),
    ],
)
def test_a_constructor_fails(killable_backend, factory, kind, message):
    limit = 3 if kind is EnvTimeout else None
    envs = [Counter, Counter, factory]
    with pytest.raises(kind, match=f"(?s){message}") as raised:
        stepwell.Pool(envs, workers=1, reset_timeout=limit, backend=killable_backend)
    assert raised.value.ids == [2]
    assert "env 2" in str(raised.value)


@pytest.mark.parametrize(
    ("script", "kind", "message"),
    [
        (kill_own_process, WorkerDied, rf"{KILLED}.*env 3 was in step\(\)"),
        (lambda env: os._exit(7), WorkerDied, "code 7 while env 3"),
        (segfault, WorkerDied, f"{re.escape(CRASHED)}.* while env 3.*in segfault"),
        (freeze, EnvTimeout, r"env 3 was in step\(\) \(step_timeout=1\).*in freeze"),
    ],
)
def test_a_worker_is_lost_and_rebuilt(killable_backend, script, kind, message):
    envs = [Counter] * 3 + [partial(Scripted, script, nth=2), Counter]
    limit = 1 if kind is EnvTimeout else None
    with stepwell.Pool(
        [Counter, *envs], workers=2, step_timeout=limit, backend=killable_backend
    ) as p:
        view = p.view(range(1, 6))
        view.reset()
        view.step([0] * 5)
        with pytest.raises(kind, match=f"(?s){message}") as raised:
            view.step([0] * 5)
        assert raised.value.ids == [2, 3, 4]
        kept = view.recv()
        assert (kept.ids.tolist(), kept.infos) == ([0, 1, 2], [{"t": 2}] * 3)
        with pytest.raises(kind):  # Its reply was complete, so its next request gets the error.
            view.step([0], [2])
        view.reset(raised.value.ids)
        assert view.step([0] * 5).obs.tolist() == [3, 3, 1, 1, 1]


@pytest.mark.parametrize(
    "call", [lambda p: p.step([0, 0]), lambda p: p.reset(), lambda p: p.render()]
)
def test_an_idle_workers_death_is_the_reply_to_its_next_request(killable_backend, call):
    with stepwell.Pool(Counter, 2, workers=1, backend=killable_backend) as pool:
        pool.reset()
        worker = pool.call(pid)[0]
        kill(worker)
        assert_ended([worker])
        with pytest.raises(WorkerDied, match=rf"{KILLED}.*lost: envs \[0, 1\]"):
            call(pool)
        pool.reset()
        assert pool.step([0, 0]).obs.tolist() == [1, 1]


@needs_fork
def test_a_death_is_noticed_while_a_child_holds_the_pipes(killable_backend):
    def fork_and_die(env):
        if os.fork():
            os._exit(3)
        threading.Event().wait()

    with stepwell.Pool(partial(Scripted, fork_and_die), 1, backend=killable_backend) as pool:
        pool.reset()
        with pytest.raises(WorkerDied, match="code 3"):
            pool.step([0])


def test_a_stopped_worker_times_out(killable_backend):
    with stepwell.Pool(Counter, 1, step_timeout=1, backend=killable_backend) as pool:
        pool.reset()
        stop(pool.call(pid)[0])
        with pytest.raises(EnvTimeout):
            pool.step([0])
        assert pool.reset().obs.tolist() == [0]


def test_time_queued_behind_other_envs_does_not_count(killable_backend):
    slow = partial(Scripted, lambda env: threading.Event().wait(0.05))
    with stepwell.Pool(slow, 30, workers=1, step_timeout=1, backend=killable_backend) as pool:
        pool.reset()
        assert pool.step([0] * 30).obs.tolist() == [1] * 30


@pytest.mark.parametrize("script", [throw, kill_own_process])
def test_the_error_of_a_replaced_request_is_a_warning(killable_backend, script):
    with stepwell.Pool(
        [partial(Scripted, script), Counter], workers=1, backend=killable_backend
    ) as p:
        p.reset()
        p.send([0, 0])
        with pytest.warns(RuntimeWarning, match="(?s)env 0.*replaced"):
            assert p.reset(seed=[4, 5]).first.all()
        assert p.get_attr("given_seed") == [4, 5]


def test_a_long_wait_warns_with_the_stack(concurrent_backend, tmp_path):
    gate, seen = Gate(tmp_path), []

    def on_warning(message, category, filename, *rest):
        # On a slow machine there are also warnings during start-up, and after the gate opens.
        if "in step() of env 1" in str(message) and "in __call__" in str(message):
            seen.append((str(message), category, filename))
            gate.open()

    envs = [Counter, partial(Scripted, gate)]
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = on_warning
        with stepwell.Pool(envs, workers=1, stall_after=0.2, backend=concurrent_backend) as pool:
            pool.reset()
            assert pool.step([0, 0]).obs.tolist() == [1, 1]
    message, category, filename = seen[0]
    assert (category, filename) == (stepwell.StallWarning, __file__)
    assert "waiting for env 1" in message


def test_a_failure_that_many_envs_share_is_told_once():
    envs = [partial(Scripted, throw)] * 3 + [partial(Scripted, lambda env: 1 / 0)]
    with stepwell.Pool(envs, backend="inline") as pool:
        pool.reset()
        with pytest.raises(EnvError) as caught:
            pool.step([0] * 4)
    assert str(caught.value).splitlines()[:3] == [
        "env 0 failed in step(): KeyError: 'level'",
        "The same in envs [1, 2].",
        "env 3 failed in step(): ZeroDivisionError: division by zero",
    ]
    assert caught.value.ids == [0, 1, 2, 3]
