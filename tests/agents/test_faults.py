"""Worlds that raise, die and freeze. Action 4 of agent `a` sets the fault off."""

import os
import threading

import pytest

import stepwell
from stepwell import EnvError, EnvTimeout, MultiAgentPool, WorkerDied
from tests.agents.games import Comings, Pair, zeros
from tests.support import inside, system
from tests.support.system import KILLED

ROLES = {"left": ["a"], "right": ["b"]}


def started(pool):
    seats = [pool.seat(role) for role in pool.roles]
    for seat in seats:
        seat.async_reset()
    for seat in seats:
        seat.recv()
    return seats


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ("throw", EnvError, "KeyError"),
        ("die", WorkerDied, KILLED),
        ("freeze", EnvTimeout, "timed"),
    ],
)
def test_every_seat_gets_the_error_and_goes_on(fault, error, words):
    timeout = 1 if fault == "freeze" else None
    options = {"roles": ROLES, "workers": 2, "step_timeout": timeout}
    with MultiAgentPool(lambda: Pair(fault=fault, at=1), 2, **options) as pool:
        left, right = started(pool)
        left.send([0, 4])
        right.send([0, 0])
        for seat in (left, right):
            with pytest.raises(error, match=words) as caught:
                seat.recv()
            assert caught.value.ids == [1]
            assert "world 1" in str(caught.value)
            seat.async_reset(caught.value.ids)
        for seat in (left, right):
            assert seat.recv().obs.tolist() == [[1, 0], [0, 0]]


def test_an_errors_ids_are_the_seats_rows():
    with MultiAgentPool(lambda: Comings(fault="throw", at=1), 2, backend="inline") as pool:
        seat = pool.seat("a")
        batch = seat.reset()
        with pytest.raises(EnvError) as caught:
            seat.step([0, 0, 4, 0], batch.ids)
        assert caught.value.ids == [3, 4, 5]
        assert isinstance(caught.value.__cause__, KeyError)
        with pytest.raises(stepwell.UsageError, match="failed"):
            seat.send([0], [3])
        assert seat.reset(caught.value.ids).ids.tolist() == [0, 1, 3, 4]


@pytest.mark.parametrize(("fault", "backend"), [("throw", "inline"), ("die", "process")])
def test_a_restart_gives_every_seat_an_interrupted_row(fault, backend):
    options = {"roles": ROLES, "on_error": "restart", "backend": backend}
    with MultiAgentPool(lambda: Pair(fault=fault), 1, **options) as pool:
        left, right = started(pool)
        left.send([1])
        right.step([1])
        left.recv()
        left.send([4])
        with pytest.warns(RuntimeWarning, match="Restarting"):
            batches = right.step([0]), left.recv()
    for batch in batches:
        assert (batch.interrupted[0], batch.truncated[0], batch.first[0]) == (True, True, True)
        assert (batch.step_obs.tolist(), batch.obs.tolist()) == ([[1, 2]], [[0, 0]])


def test_the_error_of_a_step_that_a_reset_replaced_is_a_warning():
    with MultiAgentPool(lambda: Pair(fault="throw", at=1), 1, backend="thread") as pool:
        (seat,) = started(pool)
        seat.send([4, 0])
        with pytest.warns(RuntimeWarning, match="KeyError"):
            assert seat.reset().first.all()


def test_an_observation_of_the_wrong_shape_names_its_agent():
    class Wrong(Pair):
        def _observe(self, agents):
            return {"a": [0, 0], "b": [0]}

    with (
        MultiAgentPool(Wrong, 1, backend="inline") as pool,
        pytest.raises(EnvError, match=r"agent 'b': obs has shape \(1,\)"),
    ):
        pool.seat("a").reset()


def test_ctrl_c_leaves_the_request_standing():
    release = threading.Event()

    def interrupt():
        while not inside.has_waiting_seat(pool):
            release.wait(0.001)
        system.interrupt(os.getpid())
        release.wait()

    with MultiAgentPool(Pair, 1, roles=ROLES, backend="thread") as pool:
        left, right = started(pool)
        thread = threading.Thread(target=interrupt)
        thread.start()
        with pytest.raises(KeyboardInterrupt):
            left.step([1])
        release.set()
        thread.join()
        right.close()
        pool.set_fallback("right", zeros)
        assert left.recv().obs.tolist() == [[1, 1]]
