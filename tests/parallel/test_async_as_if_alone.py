"""An `async def` env runs as it would in a plain asyncio program."""

import asyncio
import contextvars
import random
import signal
import sys
import threading

import gymnasium
import pytest

import stepwell
from tests.support.envs import Counter
from tests.support.processes import children, is_running, wait_until
from tests.support.system import ALARM

TRACE = contextvars.ContextVar("trace", default=0)


class Lively(Counter):
    """It ticks in the background, and notes the task of each call."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.tasks = folder, set()

    async def tick(self):
        while not (self.folder / "ping").exists():
            await asyncio.sleep(0.01)
        (self.folder / "pong").touch()

    async def note(self):
        self.tasks.add(asyncio.current_task())
        TRACE.set(TRACE.get() + 1)
        return len(self.tasks), TRACE.get()

    async def reset(self, *, seed=None, options=None):
        self.ticker = asyncio.create_task(self.tick())
        await self.note()
        return super().reset(seed=seed)

    async def step(self, action):
        await self.note()
        return super().step(action)

    async def close(self):
        (self.folder / "closed").write_text(str(await self.note()))


class Grader(gymnasium.Wrapper):
    def step(self, action):
        signal.signal(ALARM, signal.getsignal(ALARM))  # Main thread only.
        return super().step(action)


@pytest.mark.parametrize(("backend", "wrappers"), [("process", [Grader]), ("thread", [])])
def test_one_task_runs_all_calls_and_the_loop_goes_on_between_them(tmp_path, backend, wrappers):
    with stepwell.Pool(lambda: Lively(tmp_path), 1, backend=backend, wrappers=wrappers) as pool:
        pool.reset()
        assert pool.step([0]).obs.tolist() == [1]
        assert pool.call("note") == [(1, 3)]
        (tmp_path / "ping").touch()
        wait_until((tmp_path / "pong").exists)
    assert (tmp_path / "closed").read_text() == "(1, 4)"


class Gathering(Counter):
    async def step(self, action):
        async def draw():
            await asyncio.sleep(0)
            return random.random()

        self.gain = sum(await asyncio.gather(draw(), draw()))
        return super().step(action)


def test_the_tasks_that_an_env_starts_draw_from_its_generators():
    alone = random.Random(7)
    with stepwell.Pool(Gathering, 2, backend="inline") as pool:
        pool.reset(seed=[7, 7])
        assert pool.step([0, 0]).rewards == pytest.approx([alone.random() + alone.random()] * 2)


class Tools(Counter):
    async def step(self, action):
        if action:
            await self.hang()
        return super().step(await asyncio.to_thread(int, 0))


class HungThread(Tools):
    async def hang(self):
        await asyncio.to_thread(threading.Event().wait)


class HungShell(Tools):
    async def hang(self):
        sleep = f'"{sys.executable}" -c "import time; time.sleep(600)"'
        await (await asyncio.create_subprocess_shell(f"{sleep} && exit")).wait()


def test_a_late_step_leaves_no_subprocess():
    def living():
        return {each.pid for each in children() if is_running(each)}

    with stepwell.Pool(HungShell, 1, step_timeout=1) as pool:
        pool.reset()
        before = living()  # The worker, with its warden or its console.
        with pytest.raises(stepwell.EnvTimeout, match="was cancelled"):
            pool.step([1])
        pool.reset()
        wait_until(lambda: living() == before)


@pytest.mark.slow
def test_hung_threads_hold_up_no_step_and_do_not_pile_up():
    def hung(env):
        return sum(thread.name == "asyncio" for thread in threading.enumerate())

    with stepwell.Pool(HungThread, 1, step_timeout=1) as pool:
        for ending, left in (("was cancelled", 1), ("was cancelled", 2), ("killed", 0)):
            pool.reset()
            with pytest.raises(stepwell.EnvTimeout, match=ending):
                pool.step([1])
            pool.reset()
            assert pool.step([0]).obs.tolist() == [1]
            wait_until(lambda left=left: pool.call(hung) == [left])
