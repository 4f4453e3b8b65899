"""Stable-Baselines3's `VecEnv`, in place of `SubprocVecEnv` and `DummyVecEnv`."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias, Unpack, cast

import numpy as np
from stable_baselines3.common import vec_env

from stepwell._envs.internals import internals
from stepwell._errors import UsageError, warn
from stepwell._pool.calls import Reading, get_attribute, warn_of_near_names
from stepwell._transport.messages import Op
from stepwell._values.infos import Infos
from stepwell._values.spaces import Array
from stepwell.compat import _sb3_calls
from stepwell.compat._adapted import (
    Adapted,
    EnvsOrFactories,
    PoolOptions,
    rows_missing,
    unwrapping,
    warn_of_fork,
)
from stepwell.compat._endings import endings

__all__ = ["VecEnv"]

_Indices: TypeAlias = int | Iterable[int] | None


class VecEnv(vec_env.VecEnv):  # type: ignore[misc]
    """An SB3 vector env whose envs run in a pool.

    Seeds, autoreset and infos follow SB3, and an env's exception keeps its type.

    Args:
        env_fns: A factory per env; or a pool, a view or a seat, which is closed with this object.
        start_method: Workers are always fresh interpreters, so "fork" gets a warning.
        **pool_options: Keywords of `stepwell.Pool`, such as `workers` or `step_timeout`.
    """

    def __init__(
        self,
        env_fns: EnvsOrFactories,
        start_method: str | None = None,
        **pool_options: Unpack[PoolOptions],
    ) -> None:
        warn_of_fork("start_method", start_method, env_fns, pool_options)
        self._adapted: Adapted = unwrapping(Adapted, env_fns, pool_options, Op.STEP_WITH_AUTORESET)
        self._envs = envs = self._adapted.envs
        try:
            super().__init__(envs.num_envs, envs.observation_space, envs.action_space)
        except BaseException:
            self._adapted.close()
            raise
        self.metadata = dict(envs.metadata)

    def reset(self) -> Any:
        """Reset all envs as `seed` and `set_options` have asked, and return the observations."""
        if any(self._options) and len(self._options) != self.num_envs:
            raise UsageError(
                f"set_options() got {len(self._options)} dicts for {self.num_envs} envs. "
                "Pass one per env, or one for all."
            )
        options = [each or None for each in self._options] if any(self._options) else None
        batch = unwrapping(self._envs.reset, seed=self._seeds, options=options)
        self.reset_infos = list(batch.infos)
        self._reset_seeds()
        self._reset_options()
        return batch.obs

    def snapshot(self) -> list[bytes]:
        """Return bytes for each env, from which `restore` goes on. See `Envs.snapshot`."""
        return list(self._envs.snapshot())

    def restore(self, snapshots: bytes | Sequence[bytes]) -> Any:
        """Put the envs where snapshots were taken, and return the observations there."""
        batch = unwrapping(self._envs.restore, snapshots)
        self.reset_infos = list(batch.infos)
        return batch.obs

    def getattr_recursive(self, name: str) -> Any:
        """Look an attribute up for SB3's wrappers. `restore` is refused: it would bypass them."""
        if name == "restore":
            raise UsageError(
                "restore() would pass by the wrappers of this VecEnv, so they would neither change "
                "its observations nor know of it. Call envs.unwrapped.restore(), and with "
                "VecNormalize give its result to envs.normalize_obs()."
            )
        return getattr(self, name)

    def step_async(self, actions: Any) -> None:
        """Ask for a step. The actions are cast to the dtype of their space."""
        self._envs.send(actions)

    def step_wait(self) -> tuple[Any, Array, Array, list[dict[str, Any]]]:
        """Wait for the step, and return `(obs, rewards, dones, infos)`.

        An env that ended is reset. Its info is still the step's, with "terminal_observation".
        """
        batch = unwrapping(self._envs.recv)
        if len(batch) < self.num_envs:
            raise rows_missing()
        infos: list[dict[str, Any]]
        if cast(Infos, batch.step_infos).all_empty:
            infos = [{"TimeLimit.truncated": False} for _ in range(self.num_envs)]
        else:
            infos = [{**info, "TimeLimit.truncated": False} for info in batch.step_infos]
        for env_id, obs, _ in endings(batch):
            infos[env_id]["TimeLimit.truncated"] = not batch.terminated[env_id]
            infos[env_id]["terminal_observation"] = obs
            self.reset_infos[env_id] = batch.infos[env_id]
        return batch.obs, batch.rewards.astype(np.float32), batch.done, infos

    def close(self) -> None:
        """Close every env. A second call does nothing."""
        self._adapted.close()

    def get_images(self) -> list[Array | None]:
        """Return a frame per env. Without `render_mode="rgb_array"` it warns, and each is None."""
        if self.render_mode != "rgb_array":
            warn(f"images need render_mode='rgb_array', not {self.render_mode!r}.", UserWarning)
            return [None] * self.num_envs
        return list(self._envs.render())

    def has_attr(self, attr_name: str) -> bool:
        """Return whether every env has the attribute. Its value stays in the worker."""
        function = Reading(_sb3_calls.has_attribute, attr_name)
        return all(self._apply(function, None, f"has_attr({attr_name!r})"))

    def get_attr(self, attr_name: str, indices: _Indices = None) -> list[Any]:
        """Return each env's attribute, from the outermost wrapper that has it."""
        return self._apply(Reading(get_attribute, attr_name), indices, f"get_attr({attr_name!r})")

    def set_attr(self, attr_name: str, value: Any, indices: _Indices = None) -> None:
        """Set an attribute on each env's outermost wrapper, as SB3 does."""
        function = partial(_sb3_calls.set_on_outermost, attr_name, value)
        guesses = self._apply(function, indices, f"set_attr({attr_name!r})", sets=attr_name)
        warn_of_near_names(attr_name, guesses)

    def env_method(
        self, method_name: str, *method_args: Any, indices: _Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Call a method of each env, or of those at `indices`, and return the results."""
        function = partial(_sb3_calls.run_method, method_name, method_args, method_kwargs)
        return self._apply(function, indices, f"env_method({method_name!r})")

    def env_is_wrapped(self, wrapper_class: type, indices: _Indices = None) -> list[bool]:
        """Return whether each env has a wrapper of this class or of a subclass."""
        function = Reading(_sb3_calls.is_wrapped, _sb3_calls.class_name(wrapper_class))
        return self._apply(function, indices, "env_is_wrapped()")

    def _apply(
        self, function: Callable[[Any], Any], indices: _Indices, what: str, sets: str | None = None
    ) -> list[Any]:
        # SB3 indexes a list of envs, so an index may be negative or come twice.
        everyone = range(self.num_envs)
        listed = [indices] if isinstance(indices, np.integer) else self._get_indices(indices)
        ids = [everyone[index] for index in listed]
        groups = [ids] if len(set(ids)) == len(ids) else [[env_id] for env_id in ids]
        apply = internals(self._envs).apply
        return [each for group in groups for each in apply(function, group, what, sets)]
