"""Checks of the plain arguments of public calls."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from stepwell._errors import UsageError
from stepwell._transport.pickling import Sealed, seal

WorkerEnv: TypeAlias = Mapping[str, str] | Callable[[int], Mapping[str, str]]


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
    """Truth alone will not do: "disabled" and `AutoresetMode.DISABLED` are both true."""
    if not isinstance(value, bool | np.bool_):
        raise UsageError(f"{name} must be True or False, not {value!r:.80}.")
    return bool(value)


def check_view(num_envs: int, autoreset: Any, inherited: bool) -> bool:
    """Return the `autoreset` of a new view of so many envs."""
    if not num_envs:
        raise UsageError("a view needs at least one env, but ids is empty.")
    return inherited if autoreset is None else check_flag(autoreset, "autoreset")


def check_type(value: Any, name: str, kind: Any, in_words: str) -> None:
    """None always passes."""
    if value is not None and not isinstance(value, kind):
        raise UsageError(f"{name} must be {in_words}, not {value!r:.80}.")


def seal_options(options: Any, *, remote: bool) -> Sealed[dict[str, Any]] | None:
    """The options of a reset, ready for a worker."""
    check_type(options, "options", Mapping, "a dict")
    return None if options is None else seal(dict(options), "options", remote=remote)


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
