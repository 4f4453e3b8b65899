"""Finds what a policy holds: its attributes, closures and the variables that its code names."""

import functools
import logging
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from stepwell._episodes.padding import Padded
from stepwell._seeding import derive_seed
from stepwell._values.pickling import dump_by_value
from stepwell._values.spaces import Array, to_array

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, Space)
_GLOBAL_GENERATORS = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]  # No policy's own.


class Part(NamedTuple):
    """A value with no further parts. `variable` names the global variable that leads to it."""

    value: Any
    variable: str
    is_shared: bool  # It belongs to an imported module, and so was not copied with the policy.

    @property
    def is_private(self) -> bool:
        return self.is_shared and self.variable.rpartition(".")[2].startswith("_")


def parts_of(
    policy: Any, own_modules: Container[str], leave_out: Callable[[Any], bool] = lambda _: False
) -> dict[str, Part]:
    """Return the numbers, arrays and random generators that a policy can reach, by their paths.

    Of libraries only the objects count, and not the code or the modules.
    """
    parts: dict[str, Part] = {}
    seen: dict[tuple[int, str], Any] = {}
    queue = deque([("policy", Part(policy, "", False))])
    while queue:
        path, part = queue.popleft()
        value = part.value
        if any(value is each for each in _GLOBAL_GENERATORS) or leave_out(value):
            continue
        if _is_leaf(value):
            parts[path] = part
        elif (key := (id(value), part.variable)) not in seen:
            seen[key] = value
            queue.extend(_inside(path, part, own_modules))
    return parts


def _inside(path: str, part: Part, own: Container[str]) -> Iterator[tuple[str, Part]]:
    value, kind = part.value, type(part.value)
    if issubclass(kind, type):
        if _is_own(value.__module__, own):
            name = f"{value.__module__}.{value.__qualname__}"
            is_shared = vars(sys.modules.get(value.__module__, sys)).get(value.__name__) is value
            for member, each in vars(value).items():
                if callable(each) or not member.startswith("__"):
                    yield _variable(f"{name}.{member}", each, is_shared)
            yield from ((path, part._replace(value=base)) for base in value.__bases__)
        return
    # A library's distribution is only the result of a call, and a logger is the process's.
    if issubclass(kind, (ModuleType, logging.Logger, *_torch("distributions.Distribution"))):
        return
    if kind is FunctionType and _is_own(value.__module__, own):
        yield from _globals_of(value, own)
    yield path, Part(kind, "", False)
    for step, member in _members(value):
        yield path + step, part._replace(value=member)


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        for place, (key, member) in enumerate(list(dict.items(value))):
            yield f"[{key!r}]" if type(key) in _SCALARS else f"[{place}]", member
    elif issubclass(kind, (*_COLLECTIONS, np.ndarray)):
        members = value.flat if issubclass(kind, np.ndarray) else list(value)
        yield from ((f"[{place}]", member) for place, member in enumerate(members))
    elif kind is FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            try:
                yield f".{name}", cell.cell_contents
            except ValueError:  # The variable has no value yet.
                continue
        yield ".__defaults__", (value.__defaults__, value.__kwdefaults__)
    elif kind is functools.partial:
        yield from (("", value.func), (".args", value.args), (".keywords", value.keywords))
    elif kind is Padded:  # The rest of it is not the user's, and changes.
        yield "", value.policy
        return
    elif kind in (MethodType, BuiltinMethodType, staticmethod, classmethod, property):
        yield from (("", getattr(value, name, sys)) for name in ("__self__", "__func__", "fget"))
        return
    state: Any = object.__getstate__(value)
    for attributes in state if type(state) is tuple else (state,):
        yield from ((f".{name}", member) for name, member in dict(attributes or {}).items())


