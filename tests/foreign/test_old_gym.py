"""Envs in the manner of old Gym, as sources and behind `stepwell.compat.gym.Env`."""

import os

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from stepwell import Closed, EnvError, ObjectSpace, Pool, UsageError
from stepwell.compat.gym import Env
from tests.support.envs import Counter, Walk


class Legacy:
    """No spaces, a separate seed call, and a mode for each render."""

    def __init__(self, env_id=0, cut=False):
        self.metadata = {"render.modes": ["human", "rgb_array"]}
        self.env_id, self.cut, self.gain, self.given_seed = env_id, cut, 1, None

    def seed(self, seed):
        self.given_seed = seed

    def reset(self):
        self.t = 0
        return {"t": 0}

    def step(self, action):
        self.t += 1
        info = {"TimeLimit.truncated": self.cut} if self.t == 2 else {}
        return [{"t": self.t, "action": action}, self.gain, self.t == 2, info]

    def render(self, mode="human"):
        return f"{mode} {self.t}"

    def pid(self):
        return os.getpid()


class OldWrapper:
    """Forwards reads and keywords, as Gym's does, but not writes."""

    def __init__(self, env):
        self.env = env

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)

    def __getattr__(self, name):
        return getattr(self.env, name)


def wrapped_legacy(**kwargs):
    return OldWrapper(Legacy(**kwargs))


@pytest.mark.parametrize("cut", [False, True])
def test_four_values_become_five(backend, cut):
    with Pool(wrapped_legacy, 2, env_kwargs={"cut": cut}, backend=backend, workers=1) as pool:
        assert pool.observation_space == pool.action_space == ObjectSpace()
        assert pool.reset(seed=[4, 5]).obs == ({"t": 0}, {"t": 0})
        assert pool.get_attr("given_seed") == [4, 5]
        assert not pool.step(["a", "b"]).done.any()
        batch = pool.step([{"x": 1}, None])
    assert batch.step_obs == ({"t": 2, "action": {"x": 1}}, {"t": 2, "action": None})
    assert (batch.terminated.tolist(), batch.truncated.tolist()) == ([not cut] * 2, [cut] * 2)


@pytest.mark.parametrize("wrappers", [[], [gymnasium.wrappers.RecordEpisodeStatistics]])
def test_calls_reach_the_real_env(wrappers):
    with Pool(wrapped_legacy, 2, wrappers=wrappers, backend="inline") as pool:
        pool.reset()
        pool.set_attr("gain", [2, 3])
        pool.call(lambda env: setattr(env.unwrapped, "gain", 7), ids=[1])
        assert pool.step([0, 0]).rewards.tolist() == pool.get_attr("gain") == [2, 7]
        assert (pool.render_mode, pool.render()) == ("rgb_array", ["rgb_array 1"] * 2)
        assert pool.call(lambda env: env.unwrapped.render("human"), ids=[0]) == ["human 1"]
        with pytest.raises(AttributeError, match="absent"):
            pool.get_attr("absent")


PAIR = spaces.Tuple([spaces.Discrete(2), spaces.Dict({"a": spaces.Discrete(2)})])


@pytest.mark.parametrize(
    ("reset", "space", "obs", "info"),
    [
        (lambda: (1, {"a": 1}), None, (1, {"a": 1}), {}),
        (lambda: (1, {"a": 1}), PAIR, (1, {"a": 1}), {}),
        (lambda: (1, {"a": 1}), spaces.Discrete(2), 1, {"a": 1}),
        (lambda seed=None: seed, None, 1, {}),
        (lambda seed=None, return_info=False: (seed, {"a": 1}), PAIR, (1, {"a": 1}), {}),
        (lambda seed=None, options=None: (seed, {"a": 1}), None, 1, {"a": 1}),
        (lambda seed=None, options=None: ((seed, {"a": 0}), {}), PAIR, (1, {"a": 0}), {}),
    ],
)
def test_a_pair_from_reset_is_told_from_an_observation(reset, space, obs, info):
    def make():
        env = Legacy()
        env.reset, env.observation_space = reset, space
        return OldWrapper(env)

    with Pool(make, 1, backend="inline") as pool:
        assert pool.env(0).reset(seed=1) == (obs, info)


