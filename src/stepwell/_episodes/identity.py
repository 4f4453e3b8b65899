"""Which env a store was played on, in words that are the same in every process."""

import enum
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from gymnasium.envs.registration import EnvSpec

from stepwell import kernels
from stepwell._envs.base import Envs
from stepwell._envs.internals import internals
from stepwell._errors import EnvError
from stepwell._pool.calls import Reading
from stepwell._pool.driver import Driver
from stepwell._sources import textarena
from stepwell._sources.base import PythonSource
from stepwell._sources.proxy import Proxy, real_env_of
from stepwell._store.digests import ObjectDigester, has_attributes
from stepwell._store.models import model_digest
from stepwell._store.values import Encoder, Json, Unstorable

# What each env has said of itself, by its row. It is kept since a world that has died cannot be
# asked again, and a seat cannot reset one alone.
_answers: WeakKeyDictionary[Driver, dict[tuple[int, bool], dict[str, Json]]] = WeakKeyDictionary()


def describe_envs(envs: Envs, *, by_name: bool) -> list[dict[str, Json]]:
    """Return one entry for all envs, or one each for a list, whose group g is on entry g % count.

    An argument that is not plain data is described by its content, or `by_name` as in format 1.
    """
    origin = internals(envs).origin
    # A seat's episodes are dealt to the pool's worlds, not to its rows.
    view = internals(envs).base
    answers, entries = _answers.setdefault(view.driver, {}), []
    for row, number in enumerate(view.scope.all.numbers[: None if origin.is_list else 1].tolist()):
        source = origin.env[number] if origin.is_list else origin.env
        if isinstance(source, str):
            entry = {"id": source, "kwargs": _describe_arguments(origin.env_kwargs, by_name)}
            entries.append(entry | _models(origin.env_kwargs))
            continue
        if isinstance(source, kernels.Env):
            kwargs = {**source.params, "max_episode_steps": source.max_episode_steps}
            kwargs |= origin.env_kwargs
            entry = {"id": None, "kwargs": _describe_arguments(kwargs, by_name)}
            models = _models({"mujoco": source.mujoco, **kwargs})
            entries.append(entry | {"class": source.step.__name__} | models)
            continue
        if (number, by_name) not in answers:
            answers[number, by_name] = _ask(envs, row, by_name, may_reset=not internals(envs).seat)
        entry, arguments = answers[number, by_name], _factory_arguments(source, origin.env_kwargs)
        described = {"factory_arguments": _describe_arguments(arguments, by_name)}
        entries.append(entry | described | _models(arguments, entry.get("models", {})))
    return entries


def _models(arguments: Mapping[str, Any], known: Mapping[str, str] | None = None) -> Json:
    """Return an entry's `models`: the digest of each argument that is the path of one."""
    found = {name: each for name, value in arguments.items() if (each := model_digest(value))}
    return {"models": {**(known or {}), **found}} if known or found else {}


def gymnasium_spec(envs: Envs) -> str | None:
    """Return what Gymnasium needs to build the env with its wrappers, as JSON.

    It is empty if the env has a spec that cannot be written, and None if it has none.
    """
    own = internals(envs)
    if own.seat or own.origin.is_list or not isinstance(own.origin.source, PythonSource):
        return None
    with suppress(EnvError):  # The env has failed, and only a reset builds it again.
        spec: str | None = own.apply(Reading(_spec_as_json), [0], "describing the env")[0]
        return spec
    return ""


def _spec_as_json(env: Any) -> str | None:
    """Return the env's spec as `gymnasium_spec` does. This runs in the worker."""
    if not isinstance(spec := getattr(env, "spec", None), EnvSpec):
        return None
    try:
        return spec.to_json()
    except Exception:  # An argument is a function or an object.
        return ""


def _ask(envs: Envs, row: int, by_name: bool, *, may_reset: bool) -> dict[str, Json]:
    """Have an env describe itself, since the name of its factory may be just `<lambda>`."""
    try:
        introduce = partial(_introduce, by_name=by_name)
        return dict(internals(envs).base.apply(introduce, [row], "describing the env")[0])
    except EnvError:
        if not may_reset:
            raise
    envs.reset([row])  # The env has failed, and this builds it again.
    return _ask(envs, row, by_name, may_reset=False)


def _introduce(env: Any, by_name: bool) -> dict[str, Json]:
    """Return the env's id, arguments and class. This runs in the worker."""
    inner = env.unwrapped
    if isinstance(inner, Proxy):
        inner = getattr(real := real_env_of(inner), "unwrapped", real)
    name = textarena.name_of(inner) if textarena.is_textarena(inner) else type(inner).__name__
    # PettingZoo calls all its classes raw_env, and ours stand for many envs. Both print a name.
    if name == "raw_env" or type(inner).__module__.startswith("stepwell."):
        name = _without_addresses(str(inner))
    spec: Any = getattr(env, "spec", None)
    if not isinstance(getattr(spec, "id", None), str):
        return {"id": None, "kwargs": {}, "class": name}
    kwargs = dict(getattr(spec, "kwargs", {}))
    if steps := getattr(spec, "max_episode_steps", None):
        kwargs["max_episode_steps"] = steps
    described = _describe_arguments(kwargs, by_name)
    return {"id": spec.id, "kwargs": described, "class": name, **_models(kwargs)}


def _factory_arguments(factory: Any, env_kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(factory, partial):
        return env_kwargs
    positional = {str(position): value for position, value in enumerate(factory.args)}
    return {**positional, **factory.keywords, **env_kwargs}


def _describe_arguments(arguments: Mapping[str, Any], by_name: bool) -> Json:
    def describe(value: Any) -> Json:
        try:
            return (_NamingEncoder() if by_name else _DigestingEncoder()).encode(value, "")
        except Unstorable:
            return f"<{type(value).__name__}>" if by_name else ObjectDigester().other(value)

    return {name: describe(value) for name, value in arguments.items()}


class _DigestingEncoder(Encoder):
    """Encodes any argument of an env. An object becomes a digest, since it may hold a secret."""

    def _tagged(self, value: Any) -> Json:
        return self.other(value) if has_attributes(value) else super()._tagged(value)

    def other(self, value: Any) -> Json:
        return ObjectDigester().other(value)


class _NamingEncoder(Encoder):
    def other(self, value: Any) -> Json:
        text = repr(value)
        # A repr in angle brackets tends to show an object's passing state, not its value.
        if text.startswith("<") and not (callable(value) or isinstance(value, enum.Enum)):
            text = type(value).__name__
        return f"<{_without_addresses(text)}>"


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)
