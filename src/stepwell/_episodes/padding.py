"""`pad=True`: a policy that always gets a row for every env."""

from typing import Any

import numpy as np

from stepwell._batch import Batch, copy_rows
from stepwell._envs.internals import Outline
from stepwell._episodes.policy import AnswerColumns, Policy


class Padded:
    """Wraps a policy. A padding row is a copy of a real one, so it is fit to be computed on."""

    def __init__(self, policy: Policy, envs: Outline) -> None:
        self.policy, self._answers = policy, AnswerColumns(envs)
        self._ids = np.arange(envs.num_envs)

    def __call__(self, batch: Batch) -> Any:
        if np.array_equal(batch.ids, self._ids):  # In a worker, a view's ids may be in any order.
            return self.policy(batch)
        is_real, positions = np.zeros(len(self._ids), bool), np.zeros_like(self._ids)
        is_real[batch.ids], positions[batch.ids] = True, np.arange(len(batch))
        padded = copy_rows(batch, positions)
        assert batch.episode_ids is not None
        padded.episode_ids = np.where(is_real, batch.episode_ids[positions], -1)
        padded.ids = self._ids.copy()
        padded.first &= is_real
        return self._answers.select(self.policy(padded), is_real, positions[is_real].argsort())
