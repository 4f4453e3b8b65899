"""Which env a store was played on, in words that are the same in every process."""

import enum
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from stepwell._episodes.store.values import Encoder, Json, Unstorable
from stepwell._errors import Closed, Error
from stepwell._pool.envs import Envs
from stepwell._pool.view import View


def describe_envs(envs: Envs) -> list[dict[str, Json]]:
    """One entry for all envs, or for a list one each: episode k is played on entry k % count."""
    origin = envs._origin
    sources = list(origin.env) if origin.is_list else [origin.env]
    if origin.is_list and isinstance(envs, View):
        sources = [sources[number] for number in envs._scope.all.numbers]
    return [
        {"id": source, "kwargs": _describe_arguments(origin.env_kwargs)}
        if isinstance(source, str)
        else _ask(envs, row) | {"factory_arguments": _factory_arguments(source, origin.env_kwargs)}
        for source, row in zip(sources, _rows_to_ask(envs, len(sources)), strict=True)
    ]


def _rows_to_ask(envs: Envs, count: int) -> range:
    """A row of each of the first `count` envs. A seat has several rows to a world."""
    stride = max(1, envs.num_envs // count)
    return range(0, count * stride, stride)


def _ask(envs: Envs, row: int) -> dict[str, Json]:
    """A factory is known by what it makes: its own name may be `<lambda>`."""
    try:
        [answer] = envs.call(_introduce, ids=[row])
    except Closed:
        raise
    except Error:  # The env has failed, and is built again by a reset.
        envs.reset([row])
        [answer] = envs.call(_introduce, ids=[row])
    return dict(answer)


def _introduce(env: Any) -> dict[str, Json]:
    """Runs in the worker."""
    name = type(getattr(env, "unwrapped", env)).__name__
    spec = getattr(env, "spec", None)
    if not isinstance(getattr(spec, "id", None), str):
        return {"id": None, "kwargs": {}, "class": name}
    kwargs = dict(getattr(spec, "kwargs", {}))
    if steps := getattr(spec, "max_episode_steps", None):
        kwargs["max_episode_steps"] = steps
    return {"id": spec.id, "kwargs": _describe_arguments(kwargs), "class": name}  # type: ignore[union-attr]


def _factory_arguments(factory: Any, env_kwargs: Mapping[str, Any]) -> Json:
    if not isinstance(factory, partial):
        return _describe_arguments(env_kwargs)
    positional = {str(position): value for position, value in enumerate(factory.args)}
    return _describe_arguments({**positional, **factory.keywords, **env_kwargs})


def _describe_arguments(arguments: Mapping[str, Any]) -> Json:
    def describe(value: Any) -> Json:
        try:
            return _NamingEncoder().encode(value, "")
        except Unstorable:
            return f"<{type(value).__name__}>"

    return {name: describe(value) for name, value in arguments.items()}


class _NamingEncoder(Encoder):
    """An env's arguments may be anything. What cannot be stored is named instead."""

    def unknown(self, value: Any) -> Json:
        text = repr(value)
        # A repr in angle brackets tends to show an object's passing state, not its value.
        if text.startswith("<") and not (callable(value) or isinstance(value, enum.Enum)):
            text = type(value).__name__
        return f"<{re.sub(r' at 0x[0-9a-fA-F]+', '', text)}>"
