"""What a policy records beside its actions: nested, ragged and large."""

import tracemalloc
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from stepwell import Decision, Pool, UsageError, collect, rollouts
from tests.support.envs import Counter


def counters(*lengths):
    return Pool([partial(Counter, length) for length in lengths], backend="inline")


def recording(extras):
    return lambda batch: Decision(np.zeros(len(batch), int), extras(batch))


@pytest.mark.parametrize("num_envs", [1, 2, 3])
def test_a_tuple_of_batched_arrays_is_a_structure(num_envs):
    def extras(batch):
        h = np.stack([batch.obs, batch.ids], 1)
        return {"hc": (h, -h), "deep": {"pair": ({"t": batch.obs}, (list(batch.ids),))}}

    with counters(*range(3, 3 + num_envs)) as pool:
        last = collect(pool, recording(extras), episodes=num_envs)[-1]
        rollout = next(rollouts(pool, recording(extras), steps=2))
    steps, env = np.arange(len(last)), np.full(len(last), num_envs - 1)
    h = np.stack([steps, env], 1)
    np.testing.assert_equal(last.extras, {"hc": (h, -h), "deep": {"pair": ({"t": steps}, (env,))}})
    assert type(last.extras["hc"]) is type(rollout.extras["hc"]) is tuple
    assert rollout.extras["hc"][1][:, -1].tolist() == (-h[:2]).tolist()


def test_a_tuple_of_empty_dicts_is_rows():
    policy = recording(lambda batch: {"notes": tuple({} for _ in batch.ids)})
    with counters(1, 3) as pool:
        episodes = collect(pool, policy, episodes=2)
    assert [each.extras["notes"].tolist() for each in episodes] == [[{}], [{}] * 3]


def test_a_tuple_of_single_values_is_rows():
    extras = {"words": ("no", "on\0"), "numbers": (1, 2), "dicts": ({"a": 1}, {"a": 2})}
    with counters(1, 1) as pool:
        _, episode = collect(pool, recording(lambda _: extras), episodes=2)
    assert {name: array.tolist() for name, array in episode.extras.items()} == {
        name: [rows[1]] for name, rows in extras.items()
    }


@pytest.mark.parametrize(
    "size",
    [
        lambda env, t: env + t % 3,
        lambda env, t: 2 + t,
        lambda env, t: 5 if (env, t) == (1, 66) else 2,
    ],
    ids=["within a call", "from call to call", "late and once"],
)
def test_rows_may_differ_in_length(size):
    def extras(batch):
        return {"tokens": [[t] * size(i, t) for i, t in zip(batch.ids, batch.obs, strict=True)]}

    with counters(70, 70) as pool:
        episodes = collect(pool, recording(extras), episodes=2)
        rollout = next(rollouts(pool, recording(extras), steps=70))
    for env, episode in enumerate(episodes):
        expected = [[t] * size(env, t) for t in range(70)]
        assert [row.tolist() for row in episode.extras["tokens"]] == expected
        assert [row.tolist() for row in rollout.extras["tokens"][:, env]] == expected
        are_alike = len(set(map(len, expected))) == 1
        assert episode.extras["tokens"].dtype == (int if are_alike else object)


def test_ragged_rows_are_copied():
    buffer = np.zeros(9, int)

    def extras(batch):
        buffer[:] = batch.obs[0]
        return {"part": [buffer[:1], buffer[: 2 + batch.obs[0]]]}

    with counters(2, 2) as pool:
        _, episode = collect(pool, recording(extras), episodes=2)
    assert [row.tolist() for row in episode.extras["part"]] == [[0, 0], [1, 1, 1]]


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ({"hc": ([1], [2], [3])}, r"extras\['hc'\] must be a tuple of 2"),
        ({"hc": ([1], {"d": [2]})}, r"extras\['hc'\]\[1\] \['d'\], but \['c'\] before"),
        ({"hc": ([1], {"c": np.zeros(3)})}, r"\[1\]\['c'\] is shape \(3,\), but the batch has 1"),
    ],
)
def test_a_structure_that_changes_is_named(later, message):
    policy = recording(lambda batch: {"hc": ([1], {"c": [2]})} if batch.first[0] else later)
    with counters(3) as pool, pytest.raises(UsageError, match=message):
        collect(pool, policy, episodes=1)


class Film(gymnasium.Env):
    observation_space = spaces.Box(0, 255, (540, 960, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros((540, 960, 3), np.uint8), {}

    def step(self, action):
        self.t += 1
        return np.full((540, 960, 3), self.t, np.uint8), 0.0, self.t == 2, False, {}


def test_large_rows_take_no_more_memory_than_is_collected():
    frame = 540 * 960 * 3
    with Pool(Film, 8, backend="inline") as pool:
        tracemalloc.start()
        try:
            episodes = collect(pool, recording(lambda batch: {"seen": batch.obs}), episodes=2)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert episodes[1].obs[:, 0, 0, 0].tolist() == [0, 1, 2]
    assert episodes[1].extras["seen"][:, 0, 0, 0].tolist() == [0, 1]
    assert peak < 50 * frame  # 10 are collected, and each env has room for 2.
