"""Compares a pool with Gymnasium's SyncVectorEnv, step by step."""

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import iterate

import stepwell


def assert_same(ours, theirs):
    assert data_equivalence(ours, theirs, exact=True), f"{ours!r} != {theirs!r}"


class _KeepsInfos(gymnasium.Wrapper):
    """The vector env merges infos into arrays, which loses their types."""

    def reset(self, **kwargs):
        obs, self.info = self.env.reset(**kwargs)
        return obs, {}

    def step(self, action):
        *outcome, self.info = self.env.step(action)
        self.step_info = self.info
        return *outcome, {}


def assert_matches_sync(factory, num_envs, steps, *, autoreset, **options):
    """Returns how many episodes ended."""
    seeds, ended = list(range(7, 7 + num_envs)), 0
    mode = "SameStep" if autoreset else "Disabled"
    sync = SyncVectorEnv([lambda: _KeepsInfos(factory())] * num_envs, autoreset_mode=mode)
    sync.action_space.seed(0)
    with stepwell.Pool(factory, num_envs, seed=seeds, autoreset=autoreset, **options) as pool:
        assert_same(pool.reset().obs, sync.reset(seed=seeds)[0])
        for _ in range(steps):
            actions = sync.action_space.sample()
            batch = pool.step(actions)
            obs, rewards, terminated, truncated, info = sync.step(actions)
            assert_same(batch.obs, obs)
            assert_same(
                (batch.rewards, batch.terminated, batch.truncated), (rewards, terminated, truncated)
            )
            assert_same(list(batch.infos), [env.info for env in sync.envs])
            assert_same(list(batch.step_infos), [env.step_info for env in sync.envs])
            if not batch.done.any():
                continue
            ids, ended = np.flatnonzero(batch.done), ended + batch.done.sum()
            if autoreset:
                ours, theirs = batch[ids].step_obs, list(info["final_obs"][ids])
            else:
                ours = pool.reset(ids).obs
                obs, _ = sync.reset(options={"reset_mask": batch.done.copy()})
                rows = list(iterate(sync.observation_space, obs))
                theirs = [rows[i] for i in ids]
            np.testing.assert_equal(list(iterate(sync.observation_space, ours)), theirs)
    sync.close()
    return ended
