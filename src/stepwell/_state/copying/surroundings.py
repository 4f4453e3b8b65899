"""What a pickle of an env's state refers to, and does not copy."""

import math
import random
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from stepwell._state.copying import physics
from stepwell._state.copying.own_code import Code
from stepwell._state.copying.variables import Variables


def shared() -> dict[str, Any]:
    """Return what belongs to the process, and so is the same object after a restore."""
    return {
        "numpy.random": np.random.mtrand._rand,  # noqa: SLF001
        "random": random.random.__self__,  # type: ignore[attr-defined]
        "numpy.nan": np.nan,
        "math.nan": math.nan,
        "stdout": sys.stdout,
        "stderr": sys.stderr,
    }


class Surroundings(NamedTuple):
    """What a pickle only refers to, since the env that loads it has the same."""

    layers: Mapping[int, Any]
    code: Code
    variables: Variables
    assets: physics.Assets
