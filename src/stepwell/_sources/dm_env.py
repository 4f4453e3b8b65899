"""Envs with dm_env's interface. They are known by their methods, so dm_env is never imported."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from stepwell._errors import UsageError
from stepwell._sources.proxy import Proxy
from stepwell._values.spaces import ObjectSpace


def is_dm_env(made: Any) -> bool:
    return all(callable(getattr(made, name, None)) for name in ("observation_spec", "action_spec"))


class DmEnv(Proxy):
    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self._action_spec = real.action_spec()
        self.observation_space = _space_of(real.observation_spec())
        self.action_space = _space_of(self._action_spec)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if options:
            raise UsageError("the reset of a dm_env takes no options. Use set_attr instead.")
        if seed is not None:
            self._seed(seed)
        return self._real.reset().observation, {}

    def _seed(self, seed: int) -> None:
        """Seed the generators that such envs usually have. The interface itself has no seed."""
        real = self._real
        if callable(getattr(real, "seed", None)):
            real.seed(seed)
        of_task = getattr(getattr(real, "task", None), "random", None)
        for generator in (of_task, getattr(real, "random_state", None)):
            if isinstance(generator, np.random.RandomState):
                generator.seed(seed % 2**32)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        step = self._real.step(_as_specified(action, self._action_spec))
        discount = 1.0 if step.discount is None else float(np.asarray(step.discount).item())
        reward = 0.0 if step.reward is None else step.reward
        terminated, truncated = step.last() and discount == 0, step.last() and discount != 0
        return step.observation, reward, terminated, truncated, {"discount": discount}


def _space_of(spec: Any) -> Space[Any]:
    if isinstance(spec, Mapping):
        return spaces.Dict([(key, _space_of(part)) for key, part in spec.items()])
    if isinstance(spec, tuple | list):
        return spaces.Tuple([_space_of(part) for part in spec])
    if hasattr(spec, "num_values"):
        return spaces.Discrete(int(spec.num_values))
    dtype = np.dtype(getattr(spec, "dtype", object))
    if dtype.kind not in "biuf":
        return ObjectSpace()
    bounds = (spec.minimum, spec.maximum) if hasattr(spec, "minimum") else widest_bounds(dtype)
    low, high = (np.full(spec.shape, bound, dtype) for bound in bounds)
    return spaces.Box(low, high, spec.shape, dtype.type)


def widest_bounds(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind == "f":
        return -np.inf, np.inf
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _as_specified(action: Any, spec: Any) -> Any:
    """Convert an action to the containers and the exact dtype that its spec demands."""
    if isinstance(spec, Mapping):
        return {key: _as_specified(action[key], part) for key, part in spec.items()}
    if isinstance(spec, tuple | list):
        parts = [_as_specified(*pair) for pair in zip(action, spec, strict=True)]
        return spec._make(parts) if hasattr(spec, "_make") else type(spec)(parts)
    if np.dtype(getattr(spec, "dtype", object)).kind not in "biuf":
        return action
    return np.asarray(action, spec.dtype)[()]  # A scalar, if it has no axes: those can be hashed.
