"""`stepwell/<task>`, and users' own kernels."""

import dataclasses
import importlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium

from stepwell import kernels
from stepwell._engines.compiled import classic
from stepwell._engines.compiled.atari.options import Options as AtariOptions
from stepwell._engines.compiled.atari.options import atari_game_step
from stepwell._engines.compiled.kernel.c_libraries import WithCLibraries
from stepwell._engines.compiled.kernel.simulator import KernelSimulator, is_compiled
from stepwell._engines.compiled.mujoco.catalogue import TASKS as MUJOCO_TASKS
from stepwell._engines.compiled.mujoco.options import FOR_RENDERING, check, complete_options
from stepwell._engines.compiled.options import like_default, refuse_unknown
from stepwell._engines.compiled.threads import CAN_SHARE
from stepwell._errors import UsageError, missing_extra
from stepwell._sources.base import PythonSource, Recipe, SimulatorSource, Source
from stepwell._sources.registry import suggest

PREFIX = "stepwell/"


def has_engine(task: str) -> bool:
    """Whether `stepwell/<task>` exists, and what it needs is installed."""
    try:
        resolve(PREFIX + task, Recipe())
    except UsageError:
        return False
    return True


def installed_tasks() -> list[str]:
    """Return the tasks for which `has_engine` holds."""
    tasks = [task for task in (*classic.TASKS, *MUJOCO_TASKS) if has_engine(task)]
    with suppress(UsageError):
        tasks += _atari_roms(PREFIX)
    return tasks


def resolve(env_id: str, recipe: Recipe) -> Source:
    task, options, name = env_id.removeprefix(PREFIX), recipe.env_kwargs, repr(env_id)
    if task in classic.TASKS:
        return kernel_source(classic.TASKS[task], options, name)
    if task in MUJOCO_TASKS:
        return _mujoco_source(task, options, name)
    games, advice = {}, "Without the prefix, the id is looked up in Gymnasium."
    try:
        games = _atari_roms(name)
    except UsageError as error:
        if task.endswith("-v5"):
            advice = f"If it is an Atari game, {error}"
    if task in games:
        return _atari_source(games[task], recipe, name)
    close = suggest(task, [*classic.TASKS, *MUJOCO_TASKS, *games], PREFIX)
    raise UsageError(" ".join(filter(None, [f"there is no compiled env {name}.", close, advice])))


def kernel_source(env: kernels.Env, options: Mapping[str, Any], name: str) -> SimulatorSource:
    options, fields = _without_defaults(options), ("max_episode_steps", "compiled")
    render_mode = options.pop("render_mode", None)
    if render_mode and not (env.render or env.mujoco):
        raise UsageError(
            f"{name} takes no render_mode, since it has no render function. To watch an episode "
            "of a Gymnasium task, play it in Gymnasium's env with the same seed and actions."
        )
    for_camera = FOR_RENDERING if render_mode and not env.render else ()
    refuse_unknown(options, [*env.params, *fields, *for_camera], f"env_kwargs of {name}")
    params = {
        key: like_default(key, options.get(key, default), default)
        for key, default in env.params.items()
    }
    replaced = {key: options[key] for key in fields if key in options}
    env = dataclasses.replace(env, params=params, **replaced)
    if env.render:
        render_mode = render_mode or "rgb_array"
    elif render_mode:
        check("render_mode", render_mode)
    if env.mujoco is None:
        make: Callable[..., Any] = partial(KernelSimulator, env, render_mode=render_mode)
        return _block_source(make, env.compiled, env.step_seconds, name, "fast")

    _require(name, "mujoco", "mujoco.batch")
    from stepwell._engines.compiled.mujoco.simulator import MujocoSimulator

    if not os.path.isfile(path := os.path.abspath(os.path.expanduser(env.mujoco))):
        raise UsageError(f"{name} has no model: there is no file {path!r}.")
    camera = {key: check(key, options[key]) for key in for_camera if key in options}
    env = dataclasses.replace(env, mujoco=path)
    make = partial(MujocoSimulator, env, render_mode=render_mode, camera=camera)
    return _block_source(make, env.compiled, env.step_seconds, name, "mujoco")


def _mujoco_source(task: str, options: Mapping[str, Any], name: str) -> SimulatorSource:
    _require(name, "mujoco", "mujoco.batch", "gymnasium.envs.mujoco")
    from stepwell._engines.compiled.mujoco.task_simulator import TaskSimulator

    options = _without_defaults(options)
    compiled = like_default("compiled", options.pop("compiled", True), True)
    options = complete_options(task, options, f"env_kwargs of {name}")
    make = partial(TaskSimulator, task, options, compiled)
    return _block_source(make, compiled, MUJOCO_TASKS[task].step_seconds, name, "mujoco")


def _block_source(
    make: Callable[..., Any], compiled: bool, step_seconds: float | None, name: str, extra: str
) -> SimulatorSource:
    if compiled:
        _require(name, extra, "numba")
    compiled = is_compiled(compiled)
    return SimulatorSource(
        WithCLibraries(make),
        claims_rows=compiled and CAN_SHARE,
        default_backend="thread" if compiled else "inline",
        step_seconds=step_seconds if compiled else None,
    )


def _atari_roms(name: str) -> dict[str, str]:
    """The name of each game's ROM, by task."""
    _require(name, "atari", "ale_py")
    return {
        env_id.removeprefix("ALE/"): spec.kwargs["game"]
        for env_id, spec in gymnasium.registry.items()
        if spec.namespace == "ALE" and "game" in spec.kwargs
    }


def _atari_source(rom: str, recipe: Recipe, name: str) -> PythonSource:
    from stepwell._engines.compiled.atari.env import AtariEnv

    checked = AtariOptions.of(recipe.env_kwargs, f"env_kwargs of {name}")
    game_step = atari_game_step(recipe.env_kwargs)
    if recipe.reward_shape and (game_step or not recipe.wrappers):
        raise UsageError(
            f"reward_shape cannot be used with {name}, whose score is one number. Leave it out, or "
            "make the objectives in a wrapper, without reward_clip and episodic_life."
        )
    return PythonSource([partial(AtariEnv, rom, checked)], game_step=game_step)


def _without_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the two options for which None means the default, as it does to `gymnasium.make`."""
    return {
        name: value
        for name, value in options.items()
        if value is not None or name not in ("max_episode_steps", "render_mode")
    }


def _require(name: str, extra: str, *modules: str) -> None:
    try:
        for module in modules:
            importlib.import_module(module)
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise missing_extra(name, extra, ImportError(error)) from None
