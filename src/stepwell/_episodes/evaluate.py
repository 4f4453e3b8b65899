"""`evaluate`: the returns and lengths of whole episodes, and nothing else of them."""

from typing import NamedTuple

import numpy as np

from stepwell._batch import Batch
from stepwell._episodes.arguments import check_limit, check_players, check_run_seed
from stepwell._episodes.evaluation import Evaluation
from stepwell._episodes.play import Ending, Recorder
from stepwell._episodes.policy import Policy
from stepwell._episodes.progress import counted
from stepwell._episodes.seats import play_episodes
from stepwell._pool.arguments import check_count
from stepwell._pool.envs import Envs
from stepwell._transport.spaces import Array


def evaluate(
    envs: Envs,
    policy: Policy | None = None,
    *,
    episodes: int,
    seed: int | None = None,
    max_episode_steps: int | None = None,
    progress: bool = False,
) -> Evaluation:
    """Play the episodes that `collect` would with these arguments, but keep no observations.

    Where a source clips rewards or ends an episode with each life, as Atari's can, the returns
    are the unclipped scores of whole games.
    """
    check_players(envs, policy)
    indices = range(check_count(episodes, "episodes"))
    limit, seed = check_limit(max_episode_steps), check_run_seed(envs, seed)
    if seed is None:
        seed = envs._origin.next_seed()
    keeper = _ScoreKeeper(envs)
    playing = play_episodes(envs, policy, keeper, indices, seed=seed, max_episode_steps=limit)
    with counted(playing, len(indices), shown=progress) as played:
        scores = [score for _, by_agent in sorted(played) for score in by_agent]
    return Evaluation(
        np.array([score.total for score in scores], np.float64),
        np.array([score.length for score in scores], np.int64),
    )


class _Score(NamedTuple):
    episode: int
    total: float
    length: int


class _ScoreKeeper(Recorder[_Score]):
    def __init__(self, envs: Envs) -> None:
        self._totals = np.zeros(envs.num_envs)
        self._game_step = envs._origin.source.game_step

    def observe(self, batch: Batch, steps: Array) -> Array:
        if self._game_step is None:
            self._totals[batch.ids] += batch.rewards
            return batch.done
        over = batch.truncated.copy()
        for row in np.flatnonzero(~batch.first & ~batch.interrupted).tolist():
            reward, game_over = self._game_step(batch.infos[row])
            self._totals[batch.ids[row]] += reward
            over[row] |= bool(game_over)
        return over

    def note_answer(self, ids: Array, steps: Array, answer: object) -> None:
        pass

    def discard(self, env: int) -> None:
        self._totals[env] = 0.0

    def finish(self, ending: Ending) -> _Score:
        score = _Score(ending.index, self._totals.item(ending.env), ending.length)
        self.discard(ending.env)
        return score
