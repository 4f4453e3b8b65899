"""Gives new seeds to all the generators that an env holds, however deep."""

import gc
import random
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from stepwell._engines.copying import emulators
from stepwell._engines.copying.copier import attributes_of, layers
from stepwell._engines.copying.own_code import is_ours, library_of
from stepwell._engines.copying.pickles import shared
from stepwell._seeding import derive_seed

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# Beyond these lies the rest of the process.
_DEAD_ENDS = frozenset({"asyncio", "_asyncio", "concurrent", "logging", "threading", "uvloop"})


def reseed(env: Any, seed: int) -> None:
    """The env's own generator becomes what `reset(seed=seed)` would make it."""
    for number, generator in enumerate(list(_generators_of(env))):
        is_own = generator is env.unwrapped._np_random
        new = seed if is_own else derive_seed(seed, f"generator {number}")
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(new).state
        elif isinstance(generator, np.random.RandomState | random.Random):
            generator.seed(new)
        else:
            emulators.reseed(generator, new)


def _generators_of(env: Any) -> Iterator[Any]:
    """In an order that does not depend on the env's past."""
    pending = [value for layer in layers(env) for _, value in sorted(attributes_of(layer).items())]
    seen = {id(value): value for value in (*layers(env), *shared().values())}
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, _GENERATORS) or emulators.is_emulator(value):
            yield value
        else:
            pending += _contents(value)


def _contents(value: Any) -> list[Any]:
    kind = type(value)
    if kind is np.ndarray and value.dtype.hasobject:
        return list(value.flat)
    if not gc.is_tracked(value) or isinstance(value, type | ModuleType) or is_ours(kind):
        return []
    if kind is FunctionType:
        return [value.__closure__, value.__defaults__]
    if library_of(value) in _DEAD_ENDS:
        return []
    if kind.__dictoffset__:  # Until this is asked for, its fields are listed in another order.
        object.__getattribute__(value, "__dict__")
    return gc.get_referents(value)
