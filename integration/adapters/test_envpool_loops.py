"""The async loops that abort or hang in EnvPool, for 10,000 rounds each and at flat memory."""

from contextlib import closing

import numpy as np
import psutil
import pytest

from stepwell.compat import envpool

pytestmark = pytest.mark.timeout(1800)

ROUNDS = 10_000


def play(one_round, **config):
    with closing(envpool.make("CartPole-v1", env_type="gym_legacy", **config)) as envs:
        for number in range(ROUNDS):
            if number == ROUNDS // 10:
                warm = psutil.Process().memory_info().rss
            one_round(envs)
        assert psutil.Process().memory_info().rss - warm < 8e6


def push_left(ids):
    return np.zeros(len(ids), np.int32)


def is_a_first_observation(obs):
    """CartPole starts within 0.05 of 0, and one push adds 0.19 to its speed."""
    return np.abs(obs).max() <= 0.05


def test_first_observations_by_a_dict_of_the_ids_seen_so_far():
    def one_round(envs):
        envs.async_reset()
        first = {}
        while len(first) < 8:
            obs, _, _, info = envs.recv()
            for env_id, row in zip(info["env_id"], obs, strict=True):
                first.setdefault(env_id, row)
            envs.send(push_left(obs), info["env_id"])
        assert is_a_first_observation(list(first.values()))

    play(one_round, num_envs=8, batch_size=3)


def test_every_first_observation_before_any_action():
    def one_round(envs):
        envs.async_reset()
        replies = [envs.recv() for _ in range(3)]
        assert sorted(np.concatenate([info["env_id"] for *_, info in replies])) == list(range(8))
        for obs, _, _, info in replies:
            assert is_a_first_observation(obs)
            assert not info["elapsed_step"].any()
        envs.send(push_left(envs.all_env_ids))

    play(one_round, num_envs=8, batch_size=3)


def test_a_reset_of_all_with_a_step_in_flight():
    action = push_left([0])

    def one_round(envs):
        envs.async_reset()
        for pair in range(100):
            obs, _, _, info = envs.recv()
            assert pair or is_a_first_observation(obs)
            envs.send(action, info["env_id"])

    play(one_round, num_envs=1, batch_size=1)


def test_whole_episodes_by_stepping_only_the_envs_that_are_not_done():
    def one_round(envs):
        envs.async_reset()
        returns, lengths = np.zeros(3), {}
        while len(lengths) < 3:
            _, rewards, done, info = envs.recv()
            ids = info["env_id"]
            returns[ids] += rewards
            lengths.update(zip(ids[done], info["elapsed_step"][done], strict=True))
            envs.send(push_left(ids[~done]), ids[~done])
        assert returns.tolist() == [lengths[env_id] for env_id in range(3)]
        assert returns.min() >= 7  # The pole cannot fall sooner from a fresh start.

    play(one_round, num_envs=3, batch_size=2)
