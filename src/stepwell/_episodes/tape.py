"""Records the steps of many envs with one array operation per column, and cuts episodes out."""

import numpy as np

from stepwell._batch import Batch
from stepwell._episodes.episode import Episode
from stepwell._episodes.play import Ending, Recorder
from stepwell._episodes.policy import AnswerColumns
from stepwell._pool.envs import Envs
from stepwell._transport.spaces import Array, Layout, object_column

_PAGE = 64


class Tape:
    """Each env writes on a page of a few steps, and full pages are put aside.

    One array as long as the longest episode would be simpler, but would take that much memory
    for every env.
    """

    def __init__(self, num_envs: int) -> None:
        self._pages: list[Array] = []  # One per column, once the first write has shown them.
        self._full: list[list[list[Array]]] = [[] for _ in range(num_envs)]

    def write(self, ids: Array, steps: Array, columns: list[Array]) -> None:
        if not self._pages:
            count = len(self._full)
            self._pages = [np.empty((count, _PAGE, *c.shape[1:]), c.dtype) for c in columns]
        lines = steps % _PAGE
        for page, column in zip(self._pages, columns, strict=True):
            page[ids, lines] = column
        for env in ids[lines == _PAGE - 1].tolist():
            self._full[env].append([page[env].copy() for page in self._pages])

    def cut(self, env: int, count: int) -> list[Array]:
        """Take the `count` steps that the env has written."""
        last, full = [page[env, : count % _PAGE] for page in self._pages], self._full[env]
        if not full:
            return [column.copy() for column in last]
        self.erase(env)
        return [np.concatenate(parts) for parts in zip(*full, last, strict=True)]

    def erase(self, env: int) -> None:
        self._full[env] = []


class EpisodeRecorder(Recorder[Episode]):
    def __init__(self, envs: Envs) -> None:
        self._layout = Layout(envs.observation_space)
        self._answers = AnswerColumns(envs.action_space)
        self._seen, self._done = Tape(envs.num_envs), Tape(envs.num_envs)
        self._no_infos = np.full(envs.num_envs, None)

    def observe(self, batch: Batch, steps: Array) -> Array:
        empty = batch._infos.all_empty
        infos = self._no_infos[: len(steps)] if empty else object_column(batch.infos)
        self._seen.write(batch.ids, steps, [batch.rewards, infos, *batch._columns])
        return batch.done

    def note_answer(self, ids: Array, steps: Array, answer: object) -> None:
        self._done.write(ids, steps, self._answers.split(answer, ids))

    def discard(self, env: int) -> None:
        self._seen.erase(env)
        self._done.erase(env)

    def finish(self, ending: Ending) -> Episode:
        rewards, infos, *obs = self._seen.cut(ending.env, ending.length + 1)
        actions, extras = self._answers.unzip(self._done.cut(ending.env, ending.length))
        return Episode(
            ending.index,
            ending.seed,
            self._layout.batch(obs),
            [{} if info is None else info for info in infos.tolist()],
            self._answers.layout.batch(actions),
            rewards[1:],
            extras,
            ending.terminated,
            ending.truncated,
            ending.agent,
        )