def _globals_of(function: FunctionType, own: Container[str]) -> Iterator[tuple[str, Part]]:
    names, module = _names_in(function.__code__), sys.modules.get(function.__module__, sys)
    todo: list[tuple[str, Mapping[str, Any], bool]] = [
        (function.__module__, function.__globals__, function.__globals__ is vars(module))
    ]
    for prefix, variables, is_shared in todo:
        for name in filter(variables.__contains__, names):
            value = variables[name]
            if type(value) is not ModuleType:
                yield _variable(f"{prefix}.{name}", value, is_shared)
            elif value.__name__ in own and all(value.__name__ != each[0] for each in todo):
                todo.append((value.__name__, vars(value), True))


def _variable(name: str, value: Any, is_shared: bool) -> tuple[str, Part]:
    name = name.removeprefix("__main__.")
    return name, Part(value, name, is_shared)


def _names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if type(each) is CodeType)
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _is_own(module: str | None, own: Container[str]) -> bool:
    """Return whether a module is the user's. One that is not imported sent its code by value."""
    return module is not None and (
        module == "__main__" or module in own or module not in sys.modules
    )


def _torch(name: str) -> tuple[type, ...]:
    """Return this class of torch's in a tuple, which is empty unless torch is imported."""
    found: Any = sys.modules.get("torch")
    for step in name.split("."):
        found = getattr(found, step, None)
    return (found,) if found else ()


def _is_leaf(value: Any) -> bool:
    kind = type(value)
    if kind is dict or kind in _COLLECTIONS:  # A large table of numbers is compared as one.
        members = value.values() if kind is dict else value
        return bool(value) and _SCALARS.issuperset(map(type, members))
    return kind in _SCALARS or is_array(value) or is_generator(value)


def is_array(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, np.ndarray | np.generic):
        return not value.dtype.hasobject
    return issubclass(kind, _torch("Tensor")) or _is_of_jax(value)


def _is_of_jax(value: Any) -> bool:
    return "jax" in sys.modules and isinstance(value, getattr(sys.modules["jax"], "Array", ()))


def is_key(value: Any) -> bool:
    """Return whether this is a random key of JAX's, of the new kind or of the old."""
    return _is_of_jax(value) and (
        str(value.dtype).startswith("key<")
        or (value.dtype == np.uint32 and value.shape[-1:] == (2,))
    )


def is_generator(value: Any) -> bool:
    return issubclass(type(value), (*_GENERATORS, *_torch("Generator")))


def as_array(value: Any) -> Array:
    if issubclass(type(value), _torch("Tensor")):
        return to_array(value.detach().cpu().to_dense())
    return np.asarray(sys.modules["jax"].random.key_data(value) if is_key(value) else value)


def digest(value: Any) -> Any:
    """Return a value that differs after the leaf has changed. That of an array can be sent."""
    if is_array(value):
        try:
            array = as_array(value)
        except (TypeError, ValueError, RuntimeError):  # It has no values yet, or is quantized.
            return None
        return array.shape, array.dtype.str, zlib.crc32(array.tobytes())
    if type(value) is dict or type(value) in _COLLECTIONS:
        return tuple(value.items() if type(value) is dict else value)
    return None if is_generator(value) else (value,)


def states_of(generators: Iterable[Any]) -> list[Any]:
    """Return values that differ after any draw from these generators or the global ones."""
    of_torch = [sys.modules["torch"].default_generator] if _torch("Generator") else []
    of_all = dump_by_value([random.getstate(), np.random.get_state(legacy=False)])
    return [of_all, *map(_state_of, (*generators, *of_torch))]


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):  # It has none, and never repeats itself.
        return object()
    is_of_torch = issubclass(type(generator), _torch("Generator"))
    return digest(generator.get_state()) if is_of_torch else dump_by_value(generator)


def reseed(generator: Any, seed: int) -> None:
    """Give a generator a new stream, which follows from `seed` and from the stream that it had."""

    def mixed(drawn: Any) -> int:
        return derive_seed(seed, f"generator {drawn}")

    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        bits.state = type(bits)(mixed(generator.random())).state
    elif isinstance(generator, np.random.RandomState | random.Random):
        generator.seed(mixed(generator.random()))
    elif isinstance(generator, Space):
        generator.seed(seed)
    else:
        generator.manual_seed(mixed(digest(generator.get_state())))
