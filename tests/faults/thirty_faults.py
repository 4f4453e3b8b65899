"""Thirty faults for any pool. `python -m tests.faults.thirty_faults POOL NAME` plays one.

A scenario passes by returning, or by ending the program where that is its point.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import gymnasium
import numpy as np
import psutil

import stepwell
from tests.support.processes import ROOT, is_running, press_ctrl_c
from tests.support.system import KILLED_CODE, crash, die, kill

GO = [0, 0]
NO_ERROR = 3  # The exit code where a pool has let something wrong through.


class Env(gymnasium.Env):
    """Counts its steps. On action 1 it calls `mischief`, whose result overrides what it returns."""

    observation_space = gymnasium.spaces.Box(0, 1000, (3,), np.int64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, mischief=dict, close=None):
        self.mischief, self.close = mischief, close or self.close

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(3, np.int64), {"draw": np.random.random()}

    def step(self, action):
        self.t += 1
        changes = (self.mischief() if action == 1 else None) or {}
        return changes.get("obs", np.full(3, self.t)), 0.0, False, False, changes.get("info", {})


class Stepwell:
    def __init__(self, *factories, timeout=None):
        pool = stepwell.Pool(factories, workers=2, step_timeout=timeout)
        self.send, self.recv, self.close = pool.send, lambda: pool.recv().obs, pool.close
        self.reset = lambda: [info["draw"] for info in pool.reset().infos]
        self.step = lambda *args: pool.step(*args).obs
        self.infos = lambda actions: pool.step(actions).infos[1]


class AsyncVectorEnv:
    def __init__(self, *factories, timeout=None):
        envs = gymnasium.vector.AsyncVectorEnv(factories)
        self.send, self.recv, self.close = (
            envs.step_async,
            lambda: envs.step_wait(timeout)[0],
            envs.close,
        )
        self.reset = lambda: envs.reset()[1]["draw"]
        self.step = lambda actions: self.send(actions) or self.recv()
        self.infos = lambda actions: {key: v[1] for key, v in envs.step(actions)[4].items()}


def started(kind, mischief=dict, **options):
    pool = kind(Env, partial(Env, mischief), **options)
    pool.reset()
    print(*(child.pid for child in psutil.Process().children(recursive=True)), flush=True)
    return pool


def raises(function, *args):
    try:
        function(*args)
    except (Exception, SystemExit, KeyboardInterrupt):
        return
    sys.exit(NO_ERROR)


def works(pool):
    pool.reset()
    assert pool.step(GO).tolist() == [[1] * 3] * 2


def in_step(mischief, **options):
    def scenario(kind):
        pool = started(kind, mischief, **options)
        raises(pool.step, [0, 1])
        works(pool)

    return scenario


def refused(*arguments):
    def scenario(kind):
        pool = started(kind)
        raises(pool.step, *arguments)
        assert pool.step(GO).tolist() == [[1] * 3] * 2

    return scenario


def throw(*arguments):
    raise ValueError("on purpose", *arguments)


def constructor_raises(kind):
    raises(kind, Env, throw)
    assert not psutil.wait_procs(psutil.Process().children(), timeout=5)[1]


def close_hangs(kind):
    kind(Env, partial(Env, close=partial(time.sleep, 1000))).close()


def ctrl_c(kind):
    pool = started(kind, partial(time.sleep, 1))
    threading.Timer(0.3, press_ctrl_c, [os.getpid()]).start()
    raises(pool.step, [0, 1])
    works(pool)


def caller_killed(kind, stuck=False):
    pool = started(kind, partial(time.sleep, 1000))
    if stuck:
        pool.send([0, 1])
    time.sleep(0.3)
    die()


def nested_processes(kind):
    def mischief():
        with multiprocessing.Pool(1) as workers:
            workers.map(abs, [1])

    started(kind, mischief).step([0, 1])


def two_threads(kind):
    pool = started(kind, partial(time.sleep, 1))
    with ThreadPoolExecutor(1) as other:
        first = other.submit(pool.step, [0, 1])
        time.sleep(0.3)
        raises(pool.step, GO)
        assert first.result().tolist() == [[1] * 3] * 2
    works(pool)


def step_before_reset(kind):
    pool = kind(Env, Env)
    raises(pool.step, GO)
    works(pool)


def nothing_in_flight(kind):
    pool = started(kind)
    raises(pool.recv)
    works(pool)


def reset_in_flight(kind):
    pool = started(kind)
    pool.send(GO)
    works(pool)


def large_info(kind):
    pool = started(kind, lambda: {"info": {"bulk": bytes(50_000_000)}})
    assert len(pool.infos([0, 1])["bulk"]) == 50_000_000


def use_after_close(kind):
    pool = started(kind)
    pool.close()
    raises(pool.step, GO)


def forked_child(kind):
    pool = started(kind)
    if os.fork() == 0:
        raises(pool.step, GO)
        sys.exit()
    assert os.wait()[1] == 0
    works(pool)


def global_generator(kind):
    np.random.seed(0)
    assert len(set(kind(Env, Env).reset())) == 2


NEEDS_IDS = "an id given twice", "an id out of range"
ENDS_BY_KILL = "the caller is killed, workers idle", "the caller is killed, a worker stuck"
SCENARIOS = {
    "step raises": in_step(throw),
    "step raises what cannot be pickled": in_step(lambda: throw(threading.Lock())),
    "a constructor raises": constructor_raises,
    "a worker is killed": in_step(die),
    "an env segfaults": in_step(crash),
    "an env calls sys.exit": in_step(sys.exit),
    "step never returns": in_step(partial(time.sleep, 1000), timeout=1),
    "close never returns": close_hangs,
    "Ctrl-C during a step": ctrl_c,
    ENDS_BY_KILL[0]: caller_killed,
    ENDS_BY_KILL[1]: partial(caller_killed, stuck=True),
    "the script ends without close": started,
    "an env starts a multiprocessing.Pool": nested_processes,
    "two threads step the same env": two_threads,
    "a step before any reset": step_before_reset,
    "a wait with nothing in flight": nothing_in_flight,
    "a reset while steps are in flight": reset_in_flight,
    "too few actions": refused([0]),
    "too many actions": refused([0] * 3),
    "an action out of range": refused([0, 5]),
    "a NaN action": refused([0, np.nan]),
    NEEDS_IDS[0]: refused(GO, [1, 1]),
    NEEDS_IDS[1]: refused(GO, [0, -1]),
    "an observation that would broadcast": in_step(lambda: {"obs": np.ones(1, np.int64)}),
    "floats for an integer space": in_step(lambda: {"obs": np.full(3, 0.5)}),
    "an info that cannot be pickled": in_step(lambda: {"info": {"lock": threading.Lock()}}),
    "50 MB of info": large_info,
    "use after close": use_after_close,
    "a forked child uses the pool": forked_child,
    "envs draw from numpy.random": global_generator,
}


def play(pool: str, name: str, patience: float = 20) -> str:
    """Play a scenario in a process of its own, and say how it went."""
    if pool != "Stepwell" and name in NEEDS_IDS:
        return "n/a"
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-m", "tests.faults.thirty_faults", pool, name]
        program = psutil.Popen(
            command, stdout=output, stderr=subprocess.DEVNULL, cwd=ROOT, process_group=0
        )
        try:
            code = program.wait(patience)
        except psutil.TimeoutExpired:
            for process in [*program.children(recursive=True), program]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            program.wait()
            return "hangs"
        output.seek(0)
        workers = [int(word) for word in output.readline().split()]
    deadline = time.monotonic() + patience / 4
    while (left := [pid for pid in workers if is_running(pid)]) and time.monotonic() < deadline:
        time.sleep(0.02)
    for pid in left:
        kill(pid)
    if code == NO_ERROR:
        return "lets it through"
    if code != (KILLED_CODE if name in ENDS_BY_KILL else 0):
        return "fails"
    return "leaves workers" if left else "passes"


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    kept_until_exit = SCENARIOS[sys.argv[2]](globals()[sys.argv[1]])
