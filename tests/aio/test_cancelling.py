"""Cancellation and faults under `acquire`: no env is lost, and no reply goes astray."""

import asyncio
import contextlib
import gc
import random
import warnings
from functools import partial

import pytest

import stepwell
from stepwell import EnvError, EnvTimeout, StallWarning, WorkerDied
from tests.aio.envs import Obedient, fail, nap, reached, turns, where
from tests.support.envs import Gate, freeze, kill_own_process
from tests.support.system import KILLED


async def assert_all_are_free(pool):
    async with contextlib.AsyncExitStack() as stack:
        envs = [await stack.enter_async_context(pool.acquire()) for _ in range(pool.num_envs)]
        assert sorted(env.id for env in envs) == list(range(pool.num_envs))
        for env in envs:
            await env.reset(options={"task": "last"})
            assert (await env.step("x"))[0] == "last:1:x"


def steps_so_far(env):
    return env.t


@pytest.mark.parametrize("kind", [pytest.param("process", marks=pytest.mark.slow), "thread"])
def test_cancelling_at_random(kind):
    rng, holders, outcomes = random.Random(0), {}, []

    async def cancel_soon(task):
        await (turns(rng.randrange(8)) if rng.random() < 0.5 else asyncio.sleep(rng.random() / 500))
        task.cancel()

    async def play(pool, number):
        async with pool.acquire() as env:
            assert holders.setdefault(env.id, number) == number
            try:
                if number % 3 == 0:
                    helpers.create_task(cancel_soon(asyncio.current_task()))
                assert (await env.reset(options={"task": number}))[0] == f"{number}:0"
                for _ in range(4):
                    seconds = rng.random() / 5000
                    step = asyncio.create_task(env.step(partial(nap, seconds)))
                    if rng.random() < 0.3:
                        helpers.create_task(cancel_soon(step))
                    await asyncio.wait([step])
                    outcomes.append(step.cancelled())
                    count = await env.call(steps_so_far)
                    assert step.cancelled() or step.result()[0] == f"{number}:{count}:{seconds}"
            finally:
                del holders[env.id]

    async def main(pool):
        async with helpers:
            tasks = [helpers.create_task(play(pool, number)) for number in range(120)]
            for task in rng.sample(tasks, 30):  # Most of these still wait for an env.
                await cancel_soon(task)
        outcomes.extend(task.cancelled() for task in tasks)
        await assert_all_are_free(pool)

    helpers = asyncio.TaskGroup()
    with stepwell.Pool(Obedient, 6, workers=2, backend=kind) as pool:
        asyncio.run(main(pool))
    assert set(outcomes) == {True, False}


def test_a_busy_env_is_not_handed_out(tmp_path):
    gate = Gate(tmp_path)

    async def stuck(pool):
        async with pool.acquire() as env:
            await env.reset()
            await env.step(gate)

    async def free_id(pool):
        async with pool.acquire() as env:
            return env.id

    async def main(pool):
        task = asyncio.create_task(stuck(pool))
        await reached(gate)
        task.cancel()
        waiting = asyncio.create_task(free_id(pool.view([0])))
        assert [await free_id(pool) for _ in range(5)] == [1] * 5
        assert task.cancelled()
        assert not waiting.done()
        gate.open()
        await waiting

    with stepwell.Pool(Obedient, 2, workers=2, backend="thread") as pool:
        asyncio.run(main(pool))


def test_a_loop_that_is_dropped_gives_its_envs_back():
    async def hold(pool, held):
        async with pool.acquire():
            held.set_result(None)
            await asyncio.Event().wait()

    with stepwell.Pool(Obedient, 1, backend="thread") as pool:
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)  # It tells of the task that never ended.
        held = loop.create_future()
        loop.call_soon(loop.create_task, hold(pool, held))
        loop.run_until_complete(held)
        loop.close()
        gc.collect()
        asyncio.run(assert_all_are_free(pool))


