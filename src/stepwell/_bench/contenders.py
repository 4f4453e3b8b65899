"""The usual contenders. Each takes random actions that were drawn before the clock starts."""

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
from stepwell._platform import usable_cores
from stepwell._pool.pool import Pool

Factory = Callable[[], gymnasium.Env[Any, Any]]

_DRAWS = 251  # A prime, so that the cycle falls in step with no episode length.


def random_actions(space: gymnasium.Space[Any], count: int | None = None) -> Iterator[Any]:
    """Single actions without end, or batches of `count`."""
    space = space if count is None else batch_space(space, count)
    space.seed(0)
    draws = _DRAWS if count is None or count <= 1024 else 31
    return itertools.cycle([space.sample() for _ in range(draws)])


@contextmanager
def pool_contender(
    env: Any, num_envs: int, recv: int | None = None, **options: Any
) -> Iterator[Lap]:
    """A pool in lockstep, or in async use with `recv` rows at a time."""
    with Pool(env, num_envs, seed=0, **options) as pool:
        actions = random_actions(pool.action_space, recv or num_envs)
        if recv is None:
            pool.reset()
            yield lap_of(lambda: len(pool.step(next(actions))))
            return

        def advance() -> int:
            pool.send(next(actions), pool.recv(recv).ids)
            return recv

        def lap(seconds: float) -> float:
            # Start as the lap will end, with every env just asked, so no work is counted unpaid.
            pool.send(next(everyone))
            rate = lap_of(advance)(seconds)
            pool.recv()
            return rate

        everyone = random_actions(pool.action_space, num_envs)
        pool.reset()
        yield lap


@contextmanager
def vector_contender(make: Callable[[], VectorEnv[Any, Any, Any]]) -> Iterator[Lap]:
    """Anything with Gymnasium's vector interface."""
    with closing(make()) as envs:
        actions = random_actions(envs.single_action_space, envs.num_envs)
        envs.reset(seed=0)

        def advance() -> int:
            envs.step(next(actions))
            return envs.num_envs

        yield lap_of(advance)


@contextmanager
def ceiling_contender(factory: Factory, num_envs: int) -> Iterator[Lap]:
    """One independent process per core, each looping over its share of bare envs.

    A pool only starts those processes, and is silent while they run.
    """
    shares = np.array_split(np.arange(num_envs), min(usable_cores(), num_envs))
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
