"""One env under stepwell, Gymnasium's two vector envs and the ceiling, side by side."""

import multiprocessing
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from stepwell._bench.contenders import ceiling_contender, pool_lap, vector_contender
from stepwell._bench.race import Contender, Rate, race
from stepwell._envs.internals import internals
from stepwell._envs.pool import Pool
from stepwell._sources.base import PythonSource, Recipe

# A fork has this process's registrations, which a fork server would lack.
_START = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
_PEERS: dict[str, Callable[..., Any]] = {
    "AsyncVectorEnv": partial(AsyncVectorEnv, context=_START),
    "SyncVectorEnv": SyncVectorEnv,
}
CEILING = "ceiling"
_ROUNDS = 5


def compare(
    env: Any, num_envs: int, env_kwargs: Mapping[str, Any], policy_seconds: float, seconds: float
) -> dict[str, Rate | str]:
    """Each contender's rate, or why it could not start. `seconds` are for all laps together."""
    with ExitStack() as stack:
        pool = stack.enter_context(Pool(env, num_envs, env_kwargs=env_kwargs, seed=0))
        pool.reset()
        laps = {"stepwell, lockstep": pool_lap(pool, None, policy_seconds)}
        if num_envs > 1:
            laps["stepwell, async"] = pool_lap(pool, num_envs // 2, policy_seconds)
        for lap in laps.values():
            lap(0)  # An env that is broken fails here, with the pool's account of it.
        peers, failures = _peers(pool, policy_seconds), {}
        names = [*laps, *peers]
        for name, peer in peers.items():
            try:
                laps[name] = stack.enter_context(peer)
            except Exception as error:
                failures[name] = f"{type(error).__name__}: {error}".splitlines()[0]
        contenders = {name: nullcontext(lap) for name, lap in laps.items()}
        rates = race(contenders, rounds=_ROUNDS, seconds=seconds / (_ROUNDS + 1) / len(laps))
    return {name: rates.get(name) or failures[name] for name in names}


def _peers(pool: Pool, policy_seconds: float) -> dict[str, Contender]:
    """Return Gymnasium's vector envs and the ceiling. Compiled envs have no peers."""
    source = internals(pool).origin.source
    if not isinstance(source, PythonSource):
        return {}
    factory = partial(Recipe().build, source.factories[0])
    peers: dict[str, Contender] = {
        f"Gymnasium {name}": vector_contender(
            partial(make, [factory] * pool.num_envs), policy_seconds=policy_seconds
        )
        for name, make in _PEERS.items()
    }
    return peers | {CEILING: ceiling_contender(factory, pool.num_envs)}
