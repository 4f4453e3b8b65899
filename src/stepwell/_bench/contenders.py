"""The usual contenders. Each takes random actions that were drawn before the clock starts."""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from stepwell._bench.race import Lap, lap_of
from stepwell._envs.pool import Pool
from stepwell._errors import UsageError
from stepwell._system import machine
from stepwell._values.spaces import Layout, ObjectSpace

Factory = Callable[[], gymnasium.Env[Any, Any]]

_DRAWS = 251  # A prime, so that the cycle falls in step with no episode length.
_FOOD_FOR_THOUGHT = bytes(16384)  # Enough for hashlib to release the GIL.


def random_actions(space: gymnasium.Space[Any], count: int | None = None) -> Iterator[Any]:
    """Single actions without end, or batches of `count`."""
    if any(isinstance(leaf.space, ObjectSpace) for leaf in Layout(space).leaves):
        raise UsageError(
            "this env declares no action space, so no actions can be drawn ahead of the clock. "
            "`stepwell run` prints its speed."
        )
    space = space if count is None else batch_space(space, count)
    space.seed(0)
    draws = _DRAWS if count is None or count <= 1024 else 31
    return itertools.cycle([space.sample() for _ in range(draws)])


def think(seconds: float) -> None:
    """Stand in for a policy: use this much CPU time, mostly without the GIL, as torch would."""
    if seconds:
        until = machine.busy_seconds() + seconds
        while machine.busy_seconds() < until:
            hashlib.md5(_FOOD_FOR_THOUGHT, usedforsecurity=False)


def pool_lap(pool: Pool, recv: int | None = None, policy_seconds: float = 0.0) -> Lap:
    """Return a lap in lockstep, or with `recv` rows at a time. It finds and leaves envs idle."""
    everyone = random_actions(pool.action_space, pool.num_envs)

    def step() -> int:
        think(policy_seconds)
        return len(pool.step(next(everyone)))

    if recv is None:
        return lap_of(step)
    actions = random_actions(pool.action_space, recv)

    def advance() -> int:
        ids = pool.recv(recv).ids
        think(policy_seconds)
        pool.send(next(actions), ids)
        return recv

    def lap(seconds: float) -> float:
        # Start as the lap will end, with every env just asked, so no work is counted unpaid.
        pool.send(next(everyone))
        rate = lap_of(advance)(seconds)
        pool.recv()
        return rate

    return lap


@contextmanager
def pool_contender(
    env: Any, num_envs: int, recv: int | None = None, *, policy_seconds: float = 0.0, **options: Any
) -> Iterator[Lap]:
    """A pool in lockstep, or in async use with `recv` rows at a time."""
    with Pool(env, num_envs, seed=0, **options) as pool:
        pool.reset()
        yield pool_lap(pool, recv, policy_seconds)


@contextmanager
def vector_contender(
    make: Callable[[], VectorEnv[Any, Any, Any]], *, policy_seconds: float = 0.0
) -> Iterator[Lap]:
    """Anything with Gymnasium's vector interface."""
    with closing(make()) as envs:
        actions = random_actions(envs.single_action_space, envs.num_envs)
        envs.reset(seed=0)

        def advance() -> int:
            think(policy_seconds)
            envs.step(next(actions))
            return envs.num_envs

        yield lap_of(advance)


@contextmanager
def ceiling_contender(factory: Factory, num_envs: int) -> Iterator[Lap]:
    """One independent process per core, each looping over its share of bare envs.

    A pool only starts those processes, and is silent while they run.
    """
    shares = np.array_split(np.arange(num_envs), min(machine.usable_cores(), num_envs))
    loops = [partial(_BareLoop, factory, share.tolist()) for share in shares]
    with Pool(loops, workers=len(loops)) as pool:
        yield lambda seconds: sum(pool.call("lap", seconds))


class _BareLoop(gymnasium.Env[Any, Any]):
    def __init__(self, factory: Factory, seeds: list[int]) -> None:
        self._envs = [factory() for _ in seeds]
        self._actions = random_actions(self._envs[0].action_space)
        for env, seed in zip(self._envs, seeds, strict=True):
            env.reset(seed=seed)
        self.lap = lap_of(self._advance)

    def _advance(self) -> int:
        for env, action in zip(self._envs, self._actions, strict=False):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return len(self._envs)

    def close(self) -> None:
        for env in self._envs:
            env.close()
