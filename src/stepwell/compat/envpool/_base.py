"""The calls that all of EnvPool's flavours share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np
from gymnasium import spaces

from stepwell._batch import Batch, columns_of, layout_of
from stepwell._envs.internals import internals
from stepwell._errors import EnvError, UsageError, warn
from stepwell._pool.rows import Ids, check_ids
from stepwell._values.infos import Info
from stepwell._values.spaces import Array, Layout
from stepwell.compat.envpool._infos import info_of
from stepwell.compat.envpool._setup import Setup
from stepwell.compat.envpool._spec import EnvSpec

_ADVICE = "The pool still works. The next action resets {ids}, and recv() has any other rows."

Result = TypeVar("Result")


class EnvPoolBase(ABC, Generic[Result]):
    """A pool with EnvPool's calls. An env that has ended ignores its next action, and resets.

    Attributes:
        config: Every option, by name.
        spec: The config and the spaces.
        all_env_ids: 0 to `num_envs - 1`.
        is_async: Whether `batch_size` is below `num_envs`.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup, self._adapted = setup, setup.open()
        self._envs = envs = self._adapted.envs
        internals(envs).set_advice(_ADVICE)
        self.config = dict(setup.config)
        self.spec: Any = EnvSpec(setup, envs)
        self.all_env_ids = np.arange(envs.num_envs, dtype=np.int32)
        self._batch_size: int = setup.config["batch_size"]
        self.is_async = self._batch_size < envs.num_envs
        self._takes_dicts = isinstance(envs.action_space, spaces.Dict)
        leaves = Layout(envs.observation_space).leaves
        self._dtypes = setup.observation_dtypes(leaves)
        self._casts = self._dtypes != [leaf.dtype for leaf in leaves]
        self._asked: list[Array] = []  # In sync mode, the ids in flight, in the caller's order.

    @abstractmethod
    def _result(self, batch: Batch) -> Result:
        """Return what `recv` and `step` return."""

    def __len__(self) -> int:
        return self._envs.num_envs

    def async_reset(self) -> None:
        """Ask for a reset of all envs. This is legal at any time: steps in flight are dropped."""
        self._envs.async_reset()
        self._asked.clear()

    def send(self, action: Any, env_id: Ids | None = None) -> None:
        """Ask for a step of all envs, or of those in `env_id`, and return."""
        action, env_id = self._unpack(action, env_id)
        ids = None if env_id is None else self._ids(env_id)
        self._envs.send(action, ids)
        if ids is not None and not self.is_async:
            self._asked.append(ids)

    def recv(self) -> Result:
        """Wait for `batch_size` rows, or for all that are in flight if those are fewer.

        The info's "env_id" says which envs they are. An env that failed raises `EnvError`.
        """
        batch = self._waiting(self._envs.recv, self._batch_size)
        if self._asked:
            order, self._asked = np.concatenate(self._asked), []
            if len(order) == len(batch) and order.tobytes() != batch.ids.tobytes():
                batch = batch[np.searchsorted(batch.ids, order)]
        return self._result(batch)

    def step(self, action: Any, env_id: Ids | None = None) -> Result:
        """Do `send` and then `recv`. In async mode the rows may be those of other envs."""
        action, env_id = self._unpack(action, env_id)
        if env_id is None and not self.is_async:
            return self._result(self._waiting(self._envs.step, action))
        self.send(action, env_id)
        return self.recv()

    def xla(self) -> tuple[Any, Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
        """Return `handle, recv, send, step`, for use under `jax.jit` and `lax.scan`.

        Each takes the latest handle first, and returns the next one. JAX must be installed.
        """
        from stepwell.compat.envpool._xla import xla_calls

        if Layout(self._envs.observation_space).has_pickled:
            raise UsageError(
                "xla() needs observations that are numbers of a fixed shape. "
                "Use step(), or give the env a wrapper that encodes them."
            )
        return xla_calls(self, self._result(self._envs.reset([])), self._batch_size)

    def seed(self, seed: Any = None) -> None:
        """Only warn, as EnvPool does. Pass `seed` to `make`."""
        warn("seeds are fixed when the pool is made. Pass seed to make().", UserWarning)

    def render(self, env_ids: Ids | int | None = None, camera_id: int | None = None) -> Any:
        """Return the frames of `env_ids`, or of `render_env_id`, as one array."""
        if self._envs.render_mode is None:
            raise UsageError(
                "render() needs a render_mode. Pass render_mode='rgb_array' to make()."
            )
        ids = self._ids(self._setup.render_env_id if env_ids is None else env_ids)
        if camera_id is None:
            frames = self._envs.render(ids)
        elif self._setup.native_spec:
            frames = self._envs.call("render", camera_id, ids=ids)
        else:
            raise UsageError(
                "only EnvPool's own engine can change cameras. "
                "To have it, pass render_camera_id to make()."
            )
        return None if self._envs.render_mode == "human" else np.array(frames)

    def close(self) -> None:
        """Close every env. A second call does nothing."""
        self._adapted.close()

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.config.items())
        return f"{type(self).__name__}({self._setup.source!r}, {options})"

    __str__ = __repr__

    def _unpack(self, action: Any, env_id: Ids | None) -> tuple[Any, Ids | None]:
        if isinstance(action, Mapping) and "action" in action and not self._takes_dicts:
            return action["action"], action.get("env_id") if env_id is None else env_id
        return action, env_id

    def _ids(self, env_id: Ids | int | None) -> Array:
        if env_id is None:
            return self.all_env_ids
        return check_ids([env_id] if isinstance(env_id, int | np.integer) else env_id, len(self))

    def _reset(self, env_id: Ids | None) -> Batch:
        """Reset envs, and return the first `batch_size` of them. `recv` has the rest."""
        ids = self._ids(env_id)
        first, rest = ids[: self._batch_size], ids[self._batch_size :]
        if len(rest):
            self._envs.async_reset(rest)
        self._asked = [asked[~np.isin(asked, ids)] for asked in self._asked]
        return self._waiting(self._envs.reset, first)

    def _waiting(self, wait: Any, argument: Any) -> Batch:
        try:
            batch: Batch = wait(argument)
        except EnvError:
            self._asked.clear()
            raise
        return batch

    def _observation(self, batch: Batch) -> Any:
        if not self._casts:
            return batch.obs
        pairs = zip(columns_of(batch), self._dtypes, strict=True)
        return layout_of(batch).batch([column.astype(dtype, copy=False) for column, dtype in pairs])

    def _info(self, batch: Batch) -> Info:
        return info_of(batch, self._setup)
