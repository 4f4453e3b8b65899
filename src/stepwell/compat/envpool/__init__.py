"""EnvPool's interface: `from stepwell.compat import envpool` in place of `import envpool`.

A task runs on stepwell's compiled engine where there is one, else on EnvPool's own, else as
Gymnasium's env. Resets are legal at any time, and no `recv` waits for what cannot come.
"""

from typing import Any, Literal, overload

from stepwell._envs.base import Envs
from stepwell._errors import UsageError
from stepwell.compat.envpool._gym import GymnasiumEnvPool, LegacyEnvPool
from stepwell.compat.envpool._setup import all_tasks, setup_for
from stepwell.compat.envpool._spec import EnvSpec

__all__ = ["list_all_envs", "make", "make_dm", "make_gym", "make_gymnasium", "make_spec"]

_ENV_TYPES = ("gymnasium", "gym", "gym_legacy", "dm")


@overload
def make(
    task_id: str | Envs, env_type: Literal["gymnasium", "gym"], **config: Any
) -> GymnasiumEnvPool: ...
@overload
def make(task_id: str | Envs, env_type: str, **config: Any) -> Any: ...
def make(task_id: str | Envs, env_type: str, **config: Any) -> Any:
    """Make a pool with EnvPool's calls.

    Args:
        task_id: A task's name; or a pool, a view or a seat, which is closed with the result.
        env_type: "gymnasium" or its alias "gym"; "dm"; or "gym_legacy" for the four-value
            results of EnvPool 0.5.
        **config: EnvPool's options for the task, and those of `stepwell.Pool`.

    Raises:
        UsageError: The task is unknown, or an option's value cannot be used.
        TypeError: The task has no option of one of these names.
    """
    if env_type not in _ENV_TYPES:
        raise UsageError(f"env_type must be one of {_ENV_TYPES}, not {env_type!r:.80}.")
    if env_type == "gym_legacy":
        return LegacyEnvPool(setup_for(task_id, {"gym_reset_return_info": False, **config}))
    if not config.get("gym_reset_return_info", True):
        raise ValueError("gym_reset_return_info=False needs env_type='gym_legacy'.")
    if env_type == "dm":
        from stepwell.compat.envpool._dm import DmEnvPool

        return DmEnvPool(setup_for(task_id, config))
    return GymnasiumEnvPool(setup_for(task_id, config))


def make_gymnasium(task_id: str | Envs, **config: Any) -> GymnasiumEnvPool:
    """Make a pool with Gymnasium's five-value results. See `make`."""
    return make(task_id, "gymnasium", **config)


def make_gym(task_id: str | Envs, **config: Any) -> GymnasiumEnvPool:
    """Do the same as `make_gymnasium`, as today's EnvPool does."""
    return make_gymnasium(task_id, **config)


def make_dm(task_id: str | Envs, **config: Any) -> Any:
    """Make a pool whose results are dm_env's `TimeStep`s. See `make`."""
    return make(task_id, "dm", **config)


def list_all_envs() -> list[str]:
    """Return the tasks of EnvPool and of the compiled engines, as far as those are installed."""
    return all_tasks()


def make_spec(task_id: str, **config: Any) -> EnvSpec:
    """Return the config and the spaces that `make` would give. It builds one env to learn them."""
    setup = setup_for(task_id, config)
    adapted = setup.open_one()
    try:
        return EnvSpec(setup, adapted.envs)
    finally:
        adapted.close()
