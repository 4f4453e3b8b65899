"""From a task's name and EnvPool's options to the engine that will run it, and its arguments."""

import importlib.util
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete

from stepwell._engines.compiled.atari.options import enlarges
from stepwell._envs.base import Envs
from stepwell._errors import UsageError, did_you_mean
from stepwell._pool.arguments import check_count
from stepwell._seeding import as_python
from stepwell._sources import compiled
from stepwell._sources.registry import suggest
from stepwell._system import machine
from stepwell._transport.messages import Op
from stepwell._values.spaces import Leaf
from stepwell.compat._adapted import POOL_OPTIONS, Adapted
from stepwell.compat.envpool._tasks import ATARI, TASKS, Task

_COMMON: dict[str, Any] = {
    "num_envs": 1,
    "batch_size": 0,
    "num_threads": 0,
    "max_num_players": 1,
    "thread_affinity_offset": -1,
    "seed": 42,
    "env_seed": (),
    "gym_reset_return_info": True,
}
# These act on single Python envs, and a block of compiled ones has none.
_FOR_PYTHON_ENVS = ("render_mode", "wrappers", "observation_space", "action_space", "isolate_rng")


@dataclass(frozen=True)
class Setup:
    """What to run, and how it is to look.

    Attributes:
        config: Every option, as EnvPool would report it.
        task: Set where the env is not EnvPool's own, but is to look like it.
        native_spec: EnvPool's spec, where the env is its own.
        render_env_id: The env that `render` draws by default.
    """

    source: str | Envs
    config: dict[str, Any]
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    task: Task | None = None
    native_spec: Any = None
    pool_options: Mapping[str, Any] = field(default_factory=dict)
    render_env_id: int = 0

    def open(self) -> Adapted:
        if isinstance(self.source, Envs):
            return Adapted(self.source, self.pool_options, Op.STEP_OR_RESET)
        config = self.config
        seeds = config["env_seed"] or range(config["seed"], config["seed"] + config["num_envs"])
        # By default a compiled engine has threads that claim rows, which beat fixed shares.
        is_compiled = self.source.startswith(compiled.PREFIX)
        takes_all_cores = is_compiled and config["num_threads"] >= machine.usable_cores()
        options = {
            "num_envs": config["num_envs"],
            "seed": [seed % 2**32 for seed in seeds],  # EnvPool takes negative ones too.
            "workers": None if takes_all_cores else config["num_threads"] or None,
            **self.pool_options,
            "env_kwargs": {**self.env_kwargs, **(self.pool_options.get("env_kwargs") or {})},
        }
        return Adapted(self.source, options, Op.STEP_OR_RESET)

    def envpools_spec(self) -> Any:
        """EnvPool's spec of this task, whichever engine runs it."""
        task_id = self.source.removeprefix(compiled.PREFIX) if isinstance(self.source, str) else ""
        if self.native_spec is None and not (self.task and _envpool_has(task_id)):
            raise UsageError(
                f"array specs are EnvPool's own, and it lacks {self.source!r} or is not installed. "
                "Use observation_space and action_space."
            )
        config = {name: value for name, value in self.config.items() if name != "env_seed"}
        return self.native_spec or _make_spec(task_id, config)

    def observation_dtypes(self, leaves: Sequence[Leaf]) -> list[Any]:
        """Those of EnvPool's arrays, which are not always its spaces': a mask is bool, not int8."""
        if self.native_spec is None:
            return [np.int32 if isinstance(each.space, Discrete) else each.dtype for each in leaves]
        arrays = self.native_spec.state_array_spec
        by_path = {tuple(key.replace(":", ".").split(".")): arrays[key].dtype for key in arrays}
        if not leaves[0].path:  # The one part of an observation stands for it, whatever its key.
            return [dtype for path, dtype in by_path.items() if path[0] == "obs"]
        return [by_path["obs", *map(str, leaf.path)] for leaf in leaves]

    def open_one(self) -> Adapted:
        return replace(self, config=self.config | {"num_envs": 1, "env_seed": []}).open()


def setup_for(task_id: str | Envs, options: Mapping[str, Any]) -> Setup:
    given = {name: value for name, value in options.items() if name not in _COMMON}
    pool_options = {name: given.pop(name) for name in POOL_OPTIONS & given.keys()}
    render_env_id = given.pop("render_env_id", 0)
    common = {name: options[name] for name in _COMMON if name in options}
    if isinstance(task_id, Envs):
        if fixed := sorted({*given, *common} - {"batch_size", "gym_reset_return_info"}):
            raise UsageError(f"{fixed} cannot be applied to envs that are already running.")
        setup = Setup(task_id, {})
        common["num_envs"] = task_id.num_envs
    elif isinstance(task_id, str):
        unset: tuple[Any, ...] = (None, False, (), [])
        for_python = [name for name in _FOR_PYTHON_ENVS if options.get(name) not in unset]
        setup = _choose(task_id, given, for_python)
    else:
        raise UsageError(f"task_id must be a task's name or a pool, not {task_id!r:.80}.")
    config = _common_config(common) | setup.config
    return replace(setup, config=config, pool_options=pool_options, render_env_id=render_env_id)


