"""One env of a pool behind Gymnasium's own interface."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import gymnasium

from stepwell._batch import Batch
from stepwell._errors import Error
from stepwell._transport.spaces import Layout

if TYPE_CHECKING:
    from stepwell._pool.envs import Envs


class SingleEnv(gymnasium.Env[Any, Any]):
    """Unknown public attributes are read from the real env, and its methods run there."""

    def __init__(self, view: "Envs") -> None:
        self._view = view
        self._layout = Layout(view.observation_space)
        self.observation_space, self.action_space = view.observation_space, view.action_space
        self.render_mode, self.metadata = view.render_mode, view.metadata

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        batch = self._view.reset(seed=[seed], options=options)
        super().reset(seed=None if seed is None else int(seed))
        if not len(batch):
            raise Error(
                "the episode ended before this agent was due, so reset() has no observation. "
                "Reset again, or use the seat's own calls, whose batches may be empty."
            )
        return self._observation(batch), batch.infos[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        is_tuple = isinstance(self.action_space, gymnasium.spaces.Tuple)
        batch = self._view.step([tuple(action) if is_tuple else action])
        ends = bool(batch.terminated[0]), bool(batch.truncated[0])
        return self._observation(batch), float(batch.rewards[0]), *ends, batch.infos[0]

    def _observation(self, batch: Batch) -> Any:
        return self._layout.row(batch._columns, 0)

    def render(self) -> Any:
        return self._view.render()[0]

    def close(self) -> None:
        self._view.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        is_method, value = self._view._apply(partial(_look_up, name), None, f"reading {name!r}")[0]
        return self._remote_method(name) if is_method else value

    def _remote_method(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._view.call(_call_by_name, name, args, kwargs)[0]

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if not force and not hasattr(self, name):
            return False
        self._view.set_attr(name, [value])
        return True


def _look_up(name: str, env: Any) -> tuple[bool, Any]:
    # A bound method would be pickled with a copy of its env, and act on that.
    value = env.get_wrapper_attr(name)
    return (True, None) if inspect.ismethod(value) else (False, value)


def _call_by_name(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)
