"""`stepwell/<task>`, and users' own kernels."""

import dataclasses
import importlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from stepwell import kernels
from stepwell._engines import classic
from stepwell._engines.kernel.simulator import KernelSimulator
from stepwell._engines.options import like_default, refuse_unknown
from stepwell._errors import UsageError, missing_extra
from stepwell._sources.base import Recipe, SimulatorSource, Source
from stepwell._sources.registry import suggest

PREFIX = "stepwell/"


def has_engine(task: str) -> bool:
    """Whether `stepwell/<task>` exists, and what it needs is installed."""
    try:
        resolve(PREFIX + task, Recipe())
    except UsageError:
        return False
    return True


def resolve(env_id: str, recipe: Recipe) -> Source:
    task, options = env_id.removeprefix(PREFIX), dict(recipe.env_kwargs)
    if task in classic.TASKS:
        return kernel_source(classic.TASKS[task], options, repr(env_id))
    advice = suggest(task, classic.TASKS, PREFIX)
    raise UsageError(f"there is no compiled env {env_id!r}. {advice}")


def kernel_source(env: kernels.Env, options: Mapping[str, Any], name: str) -> SimulatorSource:
    options, fields = _without_rendering(options, name), ("max_episode_steps", "compiled")
    refuse_unknown(options, [*env.params, *fields], f"env_kwargs of {name}")
    params = {
        key: like_default(key, options.get(key, default), default)
        for key, default in env.params.items()
    }
    replaced = {key: options[key] for key in fields if options.get(key) is not None}
    env = dataclasses.replace(env, params=params, **replaced)
    if env.compiled:
        _require(name, "fast", "numba")
    return SimulatorSource(
        partial(KernelSimulator, env),
        default_backend="thread" if env.compiled else "inline",
        step_seconds=env.step_seconds if env.compiled else None,
    )


def _without_rendering(options: Mapping[str, Any], name: str) -> dict[str, Any]:
    rest = dict(options)
    if rest.pop("render_mode", None) is not None:
        raise UsageError(
            f"{name} takes no render_mode. To watch an episode, play it in Gymnasium's env "
            "with the same seed and actions."
        )
    return rest


def _require(name: str, extra: str, *modules: str) -> None:
    try:
        for module in modules:
            importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(name, extra, error) from None
