"""A user's program, which tests run and `nox -s package` checks with `mypy --strict`.

It needs no cast. In `mistakes`, each line must be an error, or mypy reports its comment as unused.
"""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, assert_type

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.typing import NDArray

import stepwell
from stepwell import Batch, Decision, Envs, Episode, EpisodeStore, Pool, kernels
from stepwell.compat import envpool, gym
from stepwell.compat.gymnasium import VectorEnv, make_vec

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Counts = NDArray[np.int64]


def make_env() -> gymnasium.Env[Any, Any]:
    return gymnasium.make("CartPole-v1", max_episode_steps=5)


def lean(batch: Batch) -> Counts:
    return np.where(batch.obs[:, 2] > 0, 1, 0)


def lean_and_record(batch: Batch) -> Decision:
    return Decision(lean(batch), {"is_even": batch.episode_ids % 2 == 0})


def step_until_done(envs: Envs) -> float:
    batch = envs.reset(seed=0, options={"low": -0.01})
    while not batch.done.any():
        try:
            batch = envs.step(lean(batch))
        except stepwell.EnvError as error:
            batch = envs.reset(assert_type(error.ids, list[int]))
    assert_type((batch.ids, batch.rewards, batch.first), tuple[Counts, Floats, Flags])
    assert_type(batch.step_infos[0], dict[str, Any])
    return float(batch[batch.done].episode_returns.mean())


def pools_and_views(pool: Pool) -> None:
    assert step_until_done(pool) == step_until_done(pool.view(range(2))) == 5
    pool.async_reset(seed=[1, 2])
    batch = pool.recv(1, timeout=60)
    pool.send(lean(batch), batch.ids)
    pool.recv()
    pool.set_attr("gravity", [9.0, 10.0])
    assert pool.get_attr("gravity", ids=[1]) == [10.0]
    assert pool.call(lambda env, scale: scale * env.unwrapped.gravity, 2) == [18.0, 20.0]
    assert pool.env(0).get_wrapper_attr("gravity") == 9.0
    assert assert_type(pool.stats().steps, Counts).sum() > 0

    saved = assert_type(pool.snapshot(), list[bytes])
    assert len(pool.restore(saved)) == len(pool.restore(saved[0], seed=np.int64(7)))


def score(envs: Envs) -> float:
    result = stepwell.evaluate(envs, lean, episodes=2, seed=0)
    low, high = result.interval
    assert low <= result.mean <= high
    return result.mean


def best_of(episodes: EpisodeStore) -> float:
    return max(episode.total_reward for episode in episodes)


def episodes_and_stores(pool: Pool, folder: Path) -> None:
    tasks = [{"low": -0.01}, {"low": -0.02}]
    first, *_ = stepwell.collect(pool, lean_and_record, tasks=tasks, group_size=2)
    assert assert_type(first, Episode).task["low"] == -0.01
    assert first.extras["is_even"].all()

    store = stepwell.collect(pool, episodes=3, store=folder / "store", on_failure="record")
    assert best_of(store[1:]) == score(pool)
    assert assert_type(EpisodeStore(store.path)[0].error, str | None) is None
    store.to_jsonl(folder / "episodes.jsonl")


def rollouts(pool: Pool) -> None:
    def curriculum() -> Iterator[dict[str, float]]:
        while True:
            yield {"low": -0.01}

    with closing(stepwell.rollouts(pool, lean, steps=4, tasks=curriculum())) as stream:
        rollout = next(stream)
    assert assert_type(rollout.rewards, Floats)[rollout.valid].sum() == 8
    assert rollout.task_ids.shape == (4, 2)


class Coins:
    possible_agents = ("matcher", "hider")

    def __init__(self) -> None:
        self.observation_spaces = dict.fromkeys(self.possible_agents, Discrete(1))
        self.action_spaces = dict.fromkeys(self.possible_agents, Discrete(2))

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Any, ...]:
        return dict.fromkeys(self.possible_agents, 0), {}

    def step(self, actions: dict[str, int]) -> tuple[Any, ...]:
        rewards = {"matcher": float(actions["matcher"] == actions["hider"]), "hider": 0.0}
        return dict.fromkeys(actions, 0), rewards, {"__all__": True}, {}, {}


def seats() -> None:
    roles = {"matchers": ["matcher"], "hiders": ["hider"]}
    with stepwell.MultiAgentPool(Coins, 2, roles=roles, backend="inline") as worlds:
        worlds.set_fallback("hiders", "random")
        with worlds.seat("matchers") as seat:
            assert seat.agents[1] == (1, "matcher")
            episodes = stepwell.collect(seat, lambda batch: [1] * len(batch), episodes=2)
            assert [roles[f"{episode.agent}s"] for episode in episodes] == [["matcher"]] * 2
            assert len(assert_type(seat.reset(), Batch)) == len(worlds.snapshot())


async def lean_later(batch: Batch) -> Counts:
    await asyncio.sleep(0)
    return lean(batch)


async def with_asyncio(pool: Pool) -> None:
    async with pool.acquire() as env:
        await env.reset(seed=0)
        await env.restore(await env.snapshot())
        _, reward, terminated, _, _ = await env.step(0)
        assert (reward, assert_type(terminated, bool)) == (1, False)
    streamed = [episode async for episode in stepwell.astream(pool, lean_later, episodes=2)]
    collected = await stepwell.acollect(pool, lean_later, episodes=2)
    assert len(assert_type(streamed, list[Episode])) == len(collected)


