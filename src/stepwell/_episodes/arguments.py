"""Checks of the arguments that `collect`, `evaluate` and `rollouts` share."""

from typing import Any

from stepwell._errors import UsageError
from stepwell._pool.arguments import check_count
from stepwell._pool.envs import Envs
from stepwell._seeding import check_seed


def check_players(envs: Any, policy: Any) -> None:
    if not isinstance(envs, Envs):
        raise UsageError(
            f"envs must be a pool, a view or a seat, not {envs!r:.80}. "
            "Make one with stepwell.Pool(env, num_envs=8)."
        )
    if policy is not None and not callable(policy):
        raise UsageError(
            f"policy must be a function from a Batch to actions, or None, not {policy!r:.80}."
        )


def check_limit(max_episode_steps: Any) -> int | None:
    if max_episode_steps is None:
        return None
    return check_count(max_episode_steps, "max_episode_steps")


def check_run_seed(envs: Envs, seed: Any) -> int | None:
    if seed is None:
        return None
    if not envs._origin.source.takes_seeds:
        raise UsageError(
            f"{envs._origin.env!r} takes no seed at a reset, so its episodes cannot be seeded one "
            "by one. Pass the seed to the pool, and seed=None here."
        )
    return check_seed(seed)
