"""Write an env as two plain functions over arrays, and have it compiled.

Pass a `kernels.Env` to `Pool` in place of an id. Numba, from the extra `fast`, is loaded then.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from stepwell._errors import UsageError

__all__ = ["Env"]

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# Uncompiled, `params` is a NumPy record, whose own attributes would hide fields of those names.
_TAKEN_NAMES = ("state", "compiled", "max_episode_steps", "render_mode", *dir(np.record))


@dataclass(frozen=True)
class Env:
    """An env whose functions each handle one instance, and write `state` and `obs` in place.

    `state` holds `state_size` float64 values, and is zero when `reset` is called. `obs` has the
    space's shape and dtype (one element for `Discrete`); write all of it each time. `rng` is the
    instance's own `numpy.random.Generator`, seeded as Gymnasium seeds it. Plain functions that
    these two call are compiled with them.

    Attributes:
        reset: `reset(state, obs, params, rng)`.
        step: `step(state, action, obs, params, rng)`, which returns `(reward, terminated)`.
        state_size: How many numbers describe one instance.
        observation_space: A `Box`, `Discrete`, `MultiDiscrete` or `MultiBinary`.
        action_space: Likewise.
        max_episode_steps: Episodes are truncated at this length. `env_kwargs` may replace it.
        params: Numbers, read as `params.name`, that `env_kwargs` and `set_attr` may replace.
            Each keeps the type of its default: bool, int or float.
        reset_options: More fields of `params`, which the `options` of a reset may replace.
        step_seconds: Roughly what one step costs. With it, small batches run in the calling
            thread, where a step that never returns can be neither reported nor interrupted.
        compiled: False runs the functions as Python, for debugging. `env_kwargs` may replace it.
    """

    reset: Callable[..., None]
    step: Callable[..., tuple[float, bool]]
    _: KW_ONLY
    state_size: int
    observation_space: Space[Any]
    action_space: Space[Any]
    max_episode_steps: int | None = None
    params: Mapping[str, float] = field(default_factory=dict)
    reset_options: Mapping[str, float] = field(default_factory=dict)
    step_seconds: float | None = None
    compiled: bool = True

    def __post_init__(self) -> None:
        _check_function("reset", self.reset, ("state", "obs", "params", "rng"))
        _check_function("step", self.step, ("state", "action", "obs", "params", "rng"))
        for name in ("observation_space", "action_space"):
            if not isinstance(space := getattr(self, name), _ARRAY_SPACES):
                raise UsageError(
                    f"a kernel's {name} must be one array (Box, Discrete, MultiDiscrete or "
                    f"MultiBinary), not {space!r:.80}."
                )
        _check_whole("state_size", self.state_size, least=0)
        if self.max_episode_steps is not None:
            _check_whole("max_episode_steps", self.max_episode_steps, least=1)
        seconds = self.step_seconds
        if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < np.inf):
            raise UsageError(f"step_seconds must be a positive number or None, not {seconds!r}.")
        if not isinstance(self.compiled, bool):
            raise UsageError(f"compiled must be True or False, not {self.compiled!r}.")
        _check_numbers(self.params, taken=_TAKEN_NAMES)
        _check_numbers(self.reset_options, taken=(*_TAKEN_NAMES, *self.params))

    def __repr__(self) -> str:
        return f"kernels.Env(step={self.step.__module__}.{self.step.__qualname__})"


def _check_function(name: str, function: Any, arguments: tuple[str, ...]) -> None:
    code = getattr(function, "__code__", None)
    if code is None or hasattr(function, "__self__") or code.co_argcount != len(arguments):
        raise UsageError(
            f"a kernel's {name} must be a plain function {name}({', '.join(arguments)}), "
            f"not {function!r:.80}."
        )


def _check_whole(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise UsageError(f"{name} must be an integer of {least} or more, not {value!r}.")


def _check_numbers(numbers: Mapping[str, Any], taken: tuple[str, ...]) -> None:
    if not isinstance(numbers, Mapping):
        raise UsageError(f"params and reset_options must be dicts, not {numbers!r:.80}.")
    for name, value in numbers.items():
        if not (isinstance(name, str) and name.isidentifier()) or name in taken:
            raise UsageError(f"{name!r} cannot be the name of a field of params. Choose another.")
        if not isinstance(value, Real | np.bool_):
            raise UsageError(f"the default of {name!r} must be a number, not {value!r:.80}.")
