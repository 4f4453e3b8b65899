"""One reset or step of a Gymnasium vector env: requests to the pool, and its rows put together."""

from typing import Any, TypeAlias

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from stepwell._batch import Batch, columns_of, drop_finals
from stepwell._envs.base import Envs
from stepwell._envs.internals import internals
from stepwell._errors import EnvError, Replaced, UsageError, name_envs
from stepwell._pool.snapshots import Snapshots
from stepwell._values.spaces import Array, Layout, count_nonzero
from stepwell.compat._adapted import rows_missing
from stepwell.compat._endings import endings
from stepwell.compat._vector_infos import AddInfo, merge_infos

StepResult: TypeAlias = tuple[Any, Array, Array, Array, dict[str, Any]]


class Rounds:
    def __init__(self, envs: Envs, mode: AutoresetMode, add_info: AddInfo, *, copy: bool) -> None:
        self._envs, self._add_info, self._copy = envs, add_info, copy
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._disabled = mode is AutoresetMode.DISABLED
        self._observations = Layout(envs.observation_space)
        # Every env's latest observation, for the rows that a masked reset leaves alone.
        self._columns = [
            np.zeros((envs.num_envs, *leaf.shape), leaf.dtype) for leaf in self._observations.leaves
        ]
        self._ended = np.zeros(envs.num_envs, np.bool_)  # And not reset since.
        self._why_reset: str | None = "the envs have not been reset yet"
        self._batches: list[Batch] = []  # A round comes in pieces if a wait for it times out.
        self._rows_due = 0

    @property
    def in_progress(self) -> bool:
        return self._rows_due > 0

    def ask_reset(
        self, ids: Array, seeds: list[int | None], options: dict[str, Any] | None
    ) -> None:
        if len(ids) < self._envs.num_envs:
            if why := "the last call was given up" if self.in_progress else self._why_reset:
                raise ResetNeeded(f"{why}, so all of them need a reset. Leave reset_mask out.")
        self._envs.async_reset(ids, seed=seeds, options=options)
        self._batches, self._rows_due, self._why_reset = [], len(ids), None

    def restore(self, snapshots: Snapshots) -> tuple[Any, dict[str, Any]]:
        """Restore all envs. One that had ended still awaits its autoreset or its reset."""
        try:
            batch = self._envs.restore(snapshots)
        except (EnvError, Replaced) as error:
            self._give_up(error)
            raise
        self._batches, self._rows_due, self._why_reset = [], 0, None
        drop_finals(batch)  # As after a reset, the info has no final values.
        obs, *_, info = self._assemble([batch])
        return obs, info

    def ask_step(self, actions: Any) -> None:
        self._check_steppable()
        self._envs.send(actions)
        self._rows_due = self._envs.num_envs

    def step(self, actions: Any) -> StepResult:
        """`ask_step` and `collect` in one."""
        self._check_steppable()
        self._rows_due = self._envs.num_envs
        try:
            batch = self._envs.step(actions)
        except (EnvError, UsageError) as error:
            self._give_up(error)
            raise
        self._rows_due = 0
        return self._assemble([batch])

    def collect(self, timeout: float | None) -> StepResult | None:
        """The round's results, or None if some are still due after `timeout`."""
        try:
            batch = self._envs.recv(timeout=timeout)
            if len(batch) < self._rows_due and timeout is None:
                raise rows_missing()
        except (EnvError, Replaced) as error:
            self._give_up(error)
            raise
        if len(batch):
            self._batches.append(batch)
            self._rows_due -= len(batch)
        if self.in_progress:
            return None
        batches, self._batches = self._batches, []
        return self._assemble(batches)

    def _give_up(self, error: EnvError | UsageError) -> None:
        self._rows_due = 0
        if isinstance(error, EnvError):
            self._why_reset = f"{name_envs(error.ids)} failed"
        elif isinstance(error, Replaced):
            self._why_reset = "another thread has reset some of the envs"

    def _check_steppable(self) -> None:
        if self._why_reset:
            raise ResetNeeded(f"{self._why_reset}. Call reset() before step().")
        if self._disabled and count_nonzero(self._ended):
            raise ResetNeeded(
                f"the episode is over in {name_envs(self._ended.nonzero()[0])}, and autoreset is "
                "disabled. Call reset(options={'reset_mask': terminated | truncated}) first."
            )

    def _assemble(self, batches: list[Batch]) -> StepResult:
        count = self._envs.num_envs
        if len(batches[0].ids) == count:
            (batch,) = batches
            self._columns = columns_of(batch)
            rewards, terminated, truncated = batch.rewards, batch.terminated, batch.truncated
        else:
            self._columns = [column.copy() for column in self._columns]
            rewards = np.zeros((count, *internals(self._envs).origin.reward_shape))
            terminated, truncated = np.zeros((2, count), np.bool_)
            for batch in batches:
                for column, part in zip(self._columns, columns_of(batch), strict=True):
                    column[batch.ids] = part
                rewards[batch.ids] = batch.rewards
                terminated[batch.ids], truncated[batch.ids] = batch.terminated, batch.truncated

        info = merge_infos(batches, count, self._add_info)
        if self._same_step:
            self._add_endings(info, batches)
        elif self._disabled:
            for batch in batches:
                self._ended[batch.ids] = batch.done
        columns = list(map(np.ndarray.copy, self._columns)) if self._copy else self._columns
        return self._observations.batch(columns), rewards, terminated, truncated, info

    def _add_endings(self, info: dict[str, Any], batches: list[Batch]) -> None:
        finals = {
            int(batch.ids[position]): {"final_obs": obs, "final_info": last_info}
            for batch in batches
            for position, obs, last_info in endings(batch)
        }
        for env_id in sorted(finals):
            self._add_info(info, finals[env_id], env_id)
