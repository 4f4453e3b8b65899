"""Chooses between an extension module and its Python twin."""

import os
from importlib.util import find_spec


def is_built(module: str) -> bool:
    """Whether to use this extension module. `STEPWELL_PURE_PYTHON=1` chooses the twins."""
    return os.environ.get("STEPWELL_PURE_PYTHON") != "1" and find_spec(module) is not None
