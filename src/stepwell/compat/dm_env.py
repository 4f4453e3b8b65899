"""One env of a pool as a `dm_env.Environment`."""

from typing import Any, Unpack

import dm_env

from stepwell._envs.internals import internals
from stepwell.compat._adapted import PoolOptions
from stepwell.compat._single import open_single
from stepwell.compat._specs import spec_of

__all__ = ["Environment"]


class Environment(dm_env.Environment):  # type: ignore[misc]
    """One env that runs in a worker. Unknown public attributes are read from the real env.

    Args:
        env: A `pool.env(i)`; or an id or a factory, for which this owns a pool of one.
        **pool_options: Keywords of `Pool`, such as `seed`, for an id or a factory.
    """

    def __init__(self, env: Any, **pool_options: Unpack[PoolOptions]) -> None:
        self._env, self._close = open_single(env, pool_options)
        self._in_episode = False

    def reset(self) -> dm_env.TimeStep:
        """Begin an episode, and return its FIRST step."""
        obs, _ = self._env.reset()
        self._in_episode = True
        return dm_env.restart(obs)

    def step(self, action: Any) -> dm_env.TimeStep:
        """Take one step. On a fresh env, or after a LAST step, ignore the action and reset.

        The discount is 0 in a terminal state, and otherwise `info["discount"]` or 1.
        """
        if not self._in_episode:
            return self.reset()
        obs, reward, terminated, truncated, info = self._env.step(action)
        self._in_episode = not (terminated or truncated)
        if terminated:
            return dm_env.termination(reward, obs)
        discount = float(info.get("discount", 1.0))
        return (dm_env.truncation if truncated else dm_env.transition)(reward, obs, discount)

    def observation_spec(self) -> Any:
        """Return the observation space as a spec, or as a dict or tuple of specs."""
        return spec_of(self._env.observation_space, "observation")

    def action_spec(self) -> Any:
        """Return the action space as a spec, or as a dict or tuple of specs."""
        return spec_of(self._env.action_space, "action")

    def reward_spec(self) -> Any:
        """Return the spec of a reward, which has the pool's `reward_shape`."""
        shape = internals(self._env).origin.reward_shape
        return super().reward_spec().replace(shape=shape)

    def close(self) -> None:
        """Close the pool that this owns. A pool that lent its env stays open."""
        self._close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._env, name, value)
