"""OpenEnv's `Environment` classes, called as its server would call them."""

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_args, get_type_hints

from stepwell._engines.python.async_env import settled
from stepwell._errors import UsageError
from stepwell._sources.proxy import class_names, takes_keyword
from stepwell._sources.text import TEXT_KEY, TextEnv, reset_arguments


def is_openenv(made: Any) -> bool:
    return "Environment" in class_names(made, "openenv")


def is_adapted(env: Any) -> bool:
    """Whether an env of a pool is one of OpenEnv's."""
    return isinstance(env.unwrapped, OpenEnv)


def from_openenv(real: Any) -> "OpenEnv":
    methods = _method(real, "reset"), _method(real, "step")
    return (_AwaitedOpenEnv if any(map(inspect.iscoroutinefunction, methods)) else OpenEnv)(real)


class OpenEnv(TextEnv):
    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self._action_class = _action_class(real)
        self._text_field = _text_field(self._action_class)
        self._takes_seed = takes_keyword(_method(real, "reset"), "seed")
        self.metadata = {TEXT_KEY: "openenv"} if self._text_field else {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return _as_reset(self._call_reset(seed, options))

    def step(self, action: Any) -> Any:
        return _as_step(self._call_step(action))

    def _call_reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        super().reset(seed=seed)
        arguments = reset_arguments(seed if self._takes_seed else None, options)
        return _method(self._real, "reset")(**arguments)

    def _call_step(self, action: Any) -> Any:
        from openenv.core.env_server.serialization import deserialize_action

        if isinstance(action, str):
            action = {self._text_field: action} if self._text_field else self._parse(action)
        if isinstance(action, Mapping):
            action = deserialize_action(dict(action), self._action_class)
        return _method(self._real, "step")(action)

    def _parse(self, text: str) -> Any:
        with suppress(ValueError):
            if isinstance(fields := json.loads(text), dict):
                return fields
        raise UsageError(
            f"{text!r:.80} is no {self._action_class.__name__}, which is more than one text. "
            "Send a dict of its fields, or that dict as JSON, or an instance."
        )


class _AwaitedOpenEnv(OpenEnv):
    async def reset(  # type: ignore[override]
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> Any:
        return _as_reset(await settled(self._call_reset(seed, options)))

    async def step(self, action: Any) -> Any:  # type: ignore[override]
        return _as_step(await settled(self._call_step(action)))


def _method(real: Any, name: str) -> Any:
    """Return the env's `async def` form of a method if it has written one, and else the plain."""
    writers = [kind for kind in type(real).__mro__ if f"{name}_async" in vars(kind)]
    return getattr(real, f"{name}_async" if len(writers) > 1 else name)


def _action_class(real: Any) -> Any:
    """Return the class of the env's actions, from the hints of `step` or `Environment[...]`."""
    from openenv.core.env_server.types import Action

    named: list[Any] = []
    with suppress(NameError):  # Of a name that is imported only for type checkers.
        named += get_type_hints(real.step).values()
    for kind in type(real).__mro__:
        named += [each for base in vars(kind).get("__orig_bases__", ()) for each in get_args(base)]
    actions = (each for each in named if isinstance(each, type) and issubclass(each, Action))
    return next((each for each in actions if each is not Action), Action)


def _text_field(action_class: Any) -> str | None:
    """Return the name of an action's only needed field, if that is text."""
    fields = {name: f for name, f in action_class.model_fields.items() if name != "metadata"}
    needed = [name for name, field in fields.items() if field.is_required()] or list(fields)
    return needed[0] if len(needed) == 1 and fields[needed[0]].annotation is str else None


def _as_reset(observation: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    return observation.model_dump(exclude={"reward", "done", "metadata"}), observation.metadata


def _as_step(observation: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
    obs, info = _as_reset(observation)
    if observation.done and observation.reward is None:  # It gave no verdict, which is not a 0.
        info = {**info, "no_reward": True}
    return obs, float(observation.reward or 0), observation.done, False, info
