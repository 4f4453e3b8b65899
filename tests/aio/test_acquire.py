"""`acquire`: who gets which env, what its calls return, and what they refuse."""

import asyncio
import threading
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import stepwell
from stepwell import UsageError
from tests.agents.games import Pair
from tests.aio.envs import Obedient, reached, turns, where
from tests.support import inside
from tests.support.envs import Counter, Echo, Gate, Walk
from tests.support.processes import wait_until


@pytest.fixture(scope="module", params=["process", "thread"])
def pool(request):
    with stepwell.Pool(Obedient, 4, workers=2, backend=request.param) as pool:
        yield pool


def threads(env, count, **options):
    return stepwell.Pool(env, count, backend="thread", **options)


@pytest.fixture
def unused():
    """In a pool that has just been used, the envs go out in the order in which they came back."""
    with threads(Obedient, 4, workers=2) as pool:
        yield pool


async def episode(envs, task, steps=3):
    async with envs.acquire() as env:
        seen = [(await env.reset(options={"task": task}))[0]]
        return seen + [(await env.step(f"a{task}"))[0] for _ in range(steps)]


def expected(task, steps=3):
    return [f"{task}:0"] + [f"{task}:{t}:a{task}" for t in range(1, steps + 1)]


async def many(envs, count):
    results = await asyncio.gather(*(episode(envs, task) for task in range(count)))
    assert results == [expected(task) for task in range(count)]


def test_many_tasks_share_few_envs_and_the_loop_may_change(pool, no_patrol):
    for _ in range(2):
        asyncio.run(many(pool, 100))
    wait_until(lambda: "stepwell-asyncio" not in [each.name for each in threading.enumerate()])
    assert pool.reset().obs == ("None:0",) * 4


def test_loops_in_two_threads_and_a_plain_view_share_a_pool(pool):
    shared, own = pool.view([0, 1, 2]), pool.env(3)

    def plain():
        for task in range(50):
            own.reset(options={"task": task})
            assert own.step("x")[0] == f"{task}:1:x"

    async def main():
        elsewhere = asyncio.to_thread(lambda: asyncio.run(many(pool.view([2, 1]), 50)))
        await asyncio.gather(many(shared, 50), elsewhere, asyncio.to_thread(plain))

    asyncio.run(main())


def test_the_calls_are_those_of_a_plain_env():
    async def main(pool):
        plain = Walk(3)
        async with pool.acquire() as env:
            np.testing.assert_equal(await env.reset(seed=5), plain.reset(seed=5))
            for action in (0, 1, 1):
                result = await env.step(action)
                np.testing.assert_equal(result, plain.step(action))
            assert [type(each) for each in result[1:]] == [float, bool, bool, dict]
            assert await env.call("t") == await env.call(lambda env, by: env.t * by, by=1) == 3
            with pytest.raises(UsageError, match="ended"):  # There is no autoreset.
                await env.step(0)
            with pytest.raises(AttributeError, match="missing"):
                await env.call("missing")
        with pytest.raises(UsageError, match="given back"):
            await env.reset()

    with threads(Walk, 2, env_kwargs={"length": 3}) as pool:
        asyncio.run(main(pool))


def test_a_snapshot_branches_into_other_envs():
    async def branch(pool, saved, seed):
        async with pool.acquire() as env:
            obs, _ = await env.restore(saved, seed=seed)
            return obs.item(), (await env.step(1))[0].item()

    async def main(pool):
        async with pool.acquire() as env:
            with pytest.raises(UsageError, match="no snapshot"):
                await env.snapshot()
            with pytest.raises(UsageError, match="snapshot"):
                await env.restore(b"none")
            await env.reset()
            before, saved = (await env.step(0))[0].item(), await env.snapshot()
            after = (await env.step(1))[0].item()
        branches = await asyncio.gather(*(branch(pool, saved, s) for s in (None, None, 1, 1, 2)))
        assert branches[:2] == [(before, after)] * 2
        assert branches[2] == branches[3]
        assert len(set(branches)) == 3
        return saved, before

    with threads(Walk, 3) as pool:
        saved, before = asyncio.run(main(pool))
        assert pool.restore(saved).obs.tolist() == [[before]] * 3


def test_nested_actions_are_copied_when_they_are_given():
    space = spaces.Dict(
        a=spaces.Box(0, 9, (2,)), b=spaces.Tuple([spaces.Sequence(spaces.Discrete(9))])
    )
    action = {"a": np.zeros(2, np.float32), "b": ([0],)}

    async def play(pool, number):
        async with pool.acquire() as env:
            await env.reset()
            action["a"][:] = action["b"][0][0] = number
            obs = (await env.step(action))[0]
            assert (obs["a"].tolist(), obs["b"]) == ([number] * 2, ([number],))

    async def main(pool):
        await asyncio.gather(*(play(pool, number) for number in range(8)))

    with threads(partial(Echo, space), 8, workers=1) as pool:
        asyncio.run(main(pool))


def test_waiters_are_served_in_order_across_views(unused):
    order = []

    async def wait(envs, number):
        async with envs.acquire() as env:
            order.append((number, env.id))
            await turns()

    async def main():
        one, both = unused.view([3]), unused.view([2, 3])
        async with both.acquire():
            await asyncio.gather(*(wait([one, both][n % 3 == 1], n) for n in range(9)))

    asyncio.run(main())
    assert order == [(number, int(number % 3 == 1)) for number in range(9)]


