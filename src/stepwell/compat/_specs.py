"""Gymnasium's spaces as dm_env's specs."""

from typing import Any

import numpy as np
from dm_env import specs
from gymnasium import Space, spaces

from stepwell._errors import UsageError


def spec_of(space: Space[Any], name: str) -> Any:
    """Return a spec, or a dict or tuple of them, that accepts the values of `space` as they are."""
    if isinstance(space, spaces.Dict):
        return {key: spec_of(part, key) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(spec_of(part, f"{name}_{index}") for index, part in enumerate(space))
    if isinstance(space, spaces.Text):
        return specs.StringArray((), name=name)
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return specs.DiscreteArray(int(space.n), space.dtype, name)
    low, high = _bounds(space, name)
    if np.all(np.isneginf(low)) and np.all(np.isposinf(high)):
        return specs.Array(space.shape, space.dtype, name)
    return specs.BoundedArray(space.shape, space.dtype, low, high, name)


def _bounds(space: Space[Any], name: str) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete):
        return space.start, space.start + space.n - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + space.nvec - 1
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    raise UsageError(
        f"dm_env has no spec for {space}, the space of {name!r}. "
        "Wrap the env to give arrays, or pass observation_space= or action_space=."
    )
