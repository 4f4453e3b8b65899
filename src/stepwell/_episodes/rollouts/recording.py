"""The loop that plays and records one rollout, be it in the caller or in a worker."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stepwell._batch import Batch, columns_of, states_of, step_columns_of, step_infos_of
from stepwell._envs.internals import Outline
from stepwell._episodes.extras import as_ragged
from stepwell._episodes.policy import AnswerColumns, Policy, actions_of
from stepwell._episodes.rollouts.rollout import Rollout
from stepwell._episodes.rollouts.tasks import Tasks
from stepwell._values.columns import put
from stepwell._values.copies import with_own_objects
from stepwell._values.infos import Info, Infos
from stepwell._values.spaces import Array, Layout

Step = Callable[[Any, Any], Batch]  # As `Envs.step` with an autoreset: from actions and ids.


class Recorder:
    """Plays and records rollouts.

    A seat's batch may lack some rows. Such a row's transition is recorded when its reply comes.
    """

    def __init__(self, envs: Outline, steps: int) -> None:
        self._steps, self._num_envs, self._is_seat = steps, envs.num_envs, envs.agents is not None
        self._layout, self._answers = Layout(envs.observation_space), AnswerColumns(envs)
        self._is_plain = not (self._is_seat or self._layout.has_pickled)
        self.awaited = np.zeros(envs.num_envs, np.bool_)  # A seat's rows that have been acted on.
        self._seen, self._decided = _Latest(envs.num_envs), _Latest(envs.num_envs)

    def play(self, policy: Policy, step: Step, tasks: Tasks, batch: Batch) -> tuple[Rollout, Batch]:
        """Play on from `batch`. Also return the batch to go on from."""
        count, answers, is_seat = self._num_envs, self._answers, self._is_seat
        before, outcomes = _Columns(self._steps, count), _Columns(self._steps, count)
        decided = _RaggedColumns(self._steps, count)
        running = [] if tasks.running is None else [tasks.running]
        infos: list[Sequence[Info]] = []
        ids, is_plain = np.arange(count), self._is_plain
        for t in range(self._steps):
            # The batch is the policy's to change, so it is written down first.
            columns = [batch.first, *running, *(columns_of(batch) if is_plain else _seen(batch))]
            if is_seat:
                columns = self._seen.update(ids := batch.ids.copy(), columns)
            before.write(t, columns)
            answer = policy(batch)
            batch = step(actions_of(answer), ids if is_seat else None)
            # The first answer is cast, and so gives the columns their dtypes.
            columns = answers.split_accepted(answer, ids) if t else answers.split(answer, ids)
            decided.write(t, self._decided.update(ids, columns) if is_seat else columns)
            columns = [
                self._valid(ids, batch) if is_seat else batch.interrupted, batch.rewards,
                batch.terminated, batch.truncated, batch.episode_returns, batch.episode_lengths,
                *(step_columns_of(batch) if is_plain else _reached(batch)),
            ]  # fmt: skip
            is_whole = len(batch.ids) == count
            outcomes.write(t if is_whole else (t, batch.ids), columns)
            own = step_infos_of(batch).copy()
            infos.append(own if is_whole else _SomeInfos(own, batch.ids, count))

        first, *obs = before.arrays
        task_ids = obs.pop(0) if running else None
        actions, extras = answers.unzip(decided.arrays)
        valid, rewards, terminated, truncated, returns, lengths, *next_obs = outcomes.arrays
        valid = valid if is_seat else ~valid  # A pool has recorded `interrupted` there.
        layout, leaves, states = self._layout, len(self._layout.leaves), states_of(batch)
        state, next_state = (states and states.layout.join(c[leaves:]) for c in (obs, next_obs))
        rollout = Rollout(
            layout.join(obs[:leaves]), answers.layout.join(actions), rewards,
            layout.join(next_obs[:leaves]), terminated, truncated, first, valid, extras, infos,
            returns, lengths, state, next_state, task_ids,
        )  # fmt: skip
        return rollout, batch

    def _valid(self, acted: Array, batch: Batch) -> Array:
        """Return which rows answer an action. One of length 0 only reports a reward."""
        self.awaited[acted] = True
        valid: Array = self.awaited[batch.ids] & ~batch.interrupted & (batch.episode_lengths > 0)
        self.awaited[batch.ids] = False
        return valid


def _seen(batch: Batch) -> list[Array]:
    states = states_of(batch)
    return with_own_objects(columns_of(batch) + (states.columns if states else []))


def _reached(batch: Batch) -> list[Array]:
    states = states_of(batch)
    return with_own_objects(step_columns_of(batch) + (states.step_columns if states else []))


class _Columns:
    """Arrays with these leading axes. The first write gives them their dtypes and other axes."""

    def __init__(self, *leading: int) -> None:
        self.arrays: list[Array] = []
        self._leading = leading

    def write(self, index: Any, columns: list[Array]) -> None:
        if not self.arrays:
            self.arrays = [np.zeros((*self._leading, *c.shape[1:]), c.dtype) for c in columns]
        put(self.arrays, index, columns)


class _RaggedColumns(_Columns):
    """For extras: an array whose rows come to differ in shape gets an array in each cell."""

    def write(self, index: Any, columns: list[Array]) -> None:
        axes = len(self._leading)
        for place, array in enumerate(self.arrays):
            if array.ndim - axes >= columns[place].ndim:
                self.arrays[place] = as_ragged(array, axes)
        super().write(index, columns)


class _Latest(_RaggedColumns):
    """Keeps the latest row of each env."""

    def update(self, ids: Array, columns: list[Array]) -> list[Array]:
        self.write(ids, columns)
        return self.arrays


class _SomeInfos(Sequence[Info]):
    """The step infos of a batch that lacks some envs, by env. Those get empty ones."""

    def __init__(self, infos: Infos, ids: Array, num_envs: int) -> None:
        self._infos, self._num_envs = infos, num_envs
        self._places = {env: place for place, env in enumerate(ids.tolist())}

    def __len__(self) -> int:
        return self._num_envs

    def __getitem__(self, env: Any) -> Any:
        chosen = range(self._num_envs)[env]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        return self._infos[self._places[chosen]] if chosen in self._places else {}