def all_tasks() -> list[str]:
    return list(dict.fromkeys([*_envpools_tasks(), *compiled.installed_tasks()]))


def _choose(task_id: str, given: dict[str, Any], for_python: list[str]) -> Setup:
    """`for_python` names the given options that need Python envs."""
    is_compiled = compiled.has_engine(task_id)
    task = TASKS.get(task_id, ATARI if is_compiled else None)
    rendering = {"render_mode": mode} if (mode := given.pop("render_mode", None)) else {}
    if task is None:
        if not (for_python and task_id in gymnasium.registry) and _envpool_has(task_id):
            return _native(task_id, given | rendering, for_python)
        _check_registered(task_id)
        spec = gymnasium.registry.get(task_id)
        known = ("max_episode_steps", "reward_threshold")
        config = {name: getattr(spec, name, None) for name in known} | given
        given.pop("reward_threshold", None)
        return Setup(task_id, config, given | rendering)

    defaults = {**task.options, **task.fixed}
    if task.reward_threshold is not None:
        defaults["reward_threshold"] = task.reward_threshold
    changed = [name for name, value in given.items() if task.fixed.get(name, value) != value]
    if task is ATARI:
        changed += [
            name for name in ("img_height", "img_width") if enlarges({name: given.get(name)})
        ]
    beyond_ours = bool(changed or given.keys() - defaults.keys())
    if (beyond_ours or not (is_compiled or for_python)) and _envpool_has(task_id):
        return _native(task_id, given | rendering, for_python)
    _check_known(task_id, given, defaults)
    if changed:
        raise UsageError(
            f"{changed[0]}={given[changed[0]]!r} needs EnvPool's own {task_id}. "
            "Install it with: pip install envpool"
        )
    config = defaults | given
    on_engine = is_compiled and (task is ATARI or not for_python)
    source = compiled.PREFIX + task_id if on_engine else task_id
    return Setup(source, config, task.env_kwargs(config) | rendering, task)


def _envpools_tasks() -> list[str]:
    if importlib.util.find_spec("envpool") is None:
        return []
    return list(importlib.import_module("envpool").list_all_envs())


def _envpool_has(task_id: str) -> bool:
    return task_id in _envpools_tasks()


def _make_spec(task_id: str, config: Mapping[str, Any]) -> Any:
    return importlib.import_module("envpool").make_spec(task_id, **config)


def _native(task_id: str, given: dict[str, Any], for_python: list[str]) -> Setup:
    if for_python := [name for name in for_python if name != "render_mode"]:
        raise UsageError(
            f"{for_python[0]} needs Gymnasium's env, but only EnvPool has {task_id} with the "
            f"options {given}. Leave one or the other out."
        )
    spec = _make_spec(task_id, given)
    config = {name: value for name, value in spec.config._asdict().items() if name not in _COMMON}
    return Setup(f"envpool/{task_id}", config, given, native_spec=spec)


def _check_registered(task_id: str) -> None:
    if task_id not in gymnasium.registry and not {":", "/"} & set(task_id):
        advice = suggest(task_id, gymnasium.registry)
        raise UsageError(
            f"there is no task {task_id!r}. {advice}{advice and ' '}Atari games need "
            "pip install 'stepwell[atari]', and EnvPool's own tasks pip install envpool."
        )


def _check_known(task_id: str, given: Mapping[str, Any], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            guess = did_you_mean(name, [*known, *_COMMON, *POOL_OPTIONS])
            advice = guess or f"It has {', '.join(known)}."
            raise TypeError(f"{task_id} has no option {name!r}. {advice}")


def _common_config(given: Mapping[str, Any]) -> dict[str, Any]:
    config = _COMMON | dict(given)
    count = config["num_envs"] = check_count(config["num_envs"], "num_envs")
    config["batch_size"] = check_count(config["batch_size"] or count, "batch_size")
    if config["batch_size"] > count:
        raise UsageError(f"batch_size is {config['batch_size']}, but there are only {count} envs.")
    if config["num_threads"] != 0:
        check_count(config["num_threads"], "num_threads, unless it is 0,")
    for name, instead in [
        ("max_num_players", "For several agents in one env, use stepwell.MultiAgentPool."),
        ("thread_affinity_offset", "To pin the program to some cores, start it with taskset."),
    ]:
        if config[name] != _COMMON[name]:
            raise UsageError(f"{name} can only be {_COMMON[name]}. {instead}")
    if isinstance(config["seed"], Sequence | np.ndarray):
        config["seed"], config["env_seed"] = _COMMON["seed"], config["seed"]
    config["seed"] = _check_seed(config["seed"])
    config["env_seed"] = [_check_seed(seed) for seed in config["env_seed"]]
    return config


def _check_seed(seed: Any) -> int:
    seed = as_python(seed)
    if not isinstance(seed, int | np.integer) or not -(2**31) <= seed < 2**31:
        raise UsageError(f"a seed must be an integer that fits int32, not {seed!r:.80}.")
    return int(seed)
