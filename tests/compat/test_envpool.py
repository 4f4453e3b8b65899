"""The EnvPool adapter on Python envs, which need neither EnvPool nor a compiled engine."""

import sys
from contextlib import ExitStack, closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import stepwell
from stepwell.compat import envpool
from tests.support.adapters import Dice, Fragile, Hitter, Painter, assert_same
from tests.support.envs import Counter


@pytest.fixture(autouse=True)
def only_gymnasium(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    monkeypatch.setitem(sys.modules, "numba", None)


@pytest.fixture
def make():
    """Takes a task's name, or factories."""

    def make(task, env_type="gymnasium", **config):
        if isinstance(task, str):
            config["backend"] = "thread"
        else:
            task = stepwell.Pool(task, backend="thread")
        return stack.enter_context(closing(envpool.make(task, env_type, **config)))

    with ExitStack() as stack:
        yield make


def test_a_task_falls_back_on_gymnasiums_env_with_envpools_seeds(make):
    def first(seed):
        return gymnasium.make("CartPole-v1").reset(seed=seed)[0]

    for config, seeds in [
        ({}, [42, 43]),
        ({"seed": 7}, [7, 8]),
        ({"seed": [9, -1]}, [9, 2**32 - 1]),
    ]:
        obs, info = make("CartPole-v1", num_envs=2, **config).reset()
        assert_same(obs, np.array([first(seed) for seed in seeds]))
    ids = np.array([0, 1], np.int32)
    assert_same(info, {"env_id": ids, "players": {"env_id": ids}, "elapsed_step": ids * 0})


def test_a_step_resets_an_env_that_is_new_or_has_ended(make):
    envs = make([partial(Counter, 2), partial(Counter, 3, truncates=True)])
    steps = [envs.step(np.zeros(2, int)) for _ in range(5)]
    obs, rewards, terminated, truncated = (np.array([s[i] for s in steps]).T for i in range(4))
    assert obs.tolist() == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 0]]
    assert_same(rewards, np.array([[0, 1, 1, 0, 1], [0, 1, 1, 1, 0]], np.float32))
    assert (np.argwhere(terminated).tolist(), np.argwhere(truncated).tolist()) == (
        [[0, 2]],
        [[1, 3]],
    )
    assert [step[4]["elapsed_step"].tolist() for step in steps] == obs.T.tolist()


def test_a_terminal_state_at_the_time_limit_is_only_a_truncation(make):
    envs = make([lambda: gymnasium.wrappers.TimeLimit(Counter(1), 1)])
    envs.reset()
    assert [flags.tolist() for flags in envs.step([0])[2:4]] == [[False], [True]]


def test_in_sync_mode_rows_follow_the_order_given(make):
    envs = make([Counter] * 4)
    envs.reset()
    assert envs.step([0, 0], [3, 1])[4]["env_id"].tolist() == [3, 1]
    envs.send({"action": [0], "env_id": np.array([3])})
    envs.send([0, 0], [2, 0])
    assert envs.reset(np.array([2, 1]))[1]["env_id"].tolist() == [2, 1]
    obs, *_, info = envs.recv()
    assert (info["env_id"].tolist(), obs.tolist()) == ([3, 0], [2, 1])
    assert envs.reset(options={"reset_mask": [0, 0, 0, 1]})[1]["env_id"].tolist() == [3]
    assert envs.step([0] * 4)[0].tolist() == [2, 1, 1, 1]


def test_in_async_mode_every_first_observation_can_be_had_before_acting(make):
    envs = make([Counter] * 5, batch_size=2)
    batches = [envs.reset()[1], envs.recv()[4], envs.recv()[4]]
    assert [len(info["env_id"]) for info in batches] == [2, 2, 1]
    assert sorted(np.concatenate([info["env_id"] for info in batches])) == [0, 1, 2, 3, 4]
    with pytest.raises(stepwell.UsageError, match="nothing is in flight"):
        envs.recv()


def test_a_refused_send_changes_nothing(make):
    envs = make([partial(Counter, 1), Counter, Counter])
    envs.reset()
    envs.step([0] * 3)
    envs.send([0], [2])
    for action, ids, words in [
        ([0, 0], [0, 2], "busy"),
        ([0, 5], [0, 1], "out of range"),
        ([0], [0, 1], "each of 2 envs"),
        ([0, 0], [0, 0], "twice"),
        ([0], [3], "out of range"),
    ]:
        with pytest.raises(stepwell.UsageError, match=words):
            envs.send(action, ids)
    assert envs.step([0, 0], [0, 1])[0].tolist() == [2, 0, 2]


def test_an_env_that_failed_is_reset_by_its_next_action(make):
    envs = make([partial(Fragile, KeyError("no such tile"))])
    envs.reset()
    with pytest.raises(stepwell.EnvError, match="no such tile"):
        envs.step([1])
    assert [envs.step([0])[0].tolist() for _ in range(2)] == [[0], [1]]


