"""What SB3's `VecEnv` does to an env. These run in the workers, so nothing here imports torch."""

from typing import Any

import gymnasium

from stepwell._pool.calls import near_name


def has_attribute(name: str, env: Any) -> bool:
    try:
        env.get_wrapper_attr(name)
    except AttributeError:
        return False
    return True


def set_on_outermost(name: str, value: Any, env: Any) -> str:
    guess = near_name(name, env)
    if isinstance(env, gymnasium.Env):
        setattr(env, name, value)
    else:  # A stand-in for one env of a block, which would take the value and forget it.
        env.set_wrapper_attr(name, value)
    return guess


def run_method(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], env: Any) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)


def class_name(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__name__


def is_wrapped(wrapper_name: tuple[str, str], env: Any) -> bool:
    """Compare classes by name, since unpickling SB3's `Monitor` would import torch."""
    while isinstance(env, gymnasium.Wrapper):
        if wrapper_name in map(class_name, type(env).__mro__):
            return True
        env = env.env
    return False
