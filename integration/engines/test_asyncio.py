"""Compiled envs under asyncio. They are stepped by whoever calls, which must not be the loop."""

import asyncio
import threading

import gymnasium
import numpy as np

import stepwell
from stepwell._backends.thread import ThreadLink


def test_compiled_envs_are_stepped_outside_the_loop(monkeypatch):
    flush, callers = ThreadLink.flush, set()

    async def episode(pool, seed):
        plain = gymnasium.make("CartPole-v1")
        async with pool.acquire() as env:
            np.testing.assert_equal(await env.reset(seed=seed), plain.reset(seed=seed))
            for action in (0, 1, 1, 0):
                np.testing.assert_allclose((await env.step(action))[0], plain.step(action)[0], 1e-5)

    async def main(pool):
        await asyncio.gather(*(episode(pool, seed) for seed in range(20)))
        assert len(await stepwell.acollect(pool, episodes=20)) == 20

    with stepwell.Pool("stepwell/CartPole-v1", 8) as pool, monkeypatch.context() as patch:
        patch.setattr(
            ThreadLink, "flush", lambda link: callers.add(threading.get_ident()) or flush(link)
        )
        asyncio.run(main(pool))
    assert callers
    assert threading.get_ident() not in callers
