"""The pool's promises hold where threads claim rows and the caller is one of them."""

import dataclasses
import signal
import threading

import numpy as np
import pytest
from gymnasium.spaces import Discrete

import stepwell
from stepwell import kernels
from tests.support.processes import run_script


def _reset(state, obs, params, rng):
    obs[0] = 0


def _count(state, action, obs, params, rng):
    if action == 1:
        raise ValueError("poisoned")
    obs[0] = state[0] = state[0] + 1
    return rng.random(), False


# Its cost is overstated, so that even a small pool shares out its rows.
COUNTER = kernels.Env(
    _reset,
    _count,
    state_size=1,
    observation_space=Discrete(2**31),
    action_space=Discrete(2),
    step_seconds=2e-6,
)
COUNT = 64
ZEROS = np.zeros(COUNT, np.int64)


@pytest.mark.parametrize("step_seconds", [2e-6, None], ids=["in the caller", "in the worker"])
def test_a_failure_steps_no_neighbour_twice(step_seconds):
    with stepwell.Pool(dataclasses.replace(COUNTER, step_seconds=step_seconds), COUNT) as pool:
        pool.reset()
        for steps, culprit in enumerate([0, 40, 63], 1):
            with pytest.raises(stepwell.EnvError, match="poisoned") as caught:
                pool.step(np.arange(COUNT) == culprit)
            assert caught.value.ids == [culprit]
            assert pool.recv().obs.tolist() == [steps] * (COUNT - 1)
            assert pool.reset([culprit]).obs.tolist() == [0]
            pool.set_attr("state", [[steps]], [culprit])


def test_views_and_async_use_give_the_rows_of_lockstep():
    with stepwell.Pool(COUNTER, COUNT, seed=0, backend="inline") as pool:
        pool.reset()
        expected = np.array([pool.step(ZEROS).rewards for _ in range(300)])
    rewards = np.zeros_like(expected)

    def in_lockstep(view, ids):
        for step in range(300):
            rewards[step, ids] = view.step(ZEROS[ids]).rewards

    def as_they_come(view, ids):
        view.send(ZEROS[ids])
        for _ in range(300 * len(ids) // 8):
            batch = view.recv(8)
            rewards[batch.obs - 1, ids[batch.ids]] = batch.rewards
            if len(going_on := batch.ids[batch.obs < 300]):
                view.send(ZEROS[going_on], going_on)
        rest = view.recv(timeout=0)
        while len(rest):
            rewards[rest.obs - 1, ids[rest.ids]] = rest.rewards
            rest = view.step(ZEROS[(going_on := rest.ids[rest.obs < 300])], going_on)

    with stepwell.Pool(COUNTER, COUNT, seed=0) as pool:
        pool.reset()
        shares = np.split(np.arange(COUNT), [8, 24])
        threads = [
            threading.Thread(target=play, args=(pool.view(ids), ids))
            for play, ids in zip([in_lockstep, as_they_come, in_lockstep], shares, strict=True)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert pool.stats().steps.tolist() == [300] * COUNT
    np.testing.assert_array_equal(rewards, expected)


class Rung(Exception):
    pass


def test_a_signal_at_any_instant_steps_each_env_once_or_not_at_all():
    def ring(*_):
        raise Rung

    def step_until_rung(seconds):
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        while True:
            pool.step(ZEROS)

    before = signal.signal(signal.SIGVTALRM, ring)
    try:
        with stepwell.Pool(COUNTER, COUNT) as pool:
            pool.reset()
            for seconds in np.random.default_rng(0).uniform(1e-5, 1e-3, 100):
                with pytest.raises(Rung):
                    step_until_rung(seconds)
                pool.recv(timeout=60)
                assert pool.step(ZEROS).obs.tolist() == pool.stats().steps.tolist()
    finally:
        signal.signal(signal.SIGVTALRM, before)


STUCK = """
import os, signal, warnings
import stepwell
from gymnasium.spaces import Discrete

def reset(state, obs, params, rng):
    obs[0] = 0

def step(state, action, obs, params, rng):
    while action == 1 and rng.random() < 2:
        pass
    return 0.0, False

def interrupt(message, category, *_):
    print(category.__name__)
    os.kill(os.getpid(), signal.SIGINT)

spaces = dict(observation_space=Discrete(1), action_space=Discrete(2))
env = stepwell.kernels.Env(reset, step, state_size=0, **spaces)
with stepwell.Pool(env, 4, stall_after=1) as pool:
    pool.reset()
    warnings.showwarning = interrupt
    warnings.simplefilter("always")
    try:
        pool.step([0, 0, 0, 1])
    except KeyboardInterrupt:
        warnings.simplefilter("ignore")
        print("interrupted")
"""


def test_a_step_that_never_returns_is_reported_and_can_be_left(tmp_path):
    result = run_script(tmp_path, STUCK)
    assert (result.returncode, result.stdout.split()) == (0, ["StallWarning", "interrupted"])
