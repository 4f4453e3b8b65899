"""One env of a pool, a view or a seat, as a plain `gymnasium.Env`."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium

from stepwell._batch import Batch, columns_of, step_result
from stepwell._envs.base import Envs
from stepwell._envs.copies import HandedOut
from stepwell._envs.internals import internals
from stepwell._errors import Error
from stepwell._pool.calls import (
    Reading,
)
from stepwell._values.spaces import Layout

_SPACES = ("observation_space", "action_space")


class SingleEnv(gymnasium.Env[Any, Any]):
    """One env. Unknown public attributes are read from the real env, whose methods run there.

    Assigning one sets it on the real env.
    """

    def __init__(self, view: Envs) -> None:
        self._copies = HandedOut()
        self._view, self._internals = view, internals(view)
        self._layout = Layout(view.observation_space)
        self._unplayed: Batch | None = None  # The only row of an episode in which it had no move.
        self.observation_space, self.action_space = view.observation_space, view.action_space
        self.render_mode, self.metadata = view.render_mode, view.metadata

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._copies.check()
        batch = self._view.reset(seed=[seed], options=options)
        super().reset(seed=None if seed is None else int(seed))
        self._unplayed = batch if batch.done.any() else None
        if not len(batch):
            raise Error(
                "the episode ended before this agent was due, so reset() has no observation. "
                "Reset again, or use the seat's own calls, whose batches may be empty."
            )
        return self._observation(batch), batch.infos[0]

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._copies.check()
        is_tuple = isinstance(self.action_space, gymnasium.spaces.Tuple)
        unplayed, self._unplayed = self._unplayed, None
        batch = unplayed or self._view.step([tuple(action) if is_tuple else action])
        return self._observation(batch), *step_result(batch, 0)

    def _observation(self, batch: Batch) -> Any:
        return self._layout.row(columns_of(batch), 0)

    def render(self) -> Any:
        return self._view.render()[0]

    def close(self) -> None:
        self._view.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._copies.check(name)
        is_method, value = self._internals.apply(
            Reading(_look_up, name), None, f"reading {name!r}"
        )[0]
        if self._internals.origin.backend in ("process", "ray"):
            self._copies.note(name, value)
        return self._remote_method(name) if is_method else value

    def __setattr__(self, name: str, value: Any) -> None:
        is_local = name.startswith("_") or name in _SPACES or hasattr(type(self), name)
        if is_local:
            super().__setattr__(name, value)
        if not is_local or name == "np_random":
            self.set_wrapper_attr(name, value)

    def _remote_method(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._view.call(_call_by_name, name, args, kwargs)[0]

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if not force and not hasattr(self, name):
            return False
        self._copies.forget(name)
        self._view.set_attr(name, [value])
        return True


def _look_up(name: str, env: Any) -> tuple[bool, Any]:
    # A bound method would be pickled with a copy of its env, and act on that.
    value = env.get_wrapper_attr(name)
    return (True, None) if inspect.ismethod(value) else (False, value)


def _call_by_name(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)