class Calculator:
    def __init__(self, start: int) -> None:
        self.total = start

    def add(self, amount: int) -> int:
        self.total += amount
        return self.total


def grade(answer: str) -> float:
    return 1 / len(answer)


async def grade_later(answer: str) -> float:
    return grade(answer)


def tools_and_graders() -> None:
    calculator = stepwell.isolate(Calculator, if_lost={"add": 0})(start=1)
    assert assert_type(calculator.add(2), int) == calculator.total == 3

    assert assert_type(stepwell.parallel_map(grade, ["a"]), list[float]) == [1]
    assert assert_type(stepwell.parallel_map(grade_later, ["a"]), list[float]) == [1]
    scores = stepwell.parallel_map(grade, ["", "a"], workers=1, return_exceptions=True)
    assert isinstance(assert_type(scores, list[float | Exception])[0], ZeroDivisionError)


def reset(state: Floats, obs: Floats, params: Any, rng: np.random.Generator) -> None:
    obs[:] = state


def step(
    state: Floats, action: int, obs: Floats, params: Any, rng: np.random.Generator
) -> tuple[float, bool]:
    state += action
    obs[:] = state
    return 1.0, bool(state[0] > 2)


def kernel() -> None:
    line = kernels.Env(
        reset,
        step,
        state_size=1,
        observation_space=Box(0, 9, (1,), np.float64),
        action_space=Discrete(2),
        compiled=False,
    )
    with Pool(line, 2) as pool:
        assert stepwell.evaluate(pool, lambda batch: [1] * len(batch), episodes=2).mean == 3


def adapters() -> None:
    for envs in (
        VectorEnv([make_env] * 2, autoreset_mode="SameStep", backend="inline"),
        make_vec("CartPole-v1", 2, backend="inline"),
    ):
        wrapped = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
        wrapped.reset(seed=0)
        assert wrapped.step(np.array([0, 1]))[1].sum() == 2
        wrapped.close()

    pool = envpool.make("CartPole-v1", env_type="gymnasium", num_envs=2, backend="inline")
    _, info = pool.reset()
    _, rewards, *_ = pool.step(np.array([0, 1]), info["env_id"])
    assert assert_type(rewards, NDArray[Any]).sum() == 2
    pool.close()

    with gym.Env(make_env, backend="inline") as env:
        env.reset(seed=0)
        assert not assert_type(env.step(0)[2], bool)


def adapters_of_other_libraries() -> None:
    from stepwell.compat import dm_env, sb3

    envs = sb3.VecEnv([make_env] * 2, backend="inline")
    envs.reset()
    envs.restore(assert_type(envs.snapshot(), list[bytes]))
    envs.close()

    env = dm_env.Environment(make_env, backend="inline")
    assert env.reset().first()
    env.close()


async def mistakes(pool: Pool, batch: Batch, episode: Episode) -> None:
    Pool(make_env(), 2)  # type: ignore[arg-type]
    Pool("CartPole-v1", n_envs=2)  # type: ignore[call-arg]
    Pool("CartPole-v1", 2, backend="processes")  # type: ignore[arg-type]
    Pool("CartPole-v1", 2, on_error="ignore")  # type: ignore[arg-type]
    stepwell.VectorPool()  # type: ignore[attr-defined]
    pool.reset(0)  # type: ignore[arg-type]
    pool.view().stats()  # type: ignore[attr-defined]
    pool.restore("saved.bin")  # type: ignore[arg-type]
    _obs, _info = pool.reset()  # type: ignore[misc]
    print(pool.stats().step)  # type: ignore[attr-defined]
    print(batch.reward)  # type: ignore[attr-defined]
    print(batch[0])  # type: ignore[index]
    print(batch.infos["lives"])  # type: ignore[call-overload]
    print(batch.episode_ids.index(0))  # type: ignore[union-attr]
    print(episode.error.splitlines())  # type: ignore[union-attr]
    print(len(episode.total_reward))  # type: ignore[arg-type]
    episode.rewards = np.zeros(1)  # type: ignore[misc]
    stepwell.evaluate(pool, grade, episodes=2)  # type: ignore[arg-type]
    stepwell.evaluate(pool, episodes=2).mean()  # type: ignore[operator]
    stepwell.collect(pool, episodes=2).to_jsonl("a")  # type: ignore[attr-defined]
    stepwell.rollouts(pool, lean)  # type: ignore[call-arg]
    stepwell.astream(pool, lean, episodes=2)  # type: ignore[arg-type]
    stepwell.MultiAgentPool(Coins, 2).reset()  # type: ignore[attr-defined]
    stepwell.isolate(Calculator)(0).add("2")  # type: ignore[arg-type]
    stepwell.parallel_map(grade, [1, 2])  # type: ignore[arg-type]
    VectorEnv([make_env], timeout=5)  # type: ignore[call-arg]
    gym.Env(make_env, step_timeout="5")  # type: ignore[arg-type]
    _, _, _, _ = envpool.make_gym("CartPole-v1").recv()  # type: ignore[misc]
    async with pool.acquire() as env:
        env.step(0)  # type: ignore[unused-coroutine]


if __name__ == "__main__":
    if "--other-libraries" in sys.argv:
        adapters_of_other_libraries()
        sys.exit()
    with Pool(make_env, 2, backend="thread") as pool, TemporaryDirectory() as folder:
        pools_and_views(pool)
        episodes_and_stores(pool, Path(folder))
        rollouts(pool)
        asyncio.run(with_asyncio(pool))
    seats()
    tools_and_graders()
    kernel()
    adapters()
