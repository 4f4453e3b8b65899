"""`collect`: whole episodes, with everything that happened in them."""

from collections.abc import Sequence
from operator import attrgetter

from stepwell._episodes.arguments import check_limit, check_players, check_run_seed
from stepwell._episodes.episode import Episode
from stepwell._episodes.play import Player
from stepwell._episodes.policy import Policy
from stepwell._episodes.progress import counted
from stepwell._episodes.tape import EpisodeRecorder
from stepwell._pool.arguments import check_count
from stepwell._pool.envs import Envs


def collect(
    envs: Envs,
    policy: Policy | None = None,
    *,
    episodes: int,
    seed: int | None = None,
    max_episode_steps: int | None = None,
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
        progress: Whether to show a bar on stderr.
    """
    check_players(envs, policy)
    indices = range(check_count(episodes, "episodes"))
    limit, seed = check_limit(max_episode_steps), check_run_seed(envs, seed)
    if seed is None:
        seed = envs._origin.next_seed()
    player = Player(
        envs, policy, EpisodeRecorder(envs), indices, seed=seed, max_episode_steps=limit
    )
    with counted(player.play(), len(indices), shown=progress) as played:
        return sorted(played, key=attrgetter("index"))