def test_the_legacy_flavour_gives_four_values(make):
    envs = make([partial(Counter, 1), partial(Counter, 1, truncates=True), Counter], "gym_legacy")
    assert envs.reset().tolist() == [0, 0, 0]
    obs, rewards, done, info = envs.step([0] * 3)
    assert (obs.tolist(), rewards.dtype, done.tolist()) == (
        [1] * 3,
        np.float32,
        [True, True, False],
    )
    assert info["TimeLimit.truncated"].tolist() == [False, True, False]
    _, info = make([Counter], "gym_legacy", gym_reset_return_info=True).reset()
    assert info["env_id"].tolist() == [0]


def test_a_python_envs_infos_are_arrays_without_masks(make):
    envs = make([Hitter, partial(Hitter, 4), partial(Hitter, 0.5)])
    envs.reset()
    assert envs.step([0] * 3)[4]["hit"].tolist() == [0, 4, 0.5]
    envs = make([partial(Dice, spaces.Discrete(2), spaces.Discrete(2), "ragged")] * 40)
    info = envs.reset()[1]
    assert set(info["text"]) == {"hello", None}
    assert (info["array"].shape, info["nested"]["deep"]["x"].shape) == ((40, 2), (40,))
    assert not any(key.startswith("_") for key in info)


def test_a_task_has_envpools_options_and_info_keys(make):
    envs = make("Acrobot-v1", num_envs=2, max_episode_steps=1, num_threads=1)
    assert (len(envs), envs.is_async, envs.config["batch_size"]) == (2, False, 2)
    assert (envs.spec.config.max_episode_steps, envs.spec.reward_threshold) == (1, -100)
    envs.reset()
    obs, _, _, truncated, info = envs.step([0, 0])
    assert truncated.all()
    np.testing.assert_allclose(np.sin(info["state"]), obs[:, [1, 3]], atol=1e-6)
    spec = envpool.make_spec("Acrobot-v1", num_envs=9, backend="inline")
    assert (spec.config.num_envs, spec.action_space) == (9, envs.action_space)


def test_any_gymnasium_id_is_a_task(make):
    envs = make("FrozenLake-v1", is_slippery=False, max_episode_steps=1)
    envs.reset()
    obs, _, _, truncated, _ = envs.step([2])
    assert_same((obs, truncated), (np.array([1], np.int32), np.array([True])))


def test_render(make):
    envs = make([partial(Painter, index) for index in range(3)])
    assert envs.render().shape == (1, 4, 6, 3)
    assert envs.render([2, 1])[:, 0, 0, 0].tolist() == [20, 10]
    with pytest.raises(stepwell.UsageError, match="render_mode"):
        make([Counter]).render()


def test_a_seed_after_the_start_only_warns(make):
    envs = make([Counter])
    with pytest.warns(UserWarning, match="fixed when the pool is made"):
        envs.reset(seed=3)
    with pytest.raises(ValueError, match="only option"):
        envs.reset(options={"level": 1})
    with pytest.raises(ValueError, match="not both"):
        envs.reset([0], options={"reset_mask": [True]})


@pytest.mark.parametrize(
    ("task", "config", "error", "words"),
    [
        ("Cartpole-v1", {}, stepwell.UsageError, "Did you mean 'CartPole-v1'"),
        (None, {}, stepwell.UsageError, "task_id must be"),
        ("CartPole-v1", {"env_type": "torch"}, stepwell.UsageError, "env_type must be"),
        ("CartPole-v1", {"num_env": 2}, TypeError, "Did you mean 'num_envs'"),
        ("CartPole-v1", {"num_envs": 0}, stepwell.UsageError, "num_envs must be"),
        ("CartPole-v1", {"batch_size": 2}, stepwell.UsageError, "only 1 envs"),
        ("CartPole-v1", {"num_threads": -1}, stepwell.UsageError, "num_threads"),
        ("CartPole-v1", {"seed": 2**31}, stepwell.UsageError, "int32"),
        ("CartPole-v1", {"seed": [1, 2]}, stepwell.UsageError, "2 seeds for 1 envs"),
        ("CartPole-v1", {"max_num_players": 2}, stepwell.UsageError, "MultiAgentPool"),
        ("CartPole-v1", {"thread_affinity_offset": 0}, stepwell.UsageError, "taskset"),
        ("CartPole-v1", {"gym_reset_return_info": False}, ValueError, "gym_legacy"),
        ("Pendulum-v1", {"version": 0}, stepwell.UsageError, "pip install envpool"),
    ],
)
def test_bad_arguments_name_the_fix(task, config, error, words):
    with pytest.raises(error, match=words):
        envpool.make(task, **{"env_type": "gym", **config})


def test_it_takes_a_pool_and_closes_it():
    with stepwell.Pool(Counter, 2, backend="thread") as pool:
        with pytest.raises(stepwell.UsageError, match=r"\['seed'\] cannot be applied"):
            envpool.make_gym(pool, seed=1)
        envpool.make_gym(pool).close()
        with pytest.raises(stepwell.Closed):
            pool.reset()
