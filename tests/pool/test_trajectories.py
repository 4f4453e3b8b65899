"""The pool changes nothing about what its envs do."""

import random
import time
from functools import partial

import gymnasium
import numpy as np
import pytest

import stepwell
from tests.support.envs import Counter, Walk, send_by_value
from tests.support.marks import slow_if
from tests.support.oracle import assert_matches_sync

send_by_value(__name__)

TAXI = next(name for name in gymnasium.registry if name.startswith("Taxi-"))
# Each kind of space, and each setting, at least once.
ON_EVERY_BACKEND = ("CartPole-v1", 3), ("Pendulum-v1", 2), (TAXI, 1), ("Blackjack-v1", 1)


@pytest.mark.parametrize(("workers", "autoreset"), [(1, True), (3, True), (2, False)])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", TAXI, "Blackjack-v1"])
@slow_if(
    lambda case: case.backend != "inline" and (case.env_id, case.workers) not in ON_EVERY_BACKEND
)
def test_matches_sync_vector_env(backend, env_id, workers, autoreset):
    factory = partial(gymnasium.make, env_id, max_episode_steps=25)
    options = {"backend": backend, "workers": workers, "autoreset": autoreset}
    assert assert_matches_sync(factory, 5, 60, **options) >= 10


def test_the_comparison_can_fail():
    drifting = partial(gymnasium.wrappers.TransformReward, func=lambda reward: reward + 1e-12)
    with pytest.raises(AssertionError):
        assert_matches_sync(Walk, 2, 3, autoreset=True, backend="inline", wrappers=[drifting])


class SleepyWalk(Walk):
    def step(self, action):
        time.sleep(random.SystemRandom().random() / 2000)
        return super().step(action)


def plain_walk(seed, steps):
    env = Walk()
    path = [env.reset(seed=seed)[0][0]]
    while len(path) <= steps:
        obs, _, terminated, _, _ = env.step(1)
        path.append((env.reset()[0] if terminated else obs)[0])
    return path


@pytest.mark.parametrize(("workers", "n"), [(1, 2), (2, None), (2, 2), (6, 1)])
@slow_if(lambda case: case.backend == "process" and (case.workers, case.n) != (2, 2))
def test_timing_does_not_change_trajectories(backend, workers, n):
    seeds, paths = list(range(7, 13)), [[] for _ in range(6)]
    with stepwell.Pool(SleepyWalk, 6, seed=seeds, workers=workers, backend=backend) as pool:
        pool.async_reset()
        while min(map(len, paths)) < 31:
            batch = pool.recv(n)
            for i, obs in zip(batch.ids, batch.obs, strict=True):
                paths[i].append(obs[0])
            going_on = [i for i in batch.ids if len(paths[i]) < 31]
            pool.send([1] * len(going_on), going_on)
    assert paths == [plain_walk(seed, 30) for seed in seeds]


@pytest.mark.parametrize("truncates", [False, True])
def test_same_step_autoreset(backend, truncates):
    envs = [partial(Counter, length, truncates) for length in (3, 5)]
    with stepwell.Pool(envs, backend=backend, workers=1) as pool:
        pool.reset()
        batches = [pool.step([0, 0]) for _ in range(5)]
        assert pool.stats().steps.tolist() == [5, 5]
        assert pool.stats().episodes.tolist() == [1, 1]

    def column(name):
        return np.array([getattr(batch, name) for batch in batches]).T.tolist()

    ends = [[False, False, True, False, False], [False, False, False, False, True]]
    assert column("obs") == [[1, 2, 0, 1, 2], [1, 2, 3, 4, 0]]
    counts = [[1, 2, 3, 1, 2], [1, 2, 3, 4, 5]]
    assert column("step_obs") == column("episode_lengths") == column("episode_returns") == counts
    assert column("first") == column("truncated" if truncates else "terminated") == ends
    assert not np.any(column("terminated" if truncates else "truncated"))


class Phases(Counter):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"phase": "start"}

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        return (
            obs,
            reward,
            terminated,
            truncated,
            {"score": 9, "phase": "end"} if terminated else {},
        )


def test_final_info_and_reset_info_stay_apart(backend):
    with stepwell.Pool(partial(Phases, 2), 1, backend=backend) as pool:
        pool.reset()
        _, last, after = (pool.step([0]) for _ in range(3))
    assert last.step_infos == [{"score": 9, "phase": "end"}]
    assert last.infos == [{"phase": "start"}]
    assert after.infos == after.step_infos == [{}]


def test_both_end_flags_can_be_set():
    limit = partial(gymnasium.wrappers.TimeLimit, max_episode_steps=1)
    with stepwell.Pool(partial(Counter, 1), 1, wrappers=[limit], backend="inline") as pool:
        pool.reset()
        batch = pool.step([0])
    assert (batch.terminated[0], batch.truncated[0]) == (True, True)


@pytest.mark.parametrize("autoreset", [True, False])
@slow_if(lambda case: case.backend == "process" and not case.autoreset)
def test_no_hidden_resets(backend, autoreset):
    with stepwell.Pool(
        partial(Counter, 2), 5, workers=2, autoreset=autoreset, backend=backend
    ) as p:
        assert p.get_attr("resets") == [0] * 5
        p.reset()
        p.step([0] * 5)
        p.step([0] * 5)
        assert p.get_attr("resets") == [1 + autoreset] * 5


def test_seeds(backend):
    with stepwell.Pool(Counter, 4, seed=0, backend=backend, workers=2) as pool:

        def given(envs=pool, **arguments):
            envs.reset(**arguments)
            return envs.get_attr("given_seed")

        from_zero = given()
        assert from_zero == [SEED_OF_ZERO + i for i in range(4)]
        assert given() == [None] * 4
        assert given(seed=np.int64(0)) == from_zero
        assert len({*from_zero, *given(seed=1)}) == 8
        assert given(seed=[5, 6, None, 8]) == [5, 6, None, 8]
        assert given(pool.view([3, 1]), seed=0) == [from_zero[3], from_zero[1]]


SEED_OF_ZERO = 1067599368  # The formula is fixed for good: stored episodes depend on it.