def test_an_info_that_was_taken_for_part_of_the_observation_is_an_error():
    class Echo:
        def reset(self, **task):
            return "question", {}

        def step(self, action):
            return action, 0.0, False, False, {}

    with Pool(Echo, 1, backend="inline") as pool:
        pool.reset()
        assert pool.step([("a pair too", {})]).obs == (("a pair too", {}),)
        pool.reset()
        with pytest.raises(EnvError, match="a parameter `seed`"):
            pool.step(["answer"])


def test_five_values_and_options_are_passed_on():
    class Modern(Legacy):
        def reset(self, *, seed=None, options=None):
            return options, {}

        def step(self, action):
            return action, 0, True, True, {}

    with Pool(Modern, 1, backend="inline") as pool:
        assert pool.env(0).reset(options={"level": 2}) == ({"level": 2}, {})
        assert pool.env(0).step(3) == (3, 0, True, True, {})


@pytest.mark.parametrize(
    "method", [lambda self, **task: task, lambda self, level=0: {"level": level}]
)
def test_options_become_the_keywords_of_a_reset_that_takes_those(method):
    with Pool(type("Tasked", (Legacy,), {"reset": method}), 1, backend="inline") as pool:
        assert pool.env(0).reset(seed=1, options={"level": 2}) == ({"level": 2}, {})


def test_options_that_an_env_cannot_take_are_not_dropped():
    with Pool(Legacy, 1, backend="inline") as pool, pytest.raises(EnvError, match="no options"):
        pool.reset(options={"level": 2})


@pytest.mark.parametrize(
    ("result", "message"),
    [((0, 0, False), "must return"), ((0, 0, {"a": False}, {}), "MultiAgent")],
)
def test_a_wrong_step_result_is_explained(result, message):
    with Pool(Legacy, 1, backend="inline") as pool:
        pool.reset()
        pool.set_attr("step", [lambda action: result])
        with pytest.raises(EnvError, match=message):
            pool.step([0])


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (None, "not an env"),
        (Legacy, "a class"),
        (gymnasium.vector.SyncVectorEnv([Counter]), "a vector env"),
        (Legacy(), "the same env twice"),
    ],
)
def test_what_is_not_a_new_env_is_refused(made, message):
    with pytest.raises(EnvError, match=message):
        Pool(lambda: made, 2, backend="inline", workers=1)


def test_kaggle_without_its_extra_says_what_to_install(monkeypatch):
    monkeypatch.setattr("stepwell._sources.kaggle.find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"stepwell\[kaggle\]"):
        Pool("kaggle/halite", 1)


def test_the_face_owns_a_worker_and_forwards_attributes():
    with Env(Legacy, env_kwargs={"env_id": 7, "cut": True}) as env:
        assert env.env_id == 7
        assert env.pid() != os.getpid()
        assert not hasattr(env, "absent")
        env.gain = 5
        assert env.reset() == {"t": 0}
        assert env.step("a") == ({"t": 1, "action": "a"}, 5, False, {})
        assert (env.render(), env.render(mode="human")) == ("rgb_array 1", "human 1")
        assert env.step("b")[2:] == (True, {"TimeLimit.truncated": True})
        with pytest.raises(UsageError, match="reset"):
            env.step("c")
    with pytest.raises(Closed):
        env.reset()


def test_the_face_seeds_only_the_next_reset():
    plain = Walk()
    expected = [plain.reset(seed=3)[0], plain.reset()[0], plain.reset(seed=4)[0]]
    with Env(Walk, backend="inline") as env:
        assert env.seed(3) == [3]
        np.testing.assert_equal([env.reset(), env.reset(), env.reset(seed=4)], expected)
        with pytest.raises(UsageError, match="seed"):
            env.seed(-1)


def test_the_face_of_a_gymnasium_env_in_a_pool():
    factories = [lambda: Counter(1), lambda: Counter(1, truncates=True)]
    with Pool(factories, backend="inline") as pool:
        for i, cut in enumerate([{}, {"TimeLimit.truncated": True}]):
            with Env(pool.env(i)) as env:
                assert env.reset(return_info=True) == (0, {"t": 0})
                assert env.step(0) == (1, 1, True, {"t": 1, **cut})
                with pytest.raises(UsageError, match="render_mode"):
                    env.render("rgb_array")
        assert len(pool.reset()) == 2
        with pytest.raises(UsageError, match=r"pool\.env\(i\)"):
            Env(pool)
        with pytest.raises(UsageError, match="seed cannot be set"):
            Env(pool.env(0), seed=1)
