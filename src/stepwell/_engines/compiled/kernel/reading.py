"""What a kernel's code names, found without running or compiling it."""

import dis
import sys
import sysconfig
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from stepwell._state.copying.own_code import codes_in, names_in

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def name_in_library(value: Any) -> str | None:
    """The name of a module, function or class of Python, NumPy or Numba, if that name finds it.

    A name alone does not do: a C function of the user's says that its module is `ctypes`.
    """
    if isinstance(value, ModuleType):
        return value.__name__ if _is_library(value) else None
    module_name = "numpy" if isinstance(value, np.ufunc) else getattr(value, "__module__", None)
    module = sys.modules.get(module_name) if isinstance(module_name, str) else None
    if module is None or not _is_library(module):
        return None
    for name in (getattr(value, "__name__", ""), getattr(value, "__qualname__", "")):
        found: Any = module
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is value:
            return f"{module_name} {name}"
    return None


def _is_library(module: ModuleType) -> bool:
    package = module.__name__.partition(".")[0]
    if package in sys.stdlib_module_names:  # Unless a module of the user's hides it.
        file = getattr(module, "__file__", None) or _STANDARD_LIBRARY
        return file.startswith((_STANDARD_LIBRARY, sys.base_prefix))
    return package in ("numpy", "numba")


def functions_reached(*roots: Any) -> Iterator[FunctionType]:
    """The roots, and the plain or jitted functions that they may call."""
    # Each value comes with the names in the function that refers to it.
    unread: list[tuple[Any, tuple[str, ...]]] = [(roots, ())]
    seen: set[Any] = set()
    while unread:
        value, names = unread.pop()
        if isinstance(value, tuple):
            unread += [(item, names) for item in value]
        elif isinstance(value, ModuleType):
            if (value, names) not in seen and not name_in_library(value):
                seen.add((value, names))
                unread.append((tuple(map(vars(value).get, names)), names))
        elif isinstance(function := getattr(value, "py_func", value), FunctionType):
            if function not in seen and not name_in_library(function):
                seen.add(function)
                names = tuple(names_in(function.__code__))
                cells = [cell.cell_contents for cell in function.__closure__ or ()]
                used = (*map(function.__globals__.get, names), *cells, function.__defaults__)
                unread.append((used, names))
                yield function


def attributes_named(*roots: Any) -> set[str]:
    return {name for each in functions_reached(*roots) for name in names_in(each.__code__)}


def attributes_assigned(*roots: Any) -> set[str]:
    codes = (code for each in functions_reached(*roots) for code in codes_in(each.__code__))
    steps = (step for code in codes for step in dis.get_instructions(code))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}
