"""Checks the options of a compiled env. One that it cannot honour is refused, never ignored."""

import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from stepwell._errors import UsageError, did_you_mean


def refuse_unknown(given: Iterable[str], known: Collection[str], what: str) -> None:
    """Refuse names that are not `known`. `what` is such as "env_kwargs of 'stepwell/Ant-v5'"."""
    for name in given:
        if name not in known:
            guess = did_you_mean(str(name), known, cutoff=0.75)
            raise UsageError(
                f"{name!r} is not supported in the {what}. {guess}{guess and ' '}"
                f"Supported: {', '.join(known) or 'nothing'}."
            )


def like_default(name: str, value: Any, default: Any) -> Any:
    """`value` as the bool, int, float or array that `default` is, with nothing rounded away."""
    if type(value) is type(default) is float and value == value:  # The usual case, and no NaN.
        return value
    if not isinstance(default, Real | np.bool_):
        return like_array(name, value, np.asarray(default))
    if isinstance(default, bool | np.bool_):
        if isinstance(value, Integral | np.bool_) and value in (0, 1):
            return bool(value)
        raise UsageError(f"{name} must be True or False, not {value!r:.80}.")
    if isinstance(default, Integral):
        if isinstance(value, Integral) and abs(int(value)) < 2**63:
            return int(value)
        raise UsageError(f"{name} must be an integer, as its default is, not {value!r:.80}.")
    if isinstance(value, Real) and not math.isnan(value):
        return float(value)
    raise UsageError(f"{name} must be a number, not {value!r:.80}.")


def like_array(name: str, value: Any, present: Any, *, allow_nan: bool = False) -> Any:
    """Return `value` in the shape and dtype of `present`, with nothing broadcast or rounded."""
    try:
        given = np.asarray(value)
    except ValueError:  # Lists of unequal lengths.
        given = np.asarray(None)
    if given.dtype.kind not in "biuf" or given.shape != present.shape:
        wanted = f"have shape {present.shape}" if present.ndim else "be one number"
        raise UsageError(f"{name} must {wanted} for each env, not {value!r:.80}.")
    if present.dtype.kind == "f":
        if not allow_nan and np.isnan(given).any():
            raise UsageError(f"{name} must hold no NaN, and got {value!r:.80}.")
        return given.astype(present.dtype)
    with np.errstate(invalid="ignore"):
        cast = given.astype(present.dtype)
    if (cast != given).any():
        raise UsageError(
            f"{name} must hold whole numbers or flags that fit {cast.dtype}, not {value!r:.80}."
        )
    return cast


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise UsageError(f"{name} must be an integer of 1 or more, not {value!r:.80}.")
    return int(value)
