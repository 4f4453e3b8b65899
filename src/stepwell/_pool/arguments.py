"""Checks of the plain arguments of public calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from stepwell._errors import UsageError
from stepwell._system import machine
from stepwell._system.launch import Bounds
from stepwell._values.pickling import Sealed, seal

WorkerEnv: TypeAlias = Mapping[str, str] | Callable[[int], Mapping[str, str]]
ResetOptions: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None

# Checked and ready for the workers, with an entry for each reset.
Seeds: TypeAlias = Sequence[int | None] | None
Options: TypeAlias = Sequence[Sealed[Any] | None] | None

_LEAST_MEMORY = 10_000_000  # No interpreter starts in less.


def check_count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise UsageError(f"{name} must be a whole number of 1 or more, not {value!r:.80}.")
    return int(value)


def check_seconds(value: Any, name: str, *, zero_allowed: bool = False) -> float | None:
    if value is None:
        return None
    is_number = isinstance(value, int | float | np.integer | np.floating)
    if not is_number or isinstance(value, bool) or not (value >= 0 if zero_allowed else value > 0):
        least = "0 or more" if zero_allowed else "more than 0"
        raise UsageError(f"{name} must be None or {least} seconds, not {value!r:.80}.")
    return float(value)


def check_flag(value: Any, name: str) -> bool:
    """Refuse all but a boolean, since "disabled" and `AutoresetMode.DISABLED` are both true."""
    if not isinstance(value, bool | np.bool_):
        raise UsageError(f"{name} must be True or False, not {value!r:.80}.")
    return bool(value)


def check_bounds(scratch: Any, memory_limit: Any) -> Bounds:
    if memory_limit is not None:
        is_number = isinstance(memory_limit, int | float | np.integer | np.floating)
        if not is_number or not _LEAST_MEMORY <= memory_limit < 2**63:
            raise UsageError(
                f"memory_limit must be None or a number of bytes, {_LEAST_MEMORY:_} or more, "
                f"not {memory_limit!r:.80}. For 2 GB, pass 2e9."
            )
        if not machine.LIMITS_MEMORY:
            raise UsageError("memory_limit works on Linux and Windows only. Leave it out.")
        memory_limit = int(memory_limit)
    return Bounds(check_flag(scratch, "scratch"), memory_limit)


def check_reward_shape(value: Any) -> tuple[int, ...]:
    if not isinstance(value, tuple | list) or len(value) > 1:
        raise UsageError(
            f"reward_shape must be () for one number, or (k,) for k objectives, not {value!r:.80}."
        )
    return tuple(check_count(size, "the number of objectives in reward_shape") for size in value)


def check_view(num_envs: int, autoreset: Any, inherited: bool) -> bool:
    """Return the `autoreset` of a new view of so many envs."""
    if not num_envs:
        raise UsageError("a view needs at least one env, but ids is empty.")
    return inherited if autoreset is None else check_flag(autoreset, "autoreset")


def check_type(value: Any, name: str, kind: Any, in_words: str) -> None:
    """Refuse a value of another type than `kind`. None always passes."""
    if value is not None and not isinstance(value, kind):
        raise UsageError(f"{name} must be {in_words}, not {value!r:.80}.")


def seal_options(
    options: Any, count: int, *, remote: bool
) -> list[Sealed[dict[str, Any]] | None] | None:
    """Prepare the options of `count` resets for workers, from one dict or a list of them."""
    if options is None:
        return None
    entries = options if isinstance(options, list | tuple) else [options] * count
    if len(entries) != count:
        raise UsageError(
            f"got {len(entries)} entries in options for {count} envs. Pass one each, or one dict."
        )
    sealed = {}
    for key, entry in {id(each): each for each in entries}.items():
        check_type(entry, "options", Mapping, "a dict, or a list with one for each id")
        sealed[key] = None if entry is None else seal(dict(entry), "options", remote=remote)
    return [sealed[id(entry)] for entry in entries]


def variables_by_worker(worker_env: WorkerEnv | None, workers: int) -> list[dict[str, str]]:
    variables = []
    for index in range(workers):
        given = (worker_env(index) if callable(worker_env) else worker_env) or {}
        check_type(given, "worker_env", Mapping, "a dict, or a function that returns one")
        for name, value in given.items():
            if not isinstance(name, str) or not isinstance(value, str):
                raise UsageError(f"worker_env must hold strings, but has {name!r}: {value!r}.")
        variables.append(dict(given))
    return variables
