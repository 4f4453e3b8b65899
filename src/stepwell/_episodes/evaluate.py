"""`evaluate`: the returns, lengths and last infos of whole episodes, and nothing else of them."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from stepwell._batch import Batch, infos_of
from stepwell._envs.base import Envs
from stepwell._envs.internals import Outline, internals
from stepwell._episodes.arguments import check_pad, check_players, check_rules, check_wanted
from stepwell._episodes.evaluation import Evaluation
from stepwell._episodes.plan import Plan, Seeds
from stepwell._episodes.play import Run
from stepwell._episodes.player import UNSEEN, Ending, Recorder
from stepwell._episodes.policy import Policy
from stepwell._episodes.progress import counted
from stepwell._episodes.tasks import Task
from stepwell._episodes.worlds import Part
from stepwell._values.infos import Info, Infos
from stepwell._values.spaces import Array, count_nonzero


def evaluate(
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
    progress: bool = False,
) -> Evaluation:
    """Play the episodes that `collect` would, and return only their returns and lengths.

    The arguments and the errors are those of `collect`. A return is the sum of the rewards that the
    outermost wrapper pays. But where a source clips rewards or ends an episode with each life, as
    Atari's can, it is the unclipped score of a whole game.
    """
    check_players(envs, policy)
    policy = check_pad(envs, policy, pad)
    wanted = check_wanted(envs, episodes, seed, group_size, tasks)
    rules = check_rules(envs, max_episode_steps, on_failure, min_batch, in_workers)
    own_seed = internals(envs).origin.next_seed() if wanted.seed is None else wanted.seed
    plan = Plan(own_seed, wanted.group_size, wanted.tasks)
    indices = range(wanted.episodes)
    run = Run(envs, policy, _ScoreKeeper, indices, plan, rules)
    with counted(run.play(), wanted.total(indices), shown=progress) as played:
        scores = [score for _, by_agent in played for score in by_agent]
    scores.sort(key=lambda score: score.episode)
    return Evaluation(
        np.array([score.total for score in scores], np.float64),
        np.array([score.length for score in scores], np.int64),
        [score.info for score in scores],
        {score.episode: score.error for score in scores if score.error is not None},
        np.array([plan.group_of(score.episode) for score in scores], np.int64),
    )


class _Score(NamedTuple):
    episode: int
    total: Any
    length: int
    info: Info
    error: str | None


class _ScoreKeeper(Recorder[_Score]):
    def __init__(self, envs: Outline) -> None:
        self._totals = np.zeros((envs.num_envs, *envs.origin.reward_shape))
        self._game_step = envs.origin.source.game_step
        # Where each env's latest info lies. Few are ever read, so none is decoded before then.
        self._of_all: Sequence[Info] = Infos(envs.num_envs)  # The latest batch that had every env.
        self._since: dict[int, tuple[Sequence[Info], int]] = {}  # By env: later infos, and a row.

    def observe(self, batch: Batch, steps: Array) -> Array:
        is_whole = len(steps) == len(self._totals)
        infos = infos_of(batch).copy()  # The policy may change the batch's own.
        if is_whole and not count_nonzero(batch.interrupted):
            self._of_all, self._since = infos, {}
        else:
            for row, env in enumerate(batch.ids.tolist()):
                if not (batch.interrupted.item(row) and steps.item(row)):
                    self._since[env] = infos, row
        if self._game_step is None:
            if is_whole:
                self._totals += batch.rewards
            else:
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

    def finish(self, ending: Ending, part: Part) -> _Score:
        env = part.env
        if part.earned is not None:
            self._totals[env] = part.earned
        total, self._totals[env] = self._totals[env].tolist(), 0.0
        infos, row = self._since.get(env, (self._of_all, env))
        info = {} if part.length == UNSEEN else infos[row]
        error = ending.setback and ending.setback.text
        return _Score(ending.start.number, total, max(part.length, 0), info, error)
