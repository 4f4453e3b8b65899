"""Envs and comparisons for testing an adapter against the class that it replaces."""

import copy
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

from tests.support.envs import Counter
from tests.support.processes import wait_until
from tests.support.system import die

array_spaces = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 3)),
    st.builds(
        spaces.Box,
        st.just(0),
        st.just(9),
        st.sampled_from([(), (1,), (3,), (2, 2)]),
        st.sampled_from([np.float32, np.float64, np.uint8, np.int32]),
    ),
)


def containers_of(parts):
    return st.one_of(
        st.builds(spaces.Tuple, st.lists(parts, min_size=1, max_size=3)),
        st.builds(spaces.Dict, st.dictionaries(st.sampled_from("abc"), parts, min_size=1)),
    )


any_spaces = st.recursive(
    st.one_of(array_spaces, st.builds(spaces.Text, st.just(4), charset=st.just("xyz"))),
    containers_of,
    max_leaves=4,
)

# Each gives an info from a generator, and from whether it is for a step or a reset.
INFO_STYLES = {
    "none": lambda rng, stepped: {},
    "alike": lambda rng, stepped: {"x": rng.random(), "n": np.int16(3), "on": True},
    "by call": lambda rng, stepped: (
        {"x": rng.random(), "hit": np.bool_(rng.random() < 0.5)} if stepped else {"x": 1, "y": 2}
    ),
    "steps only": lambda rng, stepped: {"x": np.float32(rng.random())} if stepped else {},
    "ragged": lambda rng, stepped: {
        key: value
        for key, value in {
            "number": [1, 2.7][rng.integers(2)],
            "text": "hello",
            "array": rng.random(2),
            "nested": {"deep": {"x": rng.random()}, "flag": np.bool_(True)},
        }.items()
        if rng.random() < 0.5
    },
}


class Dice(gymnasium.Env):
    """Everything that it returns follows from its seed, and it logs every call that it gets."""

    def __init__(self, observation_space, action_space, info_style):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = copy.deepcopy(action_space)
        self._info_style, self.log = info_style, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.log.append(("reset", seed, options))
        return self.observation_space.sample(), INFO_STYLES[self._info_style](self.np_random, False)

    def step(self, action):
        self.log.append(("step", copy.deepcopy(action)))
        terminated, truncated = (self.np_random.random(2) < 0.2).tolist()
        info = INFO_STYLES[self._info_style](self.np_random, True)
        return self.observation_space.sample(), self.np_random.normal(), terminated, truncated, info


class Hitter(Counter):
    """Reports `hit` on its first step, if it has one, and nothing else."""

    def __init__(self, hit=None):
        super().__init__()
        self.hit = hit

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"hit": self.hit} if self.hit and self.t == 1 else {}


class Painter(Counter):
    """Draws 10 times its index, plus its step."""

    render_mode = "rgb_array"

    def __init__(self, index):
        super().__init__()
        self.index, self.metadata = index, {"render_modes": ["rgb_array"], "render_fps": 7}

    def render(self):
        return np.full((4, 6, 3), 10 * self.index + self.t, np.uint8)


class Fragile(Counter):
    """On the action 1 it raises `error`, or with None kills its worker."""

    def __init__(self, error):
        super().__init__()
        self.error = error

    def step(self, action):
        if action == 1 and self.error is None:
            die()
        if action == 1:
            raise self.error
        return super().step(action)


class Gated(Counter):
    """Its steps, resets and `pass_gate` wait while the file `gate` exists."""

    def __init__(self, gate, length=None):
        super().__init__(length)
        self.gate = Path(gate)

    def pass_gate(self):
        wait_until(lambda: not self.gate.exists(), 100)
        return "through"

    def reset(self, **arguments):
        self.pass_gate()
        return super().reset(**arguments)

    def step(self, action):
        self.pass_gate()
        return super().step(action)


def assert_same(ours, theirs, where="result"):
    """Equal in structure, dtype, shape and value. A NumPy scalar equals an array of shape ()."""
    if isinstance(theirs, dict):
        assert isinstance(ours, dict), where
        assert ours.keys() == theirs.keys(), where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(theirs, list | tuple) or (np.ndim(theirs) and theirs.dtype == object):
        assert type(ours) is type(theirs), where
        assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None), where
        assert len(ours) == len(theirs), where
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(theirs, np.ndarray | np.generic):
        assert isinstance(ours, np.ndarray | np.generic), where
        np.testing.assert_array_equal(ours, theirs, where, strict=True)
    else:
        assert (type(ours), ours) == (type(theirs), theirs), where


def scribble(value):
    """Overwrite every array in a result, as its owner may."""
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            scribble(part)
    elif isinstance(value, np.ndarray):
        value[...] = 1
