"""Gives new seeds to all the generators that an env holds, however deep."""

import gc
import random
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from stepwell._errors import UsageError
from stepwell._seeding import derive_seed
from stepwell._state.copying import emulators
from stepwell._state.copying.copier import attributes_of, layers
from stepwell._state.copying.memory import is_a
from stepwell._state.copying.own_code import is_jax_key, is_ours, library_of
from stepwell._state.copying.paths import DEAD_ENDS
from stepwell._state.copying.surroundings import shared
from stepwell._state.snapshot import NO_SEED_FOR_JAX

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def reseed(env: Any, seed: int) -> None:
    """Seed every generator in the env. Its `np_random` becomes what `reset(seed=seed)` makes."""
    values = [value for layer in layers(env) for _, value in sorted(attributes_of(layer).items())]
    held = list(_contents(values, layers(env)))
    if any(map(is_jax_key, held)):
        raise UsageError(NO_SEED_FOR_JAX)
    for number, generator in enumerate(filter(_is_generator, held)):
        is_own = generator is env.unwrapped._np_random  # noqa: SLF001
        new = seed if is_own else derive_seed(seed, f"generator {number}")
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(new).state
        elif isinstance(generator, np.random.RandomState | random.Random):
            generator.seed(new)
        elif is_a(generator, "Generator"):
            generator.manual_seed(new)
        else:
            emulators.reseed(generator, new)


def _is_generator(value: Any) -> bool:
    is_foreign = emulators.is_emulator(value) or is_a(value, "Generator")
    return is_foreign or issubclass(type(value), _GENERATORS)


def _contents(values: Iterable[Any], layers: Iterable[Any]) -> Iterator[Any]:
    """Yield `values` and what they hold, short of `layers`.

    The order says which generator gets which seed, so stored recipes depend on it.
    """
    pending = list(values)
    seen = {id(value): value for value in (*layers, *shared().values())}
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            yield value
            pending += _held_by(value)


def _held_by(value: Any) -> list[Any]:
    kind = type(value)
    if kind is np.ndarray and value.dtype.hasobject:
        return list(value.flat)
    if kind is dict:  # Which is not tracked if it holds only such as a PyTorch generator.
        return gc.get_referents(value)
    if not gc.is_tracked(value) or isinstance(value, type | ModuleType) or is_ours(kind):
        return []
    if kind is FunctionType:
        return [value.__closure__, value.__defaults__]
    if library_of(value) in DEAD_ENDS or _is_generator(value):
        return []
    if kind.__dictoffset__:  # Until this is asked for, its fields are listed in another order.
        object.__getattribute__(value, "__dict__")
    return gc.get_referents(value)