@pytest.mark.slow
def test_a_fault_is_its_calls_error_and_the_env_is_rebuilt():
    async def main(pool):
        for fault, kind in [(fail, EnvError), (kill_own_process, WorkerDied), (freeze, EnvTimeout)]:
            async with pool.view([1]).acquire() as env:
                await env.reset()
                with pytest.raises(kind, match="env 0") as caught:
                    await env.step(fault)
                assert (type(caught.value), caught.value.ids) == (kind, [0])
            async with pool.view([1]).acquire() as env:
                assert await env.call("has_failed") is False
            await assert_all_are_free(pool)
        assert pool.stats().restarts.tolist() == [2, 3]

    with stepwell.Pool(Obedient, 2, workers=1, step_timeout=2) as pool:
        asyncio.run(main(pool))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(?s).*Re(play|start)ing:RuntimeWarning")
def test_under_replay_a_fault_touches_no_other_episode():
    async def play(pool, number):
        async with pool.acquire() as env:
            assert await env.call("has_failed") is False
            await env.reset(options={"task": number})
            for t in range(1, 4):
                fault = {(1, 2): kill_own_process, (3, 2): fail, (7, 3): fail}.get((number, t))
                obs, _, _, truncated, _ = await env.step(fault or "x")
                if truncated:
                    return number
                assert obs == f"{number}:{t}:x"
        return None

    async def main(pool):
        return await asyncio.gather(*(play(pool, number) for number in range(12)))

    with stepwell.Pool(Obedient, 3, workers=1, on_error="replay") as pool:
        assert [number for number in asyncio.run(main(pool)) if number] == [1, 3, 7]


def gate_then(gate, fault, env):
    gate(env)
    fault(env)


def test_a_fault_that_nobody_awaits_is_a_warning(tmp_path):
    gate = Gate(tmp_path)

    async def main(pool):
        async with pool.acquire() as env:
            await env.reset()
            worker = await env.call(where)
            step = asyncio.create_task(env.step(partial(gate_then, gate, kill_own_process)))
            await reached(gate)
            step.cancel()
        gate.open()
        async with pool.acquire() as env:
            assert await env.call(where) != worker

    told = pytest.warns(RuntimeWarning, match=f"{KILLED}.*\nNo coroutine awaited")
    with stepwell.Pool(Obedient, 1) as pool, told:
        asyncio.run(main(pool))


def test_such_a_warning_as_an_error_is_not_the_next_holders(tmp_path, capsys):
    gate = Gate(tmp_path)

    async def main(pool):
        async with pool.acquire() as env:
            await env.reset()
            step = asyncio.create_task(env.step(partial(gate_then, gate, fail)))
            await reached(gate)
            step.cancel()
        gate.open()
        await assert_all_are_free(pool)

    with stepwell.Pool(Obedient, 1, backend="thread") as pool:
        asyncio.run(main(pool))
    assert "RuntimeWarning: env 0 failed in step()" in capsys.readouterr().err


def test_a_warning_that_is_an_error_is_raised_by_its_own_env(tmp_path):
    gate = Gate(tmp_path)

    async def main(pool):
        async with pool.acquire() as slow, pool.acquire() as failing:
            await asyncio.gather(slow.reset(), failing.reset())
            step = asyncio.create_task(slow.step(gate))
            await reached(gate)
            with pytest.raises(RuntimeWarning, match="Restarting env 1"):
                await failing.step(fail)
            with warnings.catch_warnings(action="ignore"):
                await failing.reset()
                assert (await failing.step(fail))[3] is True  # Truncated.
            gate.open()
            assert (await step)[0] == "None:1:None"

    with stepwell.Pool(Obedient, 2, workers=2, backend="thread", on_error="restart") as pool:
        asyncio.run(main(pool))


def test_a_stall_is_told_while_other_envs_go_on(tmp_path):
    gate = Gate(tmp_path)

    async def main(pool, told):
        async with pool.acquire() as slow, pool.acquire() as quick:
            await asyncio.gather(slow.reset(), quick.reset())
            step = asyncio.create_task(slow.step(gate))
            while not any("step() of env 0" in str(each.message) for each in told):
                await quick.step("x")
            gate.open()
            await step

    pool = stepwell.Pool(Obedient, 2, workers=2, backend="thread", stall_after=0.1)
    with pool, pytest.warns(StallWarning) as told:
        asyncio.run(main(pool, told))
