"""`astream`, and the episodes that fail alone: by their policy, or by `episode_timeout`."""

import asyncio
import contextlib
import itertools
import os
import time
import warnings

import psutil
import pytest

import stepwell
from stepwell import EnvTimeout, StallWarning, UsageError, acollect, astream, collect
from tests.agents.games import Pair
from tests.aio.envs import turns
from tests.episodes.tasks import Errand, steady
from tests.support.stores import assert_same
from tests.support.system import stop


@pytest.fixture
def pool():
    with stepwell.Pool(Errand, 2, workers=2, backend="thread") as pool:
        yield pool


async def calm(batch):
    return steady(batch)


def test_each_episode_comes_as_it_ends_and_is_stored(pool, tmp_path):
    async def main():
        others_came, came = asyncio.Event(), []

        async def policy(batch):
            if batch.episode_ids[0] == 0:
                await others_came.wait()
            return steady(batch)

        async for episode in astream(pool, policy, episodes=5, seed=0, store=tmp_path):
            came.append(episode)
            if len(came) == 4:
                others_came.set()
        return came

    came = asyncio.run(main())
    assert [episode.index for episode in came] == [1, 2, 3, 4, 0]
    assert_same([came[-1], *came[:-1]], collect(pool, steady, episodes=5, seed=0))
    assert_same(stepwell.EpisodeStore(tmp_path), [came[-1], *came[:-1]])


@pytest.mark.parametrize("stored", [False, True])
def test_a_task_may_wait_for_the_episode_before_it(pool, tmp_path, stored):
    async def main():
        lengths, seen = asyncio.Queue(), []
        lengths.put_nowait(1)

        async def curriculum():
            while (length := await lengths.get()) < 5:
                yield {"length": length}

        store = tmp_path if stored else None
        async for episode in astream(pool, calm, tasks=curriculum(), store=store):
            seen.append(len(episode))
            lengths.put_nowait(len(episode) + 1)
        return seen

    assert asyncio.run(main()) == [1, 2, 3, 4]


def test_it_does_not_run_far_ahead_and_leaving_ends_it(pool):
    read = itertools.count()

    async def main():
        tasks = ({"length": 1, "number": number} for number in read)
        async for episode in astream(pool, calm, tasks=tasks):
            await asyncio.sleep(0.01)
            if episode.index >= 9:
                break
        assert next(read) <= 10 + 4 * pool.num_envs
        assert len(await acollect(pool, calm, episodes=3)) == 3
        await turns()
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(main())


async def refused():
    raise ConnectionError("no server")


async def cancelled():
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


