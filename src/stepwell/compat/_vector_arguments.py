"""Gymnasium's rules for the arguments of a vector env, with its types of exception."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from stepwell._envs.base import Envs
from stepwell._envs.internals import internals
from stepwell._seeding import as_python, check_seed
from stepwell._values.spaces import Array

ObservationMode: TypeAlias = str | tuple[Space[Any], Space[Any]]


def observation_spaces(envs: Envs, mode: ObservationMode) -> tuple[Space[Any], Space[Any]]:
    """The batched and the single space. Raises if the envs' spaces differ more than they may."""
    _check_equal(envs, "action_space", "Action spaces must be equal.")
    single = envs.observation_space
    if mode == "same":
        advice = "If that is meant, pass observation_mode='different'."
        _check_equal(envs, "observation_space", advice)
        return batch_space(single, envs.num_envs), single
    if mode == "different":
        return batch_differing_spaces(_space_of_each(envs, "observation_space")), single
    if not (isinstance(mode, tuple) and [isinstance(each, Space) for each in mode] == [True] * 2):
        raise ValueError(
            "observation_mode must be 'same', 'different' or (batched space, single space), "
            f"not {mode!r:.80}."
        )
    if not is_space_dtype_shape_equiv(single, mode[1]):
        raise RuntimeError(
            f"observation_mode names {mode[1]}, but the envs have {single}. "
            "The shape and the dtype must be equal."
        )
    return mode


def _space_of_each(envs: Envs, name: str) -> list[Space[Any]]:
    if internals(envs).origin.is_list and not internals(envs).seat:
        return envs.get_attr(name)
    return [getattr(envs, name)] * envs.num_envs


def _check_equal(envs: Envs, name: str, advice: str) -> None:
    first, *others = _space_of_each(envs, name)
    for env_id, space in enumerate(others, 1):
        if space is not first and space != first:
            raise RuntimeError(
                f"env {env_id}'s {name} is {space}, but env 0's is {first}. {advice}"
            )


def reset_arguments(
    num_envs: int, seed: Any, options: dict[str, Any] | None
) -> tuple[Array, list[int | None], dict[str, Any] | None]:
    """The ids to reset, their seeds and their options. The caller's dict is left as it is."""
    seed = as_python(seed)
    if seed is None:
        seeds: Sequence[int | None] = [None] * num_envs
    elif isinstance(seed, Sequence):
        seeds = list(seed)
    else:
        seeds = range(first := check_seed(seed), first + num_envs)
    if len(seeds) != num_envs:
        raise ValueError(f"got {len(seeds)} seeds for {num_envs} envs.")
    ids = np.arange(num_envs)
    if isinstance(options, Mapping) and "reset_mask" in options:
        options = dict(options)
        ids = ids[check_mask(options.pop("reset_mask"), num_envs)]
    return ids, [seeds[env_id] for env_id in ids.tolist()], options


def check_mask(mask: Any, num_envs: int) -> Array:
    if not isinstance(mask, np.ndarray) or mask.dtype != np.bool_:
        raise TypeError(f"reset_mask must be a NumPy array of bools, not {mask!r:.80}.")
    if mask.shape != (num_envs,):
        raise ValueError(f"reset_mask must have the shape ({num_envs},), not {mask.shape}.")
    if not mask.any():
        raise ValueError("reset_mask must select at least one env, but it is all False.")
    return mask
