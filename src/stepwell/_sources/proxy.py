"""The base of the adapters that give another library's env Gymnasium's interface."""

import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import gymnasium

from stepwell._state.copying.copier import layers

_GYMNASIUM_FIELDS = frozenset(
    {"observation_space", "action_space", "metadata", "render_mode", "spec", "np_random"}
)
_MISSING = object()


class Proxy(gymnasium.Env[Any, Any]):
    """Attributes that Gymnasium does not define are read from the real env, and set on it."""

    _stored: tuple[str, ...] = ("_real", "_np_random", "_np_random_seed", "action_space")

    def __init__(self, real: Any) -> None:
        self._real = real

    def render(self, *args: Any, **kwargs: Any) -> Any:
        return self._real.render(*args, **kwargs) if hasattr(self._real, "render") else None

    def close(self) -> Any:  # It may have to be awaited.
        return self._real.close() if hasattr(self._real, "close") else None

    def __getattr__(self, name: str) -> Any:
        if name == "_real" or name.startswith("__") or name in _GYMNASIUM_FIELDS:
            raise AttributeError(name)
        return getattr(self._real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name in _GYMNASIUM_FIELDS:
            super().__setattr__(name, value)
        else:
            self.set_wrapper_attr(name, value)

    def get_wrapper_attr(self, name: str) -> Any:
        holder = self._holder_of(name)
        return getattr(self if holder is None else holder, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        holder = self._holder_of(name)
        if holder is None and not force:
            return False
        setattr(self._real if holder is None else holder, name, value)
        return True

    def _holder_of(self, name: str) -> Any:
        """The outermost layer that has the attribute itself, and not by forwarding."""
        if name in _GYMNASIUM_FIELDS or name in ("render", "unwrapped"):
            return self
        for layer in layers(self._real):
            if inspect.getattr_static(layer, name, _MISSING) is not _MISSING:
                return layer
        return None

    def _id_of_real_env(self) -> int:
        """The engine looks for this name. A public one would hide the real env's attribute."""
        return id(self._real)

    def __str__(self) -> str:
        return str(self._real)


# A function, since a public attribute of a proxy would hide the real env's of that name.
real_env_of: Callable[[Proxy], Any] = attrgetter("_real")


def class_names(value: Any, library: str) -> set[str]:
    """The names of those classes of `value` that a library defines, without importing it."""
    return {
        kind.__name__ for kind in type(value).__mro__ if kind.__module__.split(".")[0] == library
    }


def takes_keyword(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters)


def own_random_actions(seeds: dict[int, int], env: Any) -> dict[int, Any]:
    """Return, by position, what an adapter's own `random_action` gives for each seed."""
    play = env.get_wrapper_attr("random_action")
    return {position: play(seed, position) for position, seed in seeds.items()}
