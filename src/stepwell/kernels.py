"""Write an env as two plain functions over arrays, and have it compiled.

Pass a `kernels.Env` to `Pool` in place of an id. Numba, from the extra `fast`, is loaded then.
"""

import dis
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from types import CodeType
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from stepwell._errors import UsageError

__all__ = ["Env"]

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# These share `env_kwargs` and `set_attr` with the params.
_SETTINGS = ("state", "compiled", "max_episode_steps", "render_mode")
_SIMULATION = ("data", "model", "step", "forward", "rne_post_constraint", "mj_function", "mj_table")


@dataclass(frozen=True)
class Env:
    """An env whose functions each handle one instance, and write `state` and `obs` in place.

    `obs` has the space's shape and dtype (one element for `Discrete`); write all of it each time.
    `rng` is the instance's own `numpy.random.Generator`, seeded as Gymnasium seeds it. Plain
    functions that these two call are compiled with them. A field of `state`, `params` or `info` is
    a number or an array, and keeps the dtype and shape of its default.

    Attributes:
        reset: `reset(state, obs, params, rng)`.
        step: `step(state, action, obs, params, rng)`, which returns `(reward, terminated)` or
            `(reward, terminated, truncated)`.
        state_size: Makes `state` an array of so many float64, which are zero at a reset.
        observation_space: A `Box`, `Discrete`, `MultiDiscrete` or `MultiBinary`, or a `Dict` of
            those, whose keys are attributes.
        action_space: One of the kinds that `observation_space` may be.
        max_episode_steps: Episodes are truncated at this length. `env_kwargs` may replace it.
        params: Each instance's own values, read as `params.name`, which last through resets.
            `env_kwargs` and `set_attr` may replace them, and a reset's `options` for one episode.
        reset_options: More fields of `params`, which only the `options` of a reset may replace.
        step_seconds: Roughly what one step costs. With it, small batches run in the calling
            thread, where a step that never returns can be neither reported nor interrupted.
        compiled: False runs the functions as Python, for debugging. `env_kwargs` may replace it.
        state: In place of `state_size`, the fields of `state` with their values at a reset.
        info: The fields of a last argument of both functions, with their values before each call.
        render: `render(state, params)`, which runs as plain Python and returns a frame.
        mujoco: The path of a MuJoCo model. `state.data` and `state.model` are then the instance's
            own, and `state.step(n)`, `forward()` and `rne_post_constraint()` call MuJoCo on them.

    Raises:
        UsageError: A function has the wrong arguments, or a space or a field is of another kind.
    """

    reset: Callable[..., None]
    step: Callable[..., tuple[Any, ...]]
    _: KW_ONLY
    state_size: int | None = None
    observation_space: Space[Any]
    action_space: Space[Any]
    max_episode_steps: int | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    reset_options: Mapping[str, Any] = field(default_factory=dict)
    step_seconds: float | None = None
    compiled: bool = True
    state: Mapping[str, Any] | None = None
    info: Mapping[str, Any] | None = None
    render: Callable[..., Any] | None = None
    mujoco: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        last = ("params", "rng") if self.info is None else ("params", "rng", "info")
        _check_function("reset", self.reset, ("state", "obs", *last))
        _check_function("step", self.step, ("state", "action", "obs", *last))
        if self.render is not None and not callable(self.render):
            raise UsageError(f"render must be a function (state, params), not {self.render!r:.80}.")
        if not isinstance(self.mujoco, str | os.PathLike | None):
            raise UsageError(f"mujoco must be the path of a model, not {self.mujoco!r:.80}.")
        _check_space("observation_space", self.observation_space)
        _check_space("action_space", self.action_space)
        if self.state_size is not None:
            _check_whole("state_size", self.state_size, least=0)
            if self.state is not None or self.mujoco is not None:
                raise UsageError("state_size cannot be used with state or mujoco. Leave it out.")
        if self.max_episode_steps is not None:
            _check_whole("max_episode_steps", self.max_episode_steps, least=1)
        seconds = self.step_seconds
        if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < np.inf):
            raise UsageError(f"step_seconds must be a positive number or None, not {seconds!r}.")
        if not isinstance(self.compiled, bool):
            raise UsageError(f"compiled must be True or False, not {self.compiled!r}.")
        _check_fields("params", self.params, _SETTINGS)
        _check_fields("params", self.reset_options, (*_SETTINGS, *self.params))
        if self.state is not None:
            taken = ("state", *self.params, *self.reset_options)
            _check_fields("state", self.state, (*taken, *(_SIMULATION if self.mujoco else ())))
        if self.info is not None:
            _check_fields("info", self.info, ())

    def __repr__(self) -> str:
        return f"kernels.Env(step={self.step.__module__}.{self.step.__qualname__})"


def _check_function(name: str, function: Any, arguments: tuple[str, ...]) -> None:
    code = getattr(function, "__code__", None)
    if code is None or hasattr(function, "__self__") or code.co_argcount != len(arguments):
        raise UsageError(
            f"a kernel's {name} must be a plain function {name}({', '.join(arguments)}), "
            f"not {function!r:.80}. It takes `info` if the env declares one."
        )
    for argument, own_name in zip(arguments, code.co_varnames, strict=False):
        if argument in ("obs", "info") and _is_replaced_unread(code, own_name):
            raise UsageError(
                f"the kernel's {name} assigns to the name {own_name!r}, so the pool would never "
                f"see the value. Write into it: `{own_name}[:] = ...` or `{own_name}.key = ...`."
            )


def _is_replaced_unread(code: CodeType, variable: str) -> bool:
    for each in dis.get_instructions(code):
        names = each.argval if isinstance(each.argval, tuple) else (each.argval,)
        if "FAST" in each.opname and variable in names:
            return each.opname == "STORE_FAST"
    return False


def _check_space(name: str, space: Any) -> None:
    if isinstance(space, spaces.Dict) and len(space):
        for key, part in space.items():
            _check_name(name, key, ())
            _check_space(f"{name}[{key!r}]", part)
    elif not isinstance(space, _ARRAY_SPACES):
        raise UsageError(
            f"a kernel's {name} must be one array (Box, Discrete, MultiDiscrete or "
            f"MultiBinary) or a Dict of them, not {space!r:.80}."
        )


def _check_whole(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise UsageError(f"{name} must be an integer of {least} or more, not {value!r}.")


def _check_name(owner: str, name: Any, taken: Collection[str]) -> None:
    if not (isinstance(name, str) and name.isidentifier()) or name in taken or name[:2] == "__":
        raise UsageError(f"{name!r} cannot be the name of a field of {owner}. Choose another.")


def _check_fields(owner: str, fields: Mapping[str, Any], taken: Collection[str]) -> None:
    if not isinstance(fields, Mapping):
        raise UsageError(
            f"state, info, params and reset_options must be dicts, not {fields!r:.80}."
        )
    for name, value in fields.items():
        _check_name(owner, name, taken)
        try:
            is_numeric = isinstance(value, Real) or np.asarray(value).dtype.kind in "biuf"
        except ValueError:  # Lists of unequal lengths.
            is_numeric = False
        if not is_numeric:
            raise UsageError(
                f"the default of {name!r} must be a number or an array of numbers, "
                f"not {value!r:.80}."
            )
