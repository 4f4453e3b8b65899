"""One env of a pool with the interface of Gym before 0.26. Gym itself is not needed."""

import math
import sys
from typing import Any, Self, Unpack

from gymnasium import Space, spaces

from stepwell._envs.internals import internals
from stepwell._errors import UsageError
from stepwell._pool.calls import Reading
from stepwell._seeding import check_seed
from stepwell._sources.proxy import Proxy
from stepwell.compat._adapted import PoolOptions
from stepwell.compat._single import open_single

__all__ = ["Env"]


class Env:
    """One env that runs in a worker. Unknown public attributes are those of the real env.

    Args:
        env: A `pool.env(i)`; or an id or a factory, for which this owns a pool of one.
        **pool_options: Keywords of `Pool`, such as `env_kwargs`, for an id or a factory.

    Attributes:
        observation_space: Of `gym.spaces` if the program has imported gym, else Gymnasium's.
        action_space: Of the same library as `observation_space`.
        metadata: The real env's, with old Gym's key "render.modes".
        spec: None.
    """

    observation_space: Any = None
    action_space: Any = None
    metadata: Any = None
    spec: Any = None

    def __init__(self, env: Any, **pool_options: Unpack[PoolOptions]) -> None:
        self._env, self._close = open_single(env, pool_options)
        self._next_seed: int | None = None
        self.observation_space = _for_gym(self._env.observation_space)
        self.action_space = _for_gym(self._env.action_space)
        modes = self._env.metadata.get("render_modes", [])
        self.metadata = {"render.modes": modes, **self._env.metadata}

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Set the seed of the next reset, and return it in a list."""
        self._next_seed = None if seed is None else check_seed(seed)
        return [self._next_seed]

    def reset(
        self,
        *,
        seed: int | None = None,
        return_info: bool = False,
        options: dict[str, Any] | None = None,
    ) -> Any:
        """Begin an episode. Return its observation, or `(obs, info)` with `return_info`."""
        obs, info = self._env.reset(seed=self._next_seed if seed is None else seed, options=options)
        self._next_seed = None
        return (obs, info) if return_info else obs

    def step(self, action: Any) -> tuple[Any, Any, bool, dict[str, Any]]:
        """Return `(obs, reward, done, info)`. A time limit sets `info["TimeLimit.truncated"]`."""
        obs, reward, terminated, truncated, info = self._env.step(action)
        if truncated:
            info = {**info, "TimeLimit.truncated": not terminated}
        return obs, reward, terminated or truncated, info

    def render(self, mode: str | None = None, **kwargs: Any) -> Any:
        """Return what the env renders in its worker. `mode` is by default its `render_mode`."""
        if mode in (None, self._env.render_mode) and not kwargs:
            return self._env.render()
        render = Reading(_render_in_mode, mode=mode, kwargs=kwargs)
        return internals(self._env).apply(render, None, "render()")[0]

    def close(self) -> None:
        """Close the pool that this owns. A pool that lent its env stays open."""
        self._close()

    @property
    def unwrapped(self) -> Self:
        """This object: the real env is in a worker."""
        return self

    @property
    def reward_range(self) -> Any:
        """The real env's, or infinite if it has none."""
        return getattr(self._env, "reward_range", (-math.inf, math.inf))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            self._env.set_wrapper_attr(name, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _render_in_mode(env: Any, mode: str | None, kwargs: dict[str, Any]) -> Any:
    if not isinstance(env.unwrapped, Proxy):
        raise UsageError(
            f"a Gymnasium env renders only in the mode that it was made with, {env.render_mode!r}. "
            f"Pass env_kwargs={{'render_mode': {mode!r}}}."
        )
    return env.unwrapped.render(**kwargs, **({} if mode is None else {"mode": mode}))


def _for_gym(space: Space[Any]) -> Any:
    """Convert a space, since Gym's wrappers and its users test for Gym's own classes."""
    old = getattr(sys.modules.get("gym"), "spaces", None)
    if old is None:
        return space
    if isinstance(space, spaces.Box):
        return old.Box(space.low, space.high, space.shape, space.dtype)
    if isinstance(space, spaces.Discrete):
        # Versions before 0.22 know no start.
        return old.Discrete(int(space.n), **({"start": int(space.start)} if space.start else {}))
    if isinstance(space, spaces.MultiDiscrete) and not space.start.any():
        return old.MultiDiscrete(space.nvec)
    if isinstance(space, spaces.MultiBinary):
        return old.MultiBinary(space.n)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keyed = space.spaces if isinstance(space, spaces.Dict) else dict(enumerate(space.spaces))
        parts = {key: _for_gym(part) for key, part in keyed.items()}
        if all(isinstance(part, old.Space) for part in parts.values()):
            if isinstance(space, spaces.Dict):
                return old.Dict(list(parts.items()))
            return old.Tuple(tuple(parts.values()))
    return space
