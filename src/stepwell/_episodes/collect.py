"""`collect`: whole episodes, with everything that happened in them."""

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import overload

from stepwell._episodes.arguments import check_limit, check_players, check_run_seed
from stepwell._episodes.episode import Episode
from stepwell._episodes.policy import Policy
from stepwell._episodes.progress import counted
from stepwell._episodes.seats import play_episodes
from stepwell._episodes.store.folder import check_folder
from stepwell._episodes.store.reader import EpisodeStore
from stepwell._episodes.store.writer import open_writer
from stepwell._episodes.tape import EpisodeRecorder
from stepwell._errors import UsageError
from stepwell._pool.arguments import check_count
from stepwell._pool.envs import Envs


@overload
def collect(
    envs: Envs,
    policy: Policy | None = None,
    *,
    episodes: int,
    seed: int | None = None,
    max_episode_steps: int | None = None,
    store: None = None,
    resume: bool = False,
    progress: bool = False,
) -> Sequence[Episode]: ...
@overload
def collect(
    envs: Envs,
    policy: Policy | None = None,
    *,
    episodes: int,
    seed: int | None = None,
    max_episode_steps: int | None = None,
    store: str | os.PathLike[str],
    resume: bool = False,
    progress: bool = False,
) -> EpisodeStore: ...
def collect(
    envs: Envs,
    policy: Policy | None = None,
    *,
    episodes: int,
    seed: int | None = None,
    max_episode_steps: int | None = None,
    store: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = False,
) -> Sequence[Episode]:
    """Play exactly `episodes` episodes, and return them in the order of their index.

    Episode k is reset with the kth seed that follows from `seed`. So where its seed determines
    an env, a deterministic policy or None gives the same episodes on any number of envs and
    workers. An interrupted episode is played again, three times at most.

    Args:
        envs: A pool, a view or a seat, in any state. Reset it before stepping it again.
        policy: From a `Batch` to one action per row, or to a `Decision`. None acts at random.
        episodes: How many to play.
        seed: By default the next one that follows from the pool's.
        max_episode_steps: Truncates each episode at this length.
        store: A folder. Each episode is written there as it ends, and is not kept in memory.
        resume: Whether to add what is missing to a `store` that holds episodes, with its seed.
        progress: Whether to show a bar on stderr.
    """
    check_players(envs, policy)
    count = check_count(episodes, "episodes")
    limit, seed = check_limit(max_episode_steps), check_run_seed(envs, seed)

    def playing(
        indices: Sequence[int], seed: int
    ) -> AbstractContextManager[Iterable[tuple[int, list[Episode]]]]:
        recorder = EpisodeRecorder(envs)
        played = play_episodes(envs, policy, recorder, indices, seed=seed, max_episode_steps=limit)
        return counted(played, len(indices), shown=progress)

    if store is None:
        if resume:
            raise UsageError("resume=True needs store=, the folder to resume.")
        with playing(range(count), envs._origin.next_seed() if seed is None else seed) as played:
            return [episode for _, by_agent in sorted(played) for episode in by_agent]

    folder = check_folder(store)
    with open_writer(folder, envs, seed=seed, max_episode_steps=limit, resume=resume) as writer:
        with playing(writer.missing(count), writer.seed) as played:
            for index, by_agent in played:
                writer.write(index, by_agent)
        return EpisodeStore(folder)
