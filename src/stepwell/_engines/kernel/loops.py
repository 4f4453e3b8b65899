"""The loops over a block's rows. The same code runs as Python and compiled.

`bind` gives each env its own copy, with its functions as the globals `reset` and `step`.
A closure would be plainer, but Numba cannot find one again in its disk cache.
Indices are unsigned, which spares every access the code for negative ones.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from stepwell import kernels
from stepwell._transport.spaces import Array

reset: Any = None
step: Any = None


class Block(NamedTuple):
    """A row per env, but for `cursor`: the position in `rows` that a loop had reached."""

    states: Array
    params: Array
    generators: Any
    lengths: Array
    actions: Array
    obs: Array
    final_obs: Array
    rewards: Array
    terminated: Array
    truncated: Array
    ended: Array
    cursor: Array


def borrow(array: Array) -> Array:
    """Compiled, this gives a view that is free of reference counting."""
    return array


def generator_of(generators: Any, row: Any) -> Any:
    """Compiled, `generators` is a table of addresses, from which this makes a `Generator`."""
    return generators[row]


def prefetch_generator(generators: Any, row: int) -> None:
    """Compiled, this asks the processor for a generator's state, which is rarely in its cache."""


def reset_rows(rows: Array, block: Block, params: Array, keep_last: bool) -> None:
    states, obs, final_obs = borrow(block.states), borrow(block.obs), borrow(block.final_obs)
    for position in range(len(rows)):
        prefetch_generator(block.generators, rows[position])
    for position in range(len(rows)):
        block.cursor[0] = position
        row = np.uintp(rows[position])
        if keep_last:
            last, kept = obs[row].flat, final_obs[row].flat
            for index in range(obs[row].size):
                kept[index] = last[index]
        block.lengths[row] = 0
        states[row] = 0.0
        reset(states[row], obs[row], params[row], generator_of(block.generators, row))


def step_rows(rows: Array, block: Block, limit: int) -> int:
    """Return how many rows ended, which `block.ended` then lists."""
    states, actions, obs = borrow(block.states), borrow(block.actions), borrow(block.obs)
    count = 0
    for position in range(len(rows)):
        block.cursor[0] = position
        row = np.uintp(rows[position])
        rng = generator_of(block.generators, row)
        reward, terminated = step(states[row], actions[row], obs[row], block.params[row], rng)
        block.lengths[row] += 1
        truncated = block.lengths[row] == limit
        block.rewards[row] = reward
        block.terminated[row] = terminated
        block.truncated[row] = truncated
        # With no branch on the result, the processor can overlap this step with the next ones.
        block.ended[np.uintp(count)] = row
        count += bool(terminated) | bool(truncated)
    return count


def bind(loop: Callable[..., Any], env: kernels.Env) -> FunctionType:
    return FunctionType(loop.__code__, {**globals(), "reset": env.reset, "step": env.step})
