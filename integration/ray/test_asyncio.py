"""`acquire` and `acollect` on Ray."""

import asyncio

import pytest

import stepwell
from tests.aio.envs import Obedient
from tests.aio.test_acquire import many
from tests.support.envs import freeze


def test_coroutines_share_envs_and_outlive_a_hang():
    async def policy(batch):
        return ["end"]

    async def main(pool):
        async with pool.acquire() as env:
            await env.reset()
            with pytest.raises(stepwell.EnvTimeout):
                await env.step(freeze)
        await many(pool, 20)
        return await stepwell.acollect(pool, policy, tasks=[{"task": n} for n in range(6)])

    with stepwell.Pool(Obedient, 4, workers=2, backend="ray", step_timeout=2) as pool:
        episodes = asyncio.run(main(pool))
    assert [episode.obs[-1] for episode in episodes] == [f"{n}:1:end" for n in range(6)]
