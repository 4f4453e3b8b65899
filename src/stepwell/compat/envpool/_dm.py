"""EnvPool's dm_env flavour: one `TimeStep` of arrays."""

from collections.abc import Mapping
from typing import Any

import dm_env
import numpy as np

from stepwell._batch import Batch
from stepwell._pool.rows import Ids
from stepwell._values.spaces import Array
from stepwell.compat.envpool._base import EnvPoolBase
from stepwell.compat.envpool._setup import Setup


class DmEnvPool(EnvPoolBase[Any], dm_env.Environment):  # type: ignore[misc]
    """A first step has the reward 0 and the discount 1, and the observation holds the ids."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # Only the control suite's tasks keep their discount at the time limit.
        kinds = type(setup.native_spec).__mro__
        self._limit_keeps_discount = any("mujoco_dmc" in kind.__module__ for kind in kinds)
        self._lives = np.zeros(len(self), np.int32)

    def reset(self, env_id: Ids | None = None) -> Any:
        """Reset all envs, or those of `env_id`, and return `batch_size` of them at most."""
        return self._result(self._reset(env_id))

    def observation_spec(self) -> Any:
        """Return the named tuple `State`: the ids, the observation and the task's info keys."""
        return self.spec.observation_spec()

    def action_spec(self) -> Any:
        """Return the spec of one env's action."""
        return self.spec.action_spec()

    def _result(self, batch: Batch) -> Any:
        info, obs = self._info(batch), self._observation(batch)
        step_type = np.full(len(batch), dm_env.StepType.MID, np.int32)
        step_type[batch.first] = dm_env.StepType.FIRST
        step_type[batch.done] = dm_env.StepType.LAST
        discount = (~self._ends_the_return(batch, info)).astype(np.float32)
        info.pop("obs", None)
        if self._setup.native_spec and isinstance(obs, dict):
            info |= obs  # EnvPool puts the parts of an observation beside the info keys.
        state = _shaped_like(self.observation_spec(), info, obs)
        return dm_env.TimeStep(step_type, batch.rewards.astype(np.float32), discount, state)

    def _ends_the_return(self, batch: Batch, info: Mapping[str, Any]) -> Array:
        if self._setup.config.get("zero_discount_on_life_loss"):
            lost_life: Array = (self._lives[batch.ids] != info["lives"]) & ~batch.first
            self._lives[batch.ids] = info["lives"]
            return batch.done | lost_life
        return batch.done ^ batch.truncated if self._limit_keeps_discount else batch.done


def _shaped_like(spec: Any, values: Mapping[str, Any], obs: Any) -> Any:
    """Fill a named tuple of specs by name. The one field that has no value is the observation."""
    parts = []
    for name, part in zip(spec._fields, spec, strict=True):
        if hasattr(part, "_fields"):
            parts.append(_shaped_like(part, values.get(name, {}), obs))
        elif name in values:
            parts.append(np.asarray(values[name], part.dtype))
        else:
            parts.append(obs)
    return type(spec)(*parts)