@pytest.mark.parametrize(
    ("fault", "timeout", "kind", "words"),
    [
        (refused, None, ConnectionError, "no server"),
        (cancelled, None, stepwell.Error, "raised CancelledError"),
        (lambda: asyncio.Event().wait(), 0.3, EnvTimeout, "episode_timeout=0.3"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*A thread cannot be killed")
def test_a_policy_that_fails_costs_one_episode(pool, tmp_path, fault, timeout, kind, words):
    async def policy(batch):
        if batch.episode_ids[0] == 1 and (timeout or batch.obs[0, 0] == 2):
            await fault()
        return steady(batch)

    options = {"tasks": [{"length": 4}] * 4, "seed": 0, "episode_timeout": timeout}
    with pytest.raises(kind, match=words):
        asyncio.run(acollect(pool, policy, **options))
    store = asyncio.run(acollect(pool, policy, on_failure="record", store=tmp_path, **options))
    failed = store[1]
    assert (len(store), failed.truncated, failed.failed_decision) == (4, True, None)
    assert words in failed.error
    if not timeout:  # On a busy machine the others might run out of time too.
        assert (len(failed), len(failed.obs)) == (2, 3)
        assert [episode.error is None for episode in store] == [True, False, True, True]


def test_a_policy_that_fails_on_a_seat_costs_one_episode():
    async def policy(batch):
        if batch.episode_ids[0] == 1:
            await refused()
        return [0]

    with stepwell.MultiAgentPool(Pair, 2, backend="thread") as pool:
        played = asyncio.run(acollect(pool.seat("a"), policy, episodes=4, on_failure="record"))
    assert {(each.index, len(each), bool(each.error)) for each in played} == {
        (0, 5, False), (1, 0, True), (2, 5, False), (3, 5, False)
    }  # fmt: skip


def test_mistakes_are_not_recorded_as_failures(pool):
    with pytest.raises(UsageError, match="must be `async def`"):
        asyncio.run(acollect(pool, steady, episodes=1, on_failure="record"))
    with pytest.raises(UsageError, match="episode_timeout"):
        asyncio.run(acollect(pool, episodes=1, episode_timeout=-1))


def test_a_policy_that_hangs_is_warned_of():
    async def policy(batch):
        await asyncio.Event().wait()

    pool = stepwell.Pool(Errand, 1, backend="thread", stall_after=0.1)
    with pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", StallWarning)
        warnings.filterwarnings("error", ".*the policy in episode 0")
        with pytest.raises(StallWarning):
            asyncio.run(acollect(pool, policy, episodes=1))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*timed out")
@pytest.mark.parametrize("on_error", ["raise", "restart", "replay"])
def test_an_env_that_hangs_fails_alone_and_holds_up_nothing(on_error):
    tasks = [{"length": 9}, {"length": 9, "fault": "freeze", "at": 2}, {"length": 3}]
    options = {"seed": 0, "on_failure": "record"}
    with stepwell.Pool(Errand, 2, workers=1, on_error=on_error) as pool:
        played = asyncio.run(acollect(pool, calm, tasks=tasks, episode_timeout=3, **options))
        whole = collect(pool, steady, tasks=[tasks[0], {}, tasks[2]], **options)
    assert_same(played[::2], whole[::2])
    assert "in step() (episode_timeout=3)" in played[1].error
    assert (len(played[1]), played[1].failed_decision.actions) == (1, whole[1].actions[1])


@pytest.mark.slow
def test_a_hung_env_that_a_stream_has_left_behind_is_still_ended():
    tasks = [{"length": 9, "fault": "freeze", "at": 1}, {"length": 1}]

    async def main():
        is_hung = asyncio.Event()

        async def policy(batch):
            is_hung.set() if batch.episode_ids[0] == 0 else await is_hung.wait()
            return [0]

        stream = astream(pool, policy, tasks=tasks, episode_timeout=3)
        async with contextlib.aclosing(stream):
            await anext(stream)

    with stepwell.Pool(Errand, 2, workers=2) as pool, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*episode_timeout=3")
        asyncio.run(main())
        assert len(collect(pool, steady, episodes=4, on_failure="record")) == 4


def test_a_reset_counts_against_the_episodes_time():
    class SlowToStart(Errand):
        def reset(self, **arguments):
            time.sleep(0.3)
            return super().reset(**arguments)

    pool = stepwell.Pool(SlowToStart, 1, backend="thread")
    with pool, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*A thread cannot be killed")
        run = acollect(pool, calm, episodes=1, episode_timeout=0.1, on_failure="record")
        assert "episode_timeout=0.1" in asyncio.run(run)[0].error


@pytest.mark.slow
def test_a_consumer_that_holds_the_loop_uses_up_no_episodes_time(pool):
    async def main():
        trained = asyncio.Event()

        async def policy(batch):
            if batch.episode_ids[0] == 1:
                await trained.wait()
            return steady(batch)

        async for episode in astream(pool, policy, episodes=2, episode_timeout=5):
            time.sleep(0 if trained.is_set() else 5.2)
            trained.set()
            assert episode.error is None

    asyncio.run(main())


@pytest.mark.slow
def test_a_worker_that_freezes_between_steps_holds_up_no_episode_for_ever():
    async def policy(batch):
        if batch.episode_ids[0] == 0:
            stop(worker.pid)
        return steady(batch)

    with stepwell.Pool(Errand, 1) as pool, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*no sign of life")
        worker = psutil.Process(pool.call(lambda env: os.getpid())[0])
        assert psutil.Process() in worker.parents()
        run = acollect(pool, policy, episodes=1, episode_timeout=2, on_failure="record")
        assert asyncio.run(run)[0].error
