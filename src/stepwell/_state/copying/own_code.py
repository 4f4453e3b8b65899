"""Finds the classes and functions that an env uses and that cannot be imported, as a script's.

A pickle would bring copies, which the env would not know as its own: `self.phase is Phase.DAY` and
`self.act == self.patrol` would be false. So a snapshot only names them.
"""

import gc
import sys
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

Code: TypeAlias = Mapping[tuple[str, str], type | FunctionType]

SCALARS = frozenset({int, float, complex, str, bool, type(None), bytes})


def library_of(value: Any) -> str:
    """Return the package of its class, or nothing for a class of SWIG's."""
    return str(getattr(type(value), "__module__", "")).partition(".")[0]


def is_ours(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith("stepwell.")


def is_importable(value: type | FunctionType) -> bool:
    try:
        module = sys.modules.get(value.__module__) if value.__module__ != "__main__" else None
        return attrgetter(value.__qualname__)(module) is value
    except AttributeError:
        return False


def code_behind(objects: Iterable[Any]) -> Code:
    """Return the classes and functions that these objects use and that cannot be imported.

    Only code is followed, so every build of an env has the same ones.
    """
    found: dict[tuple[str, str], type | FunctionType] = {}
    pending: list[Any] = [type(each) for each in objects]
    seen = {}
    while pending:
        value = pending.pop()
        is_code = isinstance(value, type | FunctionType)
        if id(value) in seen or not gc.is_tracked(value) or (is_code and is_importable(value)):
            continue
        seen[id(value)] = value  # Which keeps its id from being given out again.
        if isinstance(value, type) or (is_code and _is_one_of_its_name(value)):
            found.setdefault((value.__module__, value.__qualname__), value)
        pending += _used_by(value)
    return found


def _is_one_of_its_name(function: FunctionType) -> bool:
    """Whether its name identifies it. That of a lambda or a closure does not."""
    return "<" not in "".join(function.__qualname__.split(".")[-2:])


def _used_by(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        variables = [value.__globals__.get(name) for name in names_in(value.__code__)]
        return [*variables, value.__closure__, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, type):
        return [*value.__bases__, *vars(value).values()]
    return [] if isinstance(value, ModuleType) else gc.get_referents(value)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and then that of the functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def names_in(code: CodeType) -> list[str]:
    """Return the globals and attributes that the code names, each once."""
    return list(dict.fromkeys(name for each in codes_in(code) for name in each.co_names))


def is_jax_key(value: Any) -> bool:
    """Whether it may be a key of JAX, of which the old kind is just two unsigned numbers."""
    if library_of(value) not in ("jax", "jaxlib"):
        return False
    dtype = str(getattr(value, "dtype", ""))
    return dtype.startswith("key") or (dtype == "uint32" and value.shape[-1:] == (2,))
