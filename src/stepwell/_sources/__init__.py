"""From an id or a factory to an engine."""

import importlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from stepwell import kernels
from stepwell._errors import UsageError
from stepwell._sources.base import PythonSource, Recipe, Source

# The module whose `resolve(env_id, recipe)` handles the ids that start with each prefix.
_MODULES_BY_PREFIX: dict[str, str] = {
    "stepwell/": "compiled",
    "envpool/": "envpool",
    "kaggle/": "kaggle",
    "gem/": "text_ids",
    "textarena/": "text_ids",
}


def resolve(env: Any, recipe: Recipe) -> Source:
    """Return the source for a pool's `env` argument: an id, a factory, or a list of either."""
    if isinstance(env, Sequence) and not isinstance(env, str):
        return _resolve_list(list(env), recipe)
    source = _resolve_one(env, recipe)
    if not isinstance(source, PythonSource):
        for name in (
            "wrappers",
            "observation_space",
            "action_space",
            "isolate_rng",
            "reward_shape",
        ):
            if getattr(recipe, name) not in (None, (), False):
                raise UsageError(
                    f"{name} cannot be used with {env!r}, whose envs are stepped as one block. "
                    "Leave it out, or use the Gymnasium env."
                )
    return source


def is_prefixed(name: str) -> bool:
    """Whether it is an id that Gymnasium does not know, in which a colon follows no module."""
    return name.startswith(tuple(_MODULES_BY_PREFIX))


def _resolve_one(env: Any, recipe: Recipe) -> Source:
    if isinstance(env, Source):
        return env
    if isinstance(env, str):
        module = _MODULES_BY_PREFIX.get(env[: env.find("/") + 1], "registry")
        source: Source = importlib.import_module(f"{__name__}.{module}").resolve(env, recipe)
        return source
    if isinstance(env, kernels.Env):
        from stepwell._sources.compiled import kernel_source  # Most workers can do without.

        return kernel_source(env, recipe.env_kwargs, repr(env))
    if callable(env):
        return PythonSource([partial(env, **recipe.env_kwargs)])
    if hasattr(env, "reset") and hasattr(env, "step"):
        raise UsageError(
            "got an env that is already built, but a pool builds its own. "
            "Pass its id or a factory, such as `lambda: MyEnv()`."
        )
    raise UsageError(f"env must be an id, a factory or a list of them, not {env!r:.80}.")


def _resolve_list(envs: list[Any], recipe: Recipe) -> PythonSource:
    sources: dict[int, PythonSource] = {}  # By id, so that `[factory] * n` is pickled once.
    for key, env in {id(env): env for env in envs}.items():
        source = _resolve_one(env, recipe)
        if not isinstance(source, PythonSource):
            raise UsageError(
                f"{env!r} is stepped as one block and cannot be part of a list. "
                "Pass it alone, with num_envs."
            )
        sources[key] = source
    unsafe = next(filter(None, (source.unsafe_in_threads for source in sources.values())), None)
    game_steps = {source.game_step for source in sources.values()}
    return PythonSource(
        [sources[id(env)].factories[0] for env in envs],
        unsafe_in_threads=unsafe,
        game_step=_refuse_mixed_scores if len(game_steps) > 1 else next(iter(game_steps), None),
    )


def _refuse_mixed_scores(info: object) -> NoReturn:
    raise UsageError(
        "evaluate cannot report true scores for a list in which only some envs are stepwell's "
        "Atari games with reward_clip or episodic_life. Evaluate those in a pool of their own, or "
        "leave the two options out."
    )
