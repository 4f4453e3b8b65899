"""EnvPool's Gymnasium flavour, and the old Gym one of EnvPool 0.5."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from stepwell._batch import Batch
from stepwell._pool.rows import Ids
from stepwell._values.infos import Info
from stepwell.compat._vector_arguments import check_mask
from stepwell.compat._vector_rounds import StepResult
from stepwell.compat.envpool._base import EnvPoolBase
from stepwell.compat.envpool._setup import Setup


class GymnasiumEnvPool(EnvPoolBase[StepResult], VectorEnv[Any, Any, Any], gymnasium.Env[Any, Any]):  # type: ignore[misc]
    """Both a `VectorEnv` and an `Env`, with the spaces of one env, as EnvPool's is."""

    is_vector_env = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.num_envs = len(self)
        self.observation_space = self.single_observation_space = self.spec.observation_space
        self.action_space = self.single_action_space = self.spec.action_space
        self.metadata = {**self._envs.metadata, "autoreset_mode": AutoresetMode.NEXT_STEP}
        self.render_mode = self._envs.render_mode

    def reset(
        self, env_id: Ids | None = None, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        """Reset all envs, or those of `env_id` or `options["reset_mask"]`. Return `(obs, info)`.

        Those have only the envs that were reset. In async mode they have `batch_size` of them at
        most, and `recv` has the rest.
        """
        if unknown := sorted((options or {}).keys() - {"reset_mask"}):
            raise ValueError(f"the only option of reset() is 'reset_mask', but got {unknown}.")
        if options and options["reset_mask"] is not None:
            if env_id is not None:
                raise ValueError("pass env_id or reset_mask, not both.")
            mask = np.asarray(options["reset_mask"], np.bool_)
            env_id = check_mask(mask, len(self)).nonzero()[0]
        if seed is not None:
            self.seed(seed)
        batch = self._reset(env_id)
        return self._observation(batch), self._info(batch)

    def close(self, **kwargs: Any) -> None:
        """Close every env. A second call does nothing."""
        super().close()
        self.closed = True

    def __del__(self) -> None:
        """Gymnasium 1.2 would close here, even a pool that others use. Pools close themselves."""

    def _result(self, batch: Batch) -> StepResult:
        terminated = batch.done ^ batch.truncated  # EnvPool never sets both.
        rewards = batch.rewards.astype(np.float32)
        return self._observation(batch), rewards, terminated, batch.truncated, self._info(batch)


class LegacyEnvPool(GymnasiumEnvPool):
    """`step` and `recv` give `(obs, reward, done, info)`."""

    def reset(
        self, env_id: Ids | None = None, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> Any:
        """Return the observations alone, unless `gym_reset_return_info` was set."""
        obs, info = super().reset(env_id, seed=seed, options=options)
        return (obs, info) if self._setup.config["gym_reset_return_info"] else obs

    def _result(self, batch: Batch) -> Any:
        rewards = batch.rewards.astype(np.float32)
        return self._observation(batch), rewards, batch.done, self._info(batch)

    def _info(self, batch: Batch) -> Info:
        return super()._info(batch) | {"TimeLimit.truncated": batch.truncated}
