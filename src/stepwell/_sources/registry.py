"""Ids in Gymnasium's registry, and the caller's registrations made again in a worker."""

import copy
import difflib
import importlib
import pickle
import sys
import warnings
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any, NoReturn

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from stepwell._errors import UsageError, missing_extra
from stepwell._sources.base import PythonSource, Recipe
from stepwell._values.pickling import dump_by_value


def resolve(env_id: str, recipe: Recipe) -> PythonSource:
    module, _, name = env_id.rpartition(":")
    _import_provider(module, name)
    known = [*gymnasium.registry]
    if name not in known and name not in {each.rpartition("-v")[0] for each in known}:
        if module and callable(getattr(sys.modules[module], name, None)):
            raise UsageError(
                f"{env_id!r} names a class or factory, not an id. "
                f"Pass the thing itself: from {module} import {name}."
            )
        advice = (
            suggest(name, known)
            or "Register it, write 'module:Name-v0' to import its module, or pass a factory."
        )
        raise UsageError(f"there is no env with the id {name!r}. {advice}")
    return PythonSource([partial(_make, env_id, dict(recipe.env_kwargs))])


def find_spec(env_id: str) -> EnvSpec | None:
    """Return the spec that `gymnasium.make` would use: with no version in the id, the highest."""
    module, _, name = env_id.rpartition(":")
    if "/" in module:  # Another library's, such as "gem/game:Wordle-v0".
        return None
    _import_provider(module, name)
    versions = [spec for key, spec in gymnasium.registry.items() if key.rpartition("-v")[0] == name]
    highest = max(versions, key=lambda spec: spec.version or 0, default=None)
    return gymnasium.registry.get(name, highest)


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A question that names the ids most like `name`, or nothing if there are none."""
    by_lower_case = {each.lower(): prefix + each for each in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=3)
    options = " or ".join(repr(by_lower_case[each]) for each in close)
    return f"Did you mean {options}?" if close else ""


def _import_provider(module: str, name: str) -> None:
    try:
        if module:
            importlib.import_module(module)
        elif name.startswith("ALE/") or "NoFrameskip-v" in name:
            importlib.import_module("ale_py")
    except ImportError as error:
        if not module:
            raise missing_extra(repr(name), "atari", error) from None
        raise UsageError(
            f"cannot import {module!r} for the id {name!r} ({error}). "
            "Install it, or put its folder on sys.path."
        ) from None


def _make(env_id: str, kwargs: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    return gymnasium.make(env_id, **kwargs)


class _LazyEntryPoint:
    """An entry point that is unpickled only when used, since its module may import torch."""

    def __init__(self, entry_point: Any) -> None:
        self._blob = dump_by_value(entry_point)

    @cached_property
    def _target(self) -> Any:
        return pickle.loads(self._blob)

    @property
    def metadata(self) -> Any:
        return self._target.metadata

    def __call__(self, **kwargs: Any) -> Any:
        return self._target(**kwargs)

    def __getstate__(self) -> dict[str, bytes]:
        return {"_blob": self._blob}


def export_registrations() -> list[bytes]:
    exported = []
    for spec in list(gymnasium.registry.values()):
        try:
            portable = copy.copy(spec)
            for name in ("entry_point", "vector_entry_point"):
                entry_point = getattr(spec, name)
                if isinstance(entry_point, str) and entry_point.startswith("__main__:"):
                    entry_point = load_env_creator(entry_point)  # A worker has no such module.
                if callable(entry_point):
                    setattr(portable, name, _LazyEntryPoint(entry_point))
            exported.append(dump_by_value(portable))
        except Exception as error:  # That matters only to an env that makes this id.
            refusal = partial(
                _refuse, f"the registration of {spec.id!r} cannot be pickled: {error}"
            )
            exported.append(dump_by_value(EnvSpec(spec.id, refusal)))
    return exported


def _refuse(reason: str, **kwargs: Any) -> NoReturn:
    raise UsageError(f"{reason}. Register it by 'module:Class', or use backend='inline'.")


def import_registrations(exported: list[bytes]) -> None:
    # Importing an env's module registers its ids a second time.
    warnings.filterwarnings("ignore", message=".*Overriding environment")
    for blob in exported:
        try:
            spec = pickle.loads(blob)
        except Exception:  # An env that makes this id will say that it is missing.
            continue
        gymnasium.registry[spec.id] = spec
