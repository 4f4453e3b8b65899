"""A value that an env returns pickles, but does not unpickle."""

import pytest
from gymnasium import spaces

import stepwell
from stepwell import EnvError, ObjectSpace
from tests.support.envs import Counter


class Stubborn(Exception):
    """Unpickling calls it with one argument too few."""

    def __init__(self, code, text):
        super().__init__(text)


class Leaky(Counter):
    """The action 1 puts a `Stubborn` in the step's `part`."""

    def __init__(self, part, length=None):
        super().__init__(length)
        self.part = part
        self.observation_space = spaces.Dict(t=spaces.Discrete(99), thing=ObjectSpace())

    def reset(self, **arguments):
        super().reset(**arguments)
        return {"t": 0, "thing": "fine"}, {}

    def step(self, action):
        _, *outcome, _ = super().step(action)
        things = {"obs": "fine", "info": "fine"} | ({self.part: Stubborn(1, "x")} if action else {})
        return {"t": self.t, "thing": things["obs"]}, *outcome, {"thing": things["info"]}


@pytest.mark.parametrize("length", [None, 1])
def test_in_an_observation_it_fails_that_env_alone(length):
    with stepwell.Pool(lambda: Leaky("obs", length), 3, backend="inline") as pool:
        pool.reset()
        with pytest.raises(EnvError, match=r"env 1 returned obs\['thing'\] with a Stubborn") as r:
            pool.step([0, 1, 0])
        assert r.value.ids == [1]
        pool.async_reset([1])
        assert pool.recv().step_obs["t"].tolist() == [1, 0, 1]


def test_with_restarts_it_cuts_the_episode():
    with stepwell.Pool(lambda: Leaky("obs"), 2, backend="thread", on_error="restart") as pool:
        pool.reset()
        with pytest.warns(RuntimeWarning, match="(?s)Stubborn.*Restarting env 1"):
            batch = pool.step([0, 1])
    assert (batch.interrupted.tolist(), batch.obs["t"].tolist()) == ([False, True], [1, 0])


def test_in_an_info_or_a_calls_result_it_fails_whoever_reads_it(killable_backend):
    with stepwell.Pool(lambda: Leaky("info"), 3, workers=1, backend=killable_backend) as pool:
        pool.reset()
        batch = pool.step([1, 0], [2, 0])
        with pytest.raises(EnvError, match="env 2 returned an info with a Stubborn"):
            batch.infos[0]
        assert batch.infos[1] == {"thing": "fine"}
        with pytest.raises(EnvError, match=r"env 1 returned a result of call.* with a Stubborn"):
            pool.call(lambda env: Stubborn(1, "x"), ids=[1])
        assert pool.step([0, 0, 0]).obs["t"].tolist() == [2, 1, 2]