def test_a_few_coroutines_are_spread_over_the_workers(unused):
    async def main():
        async with unused.acquire() as first, unused.acquire() as second:
            return first.id, second.id

    assert asyncio.run(main()) == (0, 2)


def test_calls_of_one_turn_are_one_request(monkeypatch):
    async def play(pool, together):
        async with pool.acquire() as env:
            await env.reset()
            await together.wait()
            await env.step(0)

    async def main(pool):
        together = asyncio.Barrier(16)
        await asyncio.gather(*(play(pool, together) for _ in range(16)))

    with threads(Counter, 16) as pool:
        asyncio.run(main(pool))
        assert len(set(inside.ledger(pool).tickets)) == 1


def test_a_refused_call_spoils_no_other_of_its_turn():
    async def main(view):
        async with view.acquire() as a, view.acquire() as b, view.acquire() as c:
            await asyncio.gather(a.reset(), b.reset())
            calls = a.step(1), b.step(7), c.step(0), a.step(0)
            good, *refused = await asyncio.gather(*calls, return_exceptions=True)
            assert good[0] == 1
            assert [type(each) for each in refused] == [UsageError] * 3
            assert f"env {b.id} is out of range" in str(refused[0])
            assert f"env {c.id}: new" in str(refused[1])
            assert "another coroutine" in str(refused[2])
            assert (await b.step(0))[0] == 1

    with threads(Counter, 6) as pool:
        asyncio.run(main(pool.view([5, 4, 3])))


def test_a_slow_step_or_call_holds_up_no_other_worker(pool, tmp_path):
    async def main():
        for name in ("step", "call"):
            gate = Gate(tmp_path, name)
            async with pool.view([0]).acquire() as env:
                await env.reset()
                slow = asyncio.create_task(getattr(env, name)(gate))
                await reached(gate)
                await many(pool.view([2, 3]), 5)
                gate.open()
                await slow

    asyncio.run(main())


def test_the_loop_never_waits_for_the_pools_lock(pool):
    """Another thread holds it for as long as it takes to start a worker."""
    held, may_go = threading.Event(), threading.Event()

    def hold():
        with inside.lock(pool):
            held.set()
            assert may_go.wait(30)

    async def main():
        async with pool.acquire() as env:
            await env.reset()
            holder = asyncio.create_task(asyncio.to_thread(hold))
            await asyncio.to_thread(held.wait)
            calls = asyncio.gather(env.step("x"), env.call(where), episode(pool, 1))
            await turns(20)
            may_go.set()
            await asyncio.gather(holder, calls)

    asyncio.run(main())


@pytest.mark.parametrize("closed", ["pool", "view"])
def test_closing_ends_every_wait(closed, tmp_path):
    gate = Gate(tmp_path)

    async def stuck(view):
        async with view.acquire() as env:
            await env.reset()
            await env.step(gate)

    async def main(pool, view):
        tasks = [asyncio.create_task(stuck(view)) for _ in range(3)]
        await reached(gate)
        closing = asyncio.create_task(asyncio.to_thread({"pool": pool, "view": view}[closed].close))
        errors = await asyncio.gather(*tasks, return_exceptions=True)
        gate.open()
        await closing
        assert [type(each) for each in errors] == [stepwell.Closed] * 3
        with pytest.raises(stepwell.Closed, match=closed):
            await episode(view, 0)
        if closed == "view":
            await many(pool, 3)

    with threads(Obedient, 1) as pool:
        asyncio.run(main(pool, pool.view()))


@pytest.mark.parametrize(
    "use",
    [
        lambda pool: pool.reset(),
        lambda pool: pool.step(["other"]),
        lambda pool: pool.restore(pool.snapshot()),
        lambda pool: stepwell.evaluate(pool, episodes=1, max_episode_steps=1, in_workers=True),
    ],
    ids=["reset", "step", "restore", "evaluate"],
)
def test_a_holder_does_not_go_on_with_an_episode_that_was_moved_from_outside(use):
    async def main(pool):
        async with pool.acquire() as env:
            await env.reset(options={"task": 1})
            pool.set_attr("t", [4]), pool.snapshot()
            assert (await env.step("a"))[0] == "1:5:a"
            use(pool)
            for call in (env.step("a"), env.call(lambda env: env.t), env.snapshot()):
                with pytest.raises(UsageError, match="env 0 was reset or stepped through its pool"):
                    await call
            await env.reset(options={"task": 2})
            assert (await env.step("a"))[0] == "2:1:a"

    with threads(Obedient, 1) as pool:
        asyncio.run(main(pool))


def test_a_reset_from_outside_ends_the_wait(tmp_path):
    gate = Gate(tmp_path)

    async def main(pool):
        async with pool.acquire() as env:
            await env.reset()
            step = asyncio.create_task(env.step(gate))
            await reached(gate)
            pool.async_reset()
            with pytest.raises(UsageError, match="env 0 was reset"):
                await step
            gate.open()

    with threads(Obedient, 1) as pool:
        asyncio.run(main(pool))


def test_inline_pools_and_seats_are_refused():
    with stepwell.Pool(Counter, 1, backend="inline") as pool:
        with pytest.raises(UsageError, match=r"acquire.*inline.*backend='thread'"):
            pool.acquire()
        with pytest.raises(UsageError, match=r"acollect.*inline.*backend='thread'"):
            asyncio.run(stepwell.acollect(pool, episodes=1))
    with stepwell.MultiAgentPool(Pair, 1, backend="inline") as pool:
        seat = pool.seat("a")
        with pytest.raises(UsageError, match="acollect"):
            seat.acquire()
