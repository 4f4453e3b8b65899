"""`astream` and `acollect`: `collect` in a thread, with a policy that runs on the event loop."""

import asyncio
import contextvars
import os
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import aclosing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar, overload

from stepwell._aio.env import check_not_inline, holding_all
from stepwell._engines.python.async_env import run_for
from stepwell._envs.base import Envs
from stepwell._envs.internals import internals
from stepwell._episodes.arguments import check_players, check_rules, check_wanted
from stepwell._episodes.async_player import AsyncPlayer
from stepwell._episodes.collect import in_order, play_episodes
from stepwell._episodes.loop_side import AsyncPolicy, LoopSide
from stepwell._episodes.plan import Seeds
from stepwell._episodes.tasks import Task
from stepwell._pool.arguments import check_seconds
from stepwell._store.episode import Episode
from stepwell._store.folder import check_folder
from stepwell._store.reader import EpisodeStore

T = TypeVar("T")


@overload
async def acollect(
    envs: Envs,
    policy: AsyncPolicy | None = None,
    *,
    episodes: int | None = None,
    seed: Seeds = None,
    tasks: Iterable[Task] | AsyncIterable[Task] | None = None,
    group_size: int = 1,
    max_episode_steps: int | None = None,
    on_failure: Literal["raise", "record"] = "raise",
    episode_timeout: float | None = None,
    store: None = None,
    resume: bool = False,
    progress: bool = False,
) -> Sequence[Episode]: ...
@overload
async def acollect(
    envs: Envs,
    policy: AsyncPolicy | None = None,
    *,
    episodes: int | None = None,
    seed: Seeds = None,
    tasks: Iterable[Task] | AsyncIterable[Task] | None = None,
    group_size: int = 1,
    max_episode_steps: int | None = None,
    on_failure: Literal["raise", "record"] = "raise",
    episode_timeout: float | None = None,
    store: str | os.PathLike[str],
    resume: bool = False,
    progress: bool = False,
) -> EpisodeStore: ...
async def acollect(
    envs: Envs,
    policy: AsyncPolicy | None = None,
    *,
    episodes: int | None = None,
    seed: Seeds = None,
    tasks: Iterable[Task] | AsyncIterable[Task] | None = None,
    group_size: int = 1,
    max_episode_steps: int | None = None,
    on_failure: Literal["raise", "record"] = "raise",
    episode_timeout: float | None = None,
    store: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = False,
) -> Sequence[Episode]:
    """Play episodes with an `async def` policy, and return them as `collect` does.

    The arguments are those of `astream`, which yields the same episodes as they end.
    """
    folder = None if store is None else check_folder(store)
    stream = astream(
        envs, policy, episodes=episodes, seed=seed, tasks=tasks, group_size=group_size,
        max_episode_steps=max_episode_steps, on_failure=on_failure,
        episode_timeout=episode_timeout, store=folder, resume=resume, progress=progress,
    )  # fmt: skip
    async with aclosing(stream):
        kept = [episode async for episode in stream if folder is None]
    if folder is None:
        return in_order(kept)
    return (await asyncio.shield(_in_thread(partial(EpisodeStore, folder)))).result()


async def astream(
    envs: Envs,
    policy: AsyncPolicy | None = None,
    *,
    episodes: int | None = None,
    seed: Seeds = None,
    tasks: Iterable[Task] | AsyncIterable[Task] | None = None,
    group_size: int = 1,
    max_episode_steps: int | None = None,
    on_failure: Literal["raise", "record"] = "raise",
    episode_timeout: float | None = None,
    store: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = False,
) -> AsyncGenerator[Episode, None]:
    """Play the episodes that `collect` would, and yield each as it ends.

    The arguments that are not listed here, and the errors, are those of `collect`. The backend
    cannot be "inline". No episode begins while as many wait to be taken as there are envs.

    On a pool or a view it first waits in line for every env, as `acquire` does for one. When it
    is left, is cancelled or fails, the policy's calls are cancelled, and the store can be resumed.

    Args:
        policy: An `async def` function from a `Batch` of one row to a list of one action, or to a
            `Decision`. The calls for all envs run at once. None acts at random.
        tasks: As for `collect`, or an async iterator, which is read as envs come free.
        episode_timeout: Seconds for a whole episode, its reset and the policy's
            included. A worker whose env spends that long in one reset or step is killed.
        on_failure: "record" also keeps an episode whose policy raised, or whose time ran out.
    """
    check_players(envs, policy)
    check_not_inline(internals(envs).origin.backend, "acollect() or astream()")
    timeout, base = check_seconds(episode_timeout, "episode_timeout"), internals(envs).base
    side = LoopSide(policy, base.driver.wake, most_waiting=envs.num_envs)

    def play() -> None:
        wanted = check_wanted(envs, episodes, seed, group_size, tasks, side.stream_of)
        rules = check_rules(envs, max_episode_steps, on_failure, min_batch=1, in_workers=False)
        make_player = partial(AsyncPlayer, side, timeout, rules.records_failures)
        rules = replace(rules, make_player=make_player, may_begin=side.has_room)
        play_episodes(envs, policy, wanted, rules, store, resume, progress, side.deliver)

    async with nullcontext() if internals(envs).seat else holding_all(base):
        playing = _in_thread(play, "astream")
        try:
            while (episode := await side.next_episode(playing)) is not None:
                if timeout:
                    side.pause_time()
                yield episode
            playing.result().result()
        finally:
            side.cancel()
            await _outlast(playing, _in_thread(side.stop_player))
            await asyncio.gather(*side.tasks, return_exceptions=True)


def _in_thread(work: Callable[[], T], name: str = "stepwell-astream") -> asyncio.Future[Future[T]]:
    """Run `work` in a new daemon thread. The loop's executor can be full, and delays the exit.

    The seats' search for deadlocks ignores threads whose names begin with "stepwell-".
    """
    over, run = asyncio.get_running_loop().create_future(), contextvars.copy_context().run
    threading.Thread(target=run, args=[run_for, over, work], name=name, daemon=True).start()
    return over


async def _outlast(*futures: asyncio.Future[Any]) -> None:
    """Wait for these threads even if cancelled, since they use the envs and the store."""
    ended = asyncio.gather(*futures)
    try:
        await asyncio.shield(ended)
    except asyncio.CancelledError:
        while not ended.done():
            with suppress(asyncio.CancelledError):
                await asyncio.shield(ended)
        raise
