"""The one env behind a single-env adapter."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from stepwell._envs.base import Envs
from stepwell._envs.pool import Pool
from stepwell._envs.single import SingleEnv
from stepwell._errors import UsageError


def open_single(env: Any, pool_options: Mapping[str, Any]) -> tuple[SingleEnv, Callable[[], None]]:
    """Return the env, and a function that closes it and any pool that the adapter now owns."""
    if not isinstance(env, SingleEnv | Envs):
        env = Pool(env, 1, **pool_options)
    elif pool_options:
        raise UsageError(
            f"{', '.join(pool_options)} cannot be set for an env that is already in a pool. "
            "Pass such options to that pool."
        )
    if isinstance(env, SingleEnv):
        return env, env.close
    if env.num_envs != 1:
        raise UsageError(f"this adapter holds one env, but got {env.num_envs}. Pass pool.env(i).")
    return cast(SingleEnv, env.env(0)), env.close
