"""What EnvPool calls a spec: a task's config, spaces and dm_env specs."""

from collections import namedtuple
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from stepwell._envs.base import Envs
from stepwell.compat.envpool._setup import Setup


class EnvSpec:
    """A task's `config`, a named tuple of every option, and the spaces of one of its envs."""

    def __init__(self, setup: Setup, envs: Envs) -> None:
        self._setup = setup
        self.config = named("Config", setup.config)
        self.reward_threshold: float | None = setup.config.get("reward_threshold")
        actions = envs.action_space
        if setup.task and setup.task.action_dtype and isinstance(actions, spaces.Box):
            dtype: Any = setup.task.action_dtype
            actions = spaces.Box(actions.low.astype(dtype), actions.high.astype(dtype), dtype=dtype)
        self.observation_space = self.gymnasium_observation_space = envs.observation_space
        self.action_space = self.gymnasium_action_space = actions

    @property
    def state_array_spec(self) -> dict[str, Any]:
        """EnvPool's own description of each array of a result. It must be installed."""
        return dict(self._setup.envpools_spec().state_array_spec)

    @property
    def action_array_spec(self) -> dict[str, Any]:
        """EnvPool's own description of each array of an action. It must be installed."""
        return dict(self._setup.envpools_spec().action_array_spec)

    def observation_spec(self) -> Any:
        """Return the named tuple `State`: the ids, the observation and the task's info keys."""
        return self._state

    def action_spec(self) -> Any:
        """Return the dm_env spec of one env's action."""
        if self._setup.native_spec:
            return self._setup.native_spec.action_spec()
        return _dm_spec(self.action_space, "action")

    @cached_property
    def _state(self) -> Any:
        from dm_env import specs

        if self._setup.native_spec:
            return self._setup.native_spec.observation_spec()
        env_id = specs.Array((), np.int32, "env_id")
        obs = _dm_spec(self.observation_space, "obs")
        infos = self._setup.task.infos if self._setup.task else {}
        fields = {"env_id": env_id, "players": named("players", {"env_id": env_id}), "obs": obs}
        fields |= {name: specs.Array(key.shape, key.dtype, name) for name, key in infos.items()}
        return named("State", fields)

    def __repr__(self) -> str:
        return f"EnvSpec{repr(self.config).removeprefix('Config')}"


def named(name: str, fields: dict[str, Any]) -> Any:
    return namedtuple(name, fields, rename=True)(*fields.values())


def _dm_spec(space: Space[Any], name: str) -> Any:
    from stepwell.compat._specs import spec_of

    return _narrowed(spec_of(space, name), space)


def _narrowed(spec: Any, space: Space[Any]) -> Any:
    """Return the spec with EnvPool's int32 for each `Discrete`."""
    if isinstance(space, spaces.Dict):
        return {key: _narrowed(spec[key], part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_narrowed, spec, space))
    return spec.replace(dtype=np.int32) if isinstance(space, spaces.Discrete) else spec
