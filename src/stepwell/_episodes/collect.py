"""`collect`: whole episodes, with everything that happened in them."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from typing import Literal, overload

from stepwell._envs.base import Envs
from stepwell._envs.internals import internals
from stepwell._episodes.arguments import Wanted, check_pad, check_players, check_rules, check_wanted
from stepwell._episodes.plan import Plan, Seeds
from stepwell._episodes.play import Rules, Run
from stepwell._episodes.policy import Policy
from stepwell._episodes.progress import counted
from stepwell._episodes.recorder import EpisodeRecorder
from stepwell._episodes.storing import open_store
from stepwell._episodes.tasks import Task
from stepwell._errors import UsageError
from stepwell._store.episode import Episode
from stepwell._store.folder import check_folder
from stepwell._store.reader import EpisodeStore


@overload
def collect(
    envs: Envs,
    policy: Policy | None = None,
    *,
    episodes: int | None = None,
    seed: Seeds = None,
    tasks: Iterable[Task] | None = None,
    group_size: int = 1,
    max_episode_steps: int | None = None,
    on_failure: Literal["raise", "record"] = "raise",
    min_batch: int | None = None,
    in_workers: bool = False,
    pad: bool = False,
    store: None = None,
    resume: bool = False,
    progress: bool = False,
) -> Sequence[Episode]: ...
@overload
def collect(
    envs: Envs,
    policy: Policy | None = None,
    *,
    episodes: int | None = None,
    seed: Seeds = None,
    tasks: Iterable[Task] | None = None,
    group_size: int = 1,
    max_episode_steps: int | None = None,
    on_failure: Literal["raise", "record"] = "raise",
    min_batch: int | None = None,
    in_workers: bool = False,
    pad: bool = False,
    store: str | os.PathLike[str],
    resume: bool = False,
    progress: bool = False,
) -> EpisodeStore: ...
def collect(
    envs: Envs,
    policy: Policy | None = None,
    *,
    episodes: int | None = None,
    seed: Seeds = None,
    tasks: Iterable[Task] | None = None,
    group_size: int = 1,
    max_episode_steps: int | None = None,
    on_failure: Literal["raise", "record"] = "raise",
    min_batch: int | None = None,
    in_workers: bool = False,
    pad: bool = False,
    store: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = False,
) -> Sequence[Episode]:
    """Play exactly `episodes` episodes, and return them in the order of their index.

    Episode k is in group k // `group_size`, and group g is reset with the gth seed and task. So
    where those determine an env, a deterministic policy or None gives the same episodes on any
    number of envs and workers. An interrupted episode is played again, three times at most.

    Args:
        envs: A pool, a view or a seat, in any state. Reset it before stepping it again.
        policy: From a `Batch` to one action per row, or to a `Decision`. None acts at random.
        episodes: How many to play. By default a group for each listed seed, or else each task.
        seed: An integer that the groups' seeds follow from, or a list with one per group. By
            default the next integer that follows from the pool's seed.
        tasks: Dicts, each the `options` of a group's resets. They are gone through in a cycle. An
            iterator is read as the groups begin.
        group_size: How many episodes in a row share a seed and a task.
        max_episode_steps: Truncates each episode at this length.
        on_failure: "record" keeps an episode that has used up its tries, with its `error`, and
            plays the rest.
        min_batch: Go on as soon as this many envs have answered. By default all are waited for.
        in_workers: Whether each worker calls a copy of the policy on its own envs, so that only
            finished episodes travel.
        pad: Whether the policy always gets a row for each env, in id order. Those that need no
            action have `episode_ids` of -1, and what it returns for them is dropped.
        store: A folder. Each episode is written there as it ends, and is not kept in memory.
        resume: Whether to add what is missing to a `store` that holds episodes, with its seed.
        progress: Whether to show a bar on stderr.

    Returns:
        The `Episode`s, one for each agent on a seat. With `store` they are an `EpisodeStore`.

    Raises:
        EnvError: An episode has used up its tries, under `on_failure="raise"`.
        StoreError: The store is damaged or cannot be written.
        UsageError: An argument is wrong, or `store` has episodes and cannot be resumed with these.
    """
    check_players(envs, policy)
    policy = check_pad(envs, policy, pad)
    wanted = check_wanted(envs, episodes, seed, group_size, tasks)
    rules = check_rules(envs, max_episode_steps, on_failure, min_batch, in_workers)
    if store is None:
        kept: list[Episode] = []
        play_episodes(envs, policy, wanted, rules, None, resume, progress, kept.extend)
        return in_order(kept)
    folder = check_folder(store)
    play_episodes(envs, policy, wanted, rules, folder, resume, progress, lambda episodes: None)
    return EpisodeStore(folder)


def in_order(episodes: list[Episode]) -> list[Episode]:
    return sorted(episodes, key=lambda episode: episode.index)


def play_episodes(
    envs: Envs,
    policy: Policy | None,
    wanted: Wanted,
    rules: Rules,
    store: str | os.PathLike[str] | None,
    resume: bool,
    progress: bool,
    deliver: Callable[[list[Episode]], None],
) -> None:
    """Store each episode as it ends, and then `deliver` it: on a seat, one for each agent."""
    if store is None and resume:
        raise UsageError("resume=True needs store=, the folder to resume.")
    with ExitStack() as stack:
        indices: Sequence[int] = range(wanted.episodes)
        seed, writer = wanted.seed, None
        if store is not None:
            folder, limit = check_folder(store), rules.max_episode_steps
            writer = stack.enter_context(open_store(folder, envs, wanted, limit, resume=resume))
            seed, indices = writer.seed, writer.missing(wanted.episodes)
        elif seed is None:
            seed = internals(envs).origin.next_seed()
        plan = Plan(seed, wanted.group_size, wanted.tasks)
        run = Run(envs, policy, EpisodeRecorder, indices, plan, rules)
        played = stack.enter_context(closing(run.play()))
        for index, by_agent in stack.enter_context(
            counted(played, wanted.total(indices), shown=progress)
        ):
            if writer is not None:
                writer.write(index, by_agent)
            deliver(by_agent)
