import asyncio
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit

import stepwell
from tests.support import inside
from tests.support.envs import Counter, Gate, Walk, send_by_value
from tests.support.processes import wait_until
from tests.support.system import die

send_by_value(__name__)


class AsyncWalk(Walk):
    async def reset(self, **arguments):
        await asyncio.sleep(0)
        return super().reset(**arguments)

    async def step(self, action):
        await asyncio.sleep(0.001 * random.random())
        return super().step(action)


class Waiting(Counter):
    """Its step waits until `count` envs have begun theirs, or for the file `go`."""

    def __init__(self, folder, count=None):
        super().__init__()
        self.folder, self.count, self.thread = folder, count, threading.get_ident()

    async def step(self, action):
        assert threading.get_ident() == self.thread
        (self.folder / f"{os.getpid()}-{id(self)}.here").touch()
        while len(list(self.folder.glob("*.here"))) != self.count:
            if (self.folder / "go").exists():
                break
            await asyncio.sleep(0.001)
        return super().step(action)

    async def double(self, number):
        await asyncio.sleep(0)
        return 2 * number

    async def close(self):
        await asyncio.sleep(0)
        (self.folder / "closed").touch()


class Faulty(Counter):
    async def step(self, action):
        await asyncio.sleep(0.01)
        if action:
            await self.fault()
        return super().step(action)

    async def fault(self):
        raise ValueError("no reply from the server")


class Crashing(Faulty):
    async def fault(self):
        die()


class Hanging(Faulty):
    async def fault(self):
        await asyncio.Event().wait()


@pytest.mark.parametrize(
    "wrappers", [[], [partial(TimeLimit, max_episode_steps=3), RecordEpisodeStatistics]]
)
def test_async_and_plain_envs_give_the_same_rows(backend, wrappers):
    def play(envs, backend):
        with stepwell.Pool(envs, seed=0, workers=1, backend=backend, wrappers=wrappers) as pool:
            batches = [pool.reset(), *(pool.step([0, 1, 1]) for _ in range(12))]
        fields = ("obs", "step_obs", "rewards", "terminated", "truncated", "first")
        return [[getattr(batch, name).tolist() for name in fields] for batch in batches]

    assert play([AsyncWalk, Walk, AsyncWalk], backend) == play([Walk] * 3, "inline")


def test_envs_of_one_worker_wait_side_by_side_and_other_methods_are_awaited(backend, tmp_path):
    with stepwell.Pool(partial(Waiting, tmp_path, 4), 4, workers=1, backend=backend) as pool:
        pool.reset()
        assert pool.step([0] * 4).obs.tolist() == [1] * 4
        assert pool.call("double", 21, ids=[0]) == [42]
    assert (tmp_path / "closed").exists()


def test_registered_envs_of_separate_requests_wait_side_by_side(tmp_path, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Waiting-v0", Waiting, max_episode_steps=1)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    kwargs = {"folder": tmp_path, "count": 3, "disable_env_checker": True}
    with stepwell.Pool(spec.id, 3, workers=1, env_kwargs=kwargs) as pool:
        pool.reset()
        for row in range(3):
            assert len(pool.recv(timeout=0.02)) == 0
            pool.send([0], [row])
        assert pool.recv().truncated.tolist() == [True] * 3


def test_a_waiting_env_holds_up_no_neighbour_and_its_reset_comes_after_its_step(tmp_path):
    with stepwell.Pool([partial(Waiting, tmp_path), Faulty, Counter], workers=1) as pool:
        pool.reset()
        pool.send([0], [0])
        for t in (1, 2, 3):
            assert pool.step([0, 0], [1, 2]).obs.tolist() == [t, t]
        pool.async_reset([0])
        assert len(pool.recv(timeout=0.05)) == 0
        (tmp_path / "go").touch()
        assert pool.recv().first.tolist() == [True]
        assert pool.get_attr("t") == [0, 3, 3]


@pytest.mark.parametrize("wrappers", [[], [RecordEpisodeStatistics]])
def test_an_exception_fails_its_own_env_only(backend, wrappers):
    with stepwell.Pool(Faulty, 3, workers=1, backend=backend, wrappers=wrappers) as pool:
        pool.reset()
        with pytest.raises(stepwell.EnvError, match=r"env 1 failed in step.*no reply") as caught:
            pool.step([0, 1, 0])
        pool.async_reset(caught.value.ids)
        assert pool.recv().obs.tolist() == [1, 0, 1]
        assert pool.step([0, 0, 0]).obs.tolist() == [2, 1, 2]


def test_a_crash_is_blamed_on_the_env_that_ran_and_not_on_one_that_waited():
    with stepwell.Pool([Hanging, Crashing], workers=1) as pool:
        pool.reset()
        with pytest.raises(stepwell.WorkerDied, match=r"while env 1 was in step"):
            pool.step([1, 1])


def test_a_timeout_names_the_env_and_what_it_awaits():
    with stepwell.Pool([Faulty, Hanging, Faulty], workers=1, step_timeout=1) as pool:
        pool.reset()
        with pytest.raises(stepwell.EnvTimeout, match=r"env 1 timed out in step") as caught:
            pool.step([0, 1, 0])
    assert "await asyncio.Event().wait()" in str(caught.value)


def test_isolated_generators_stay_with_their_env_across_an_await():
    class Drawing(Counter):
        async def step(self, action):
            first = random.random()
            await asyncio.sleep(0)
            self.gain = first + np.random.random()
            return super().step(action)

    def rewards(seeds):
        with stepwell.Pool(
            Drawing, len(seeds), seed=seeds, isolate_rng=True, backend="inline", workers=1
        ) as pool:
            pool.reset()
            return pool.step([0] * len(seeds)).rewards.tolist()

    assert rewards([1, 2]) == rewards([1]) + rewards([2])


class Saving(Counter):
    """Its step and its `save` each stop at a gate."""

    def __init__(self, stepping, saving):
        super().__init__()
        self.stepping, self.saving = stepping, saving

    async def step(self, action):
        self.stepping(self)
        await asyncio.sleep(0)
        return super().step(action)

    async def save(self):
        await asyncio.sleep(0.01)
        self.saving(self)


def test_a_call_that_follows_a_step_is_seen_as_running(tmp_path):
    """A worker that seems to be in no call is killed for its silence."""
    stepping, saving = Gate(tmp_path), Gate(tmp_path, "saving")
    with (
        stepwell.Pool(partial(Saving, stepping, saving), 1) as pool,
        ThreadPoolExecutor() as threads,
    ):
        pool.reset()
        pool.send([0])
        stepping.wait_until_reached()
        called = threads.submit(pool.call, "save")
        wait_until(lambda: inside.has_pending_call(pool))
        with inside.lock(pool):  # The request is on its way by now.
            stepping.open()
        saving.wait_until_reached()
        doing = inside.links(pool)[0].status.read().doing
        saving.open()
        called.result()
    assert doing.label == "a call"
