"""The Gymnasium adapter against `SyncVectorEnv`, over random spaces and sequences of calls."""

import copy
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwell.compat.gymnasium import VectorEnv
from tests.support.adapters import INFO_STYLES, Dice, any_spaces, assert_same, scribble
from tests.support.marks import slow_if

factories = st.builds(
    partial, st.just(Dice), any_spaces, any_spaces, st.sampled_from(sorted(INFO_STYLES))
)


def resets(count):
    seeds = st.none() | st.integers(0, 99)
    masks = st.lists(st.booleans(), min_size=count, max_size=count).filter(any).map(np.array)
    options = st.fixed_dictionaries({}, optional={"reset_mask": masks, "level": st.integers(0, 3)})
    seed_lists = st.lists(seeds, min_size=count, max_size=count)
    return st.fixed_dictionaries({"seed": seeds | seed_lists, "options": st.none() | options})


def play_both(data, mode, **pool_options):
    count, in_two_calls = data.draw(st.integers(1, 5)), data.draw(st.booleans())
    env_fns = [data.draw(factories)] * count
    rounds = data.draw(st.lists(st.tuples(resets(count), st.integers(0, 8)), max_size=4))
    theirs = SyncVectorEnv(env_fns, autoreset_mode=mode)
    with closing(VectorEnv(env_fns, autoreset_mode=mode, **pool_options)) as ours:

        def both(method, **arguments):
            expected = getattr(theirs, method)(**copy.deepcopy(arguments))
            if in_two_calls:
                getattr(ours, f"{method}_async")(**arguments)
                result = getattr(ours, f"{method}_wait")()
            else:
                result = getattr(ours, method)(**arguments)
            assert_same(result, expected, method)
            scribble(result)
            return expected

        for name in ("observation_space", "action_space"):
            assert getattr(ours, name) == getattr(theirs, name)
            assert getattr(ours, f"single_{name}") == getattr(theirs, f"single_{name}")
        theirs.action_space.seed(0)
        for arguments, steps in [({"seed": 0}, 12), *rounds]:
            both("reset", **arguments)
            for _ in range(steps):
                _, _, terminated, truncated, _ = both("step", actions=theirs.action_space.sample())
                if mode is AutoresetMode.DISABLED and (done := terminated | truncated).any():
                    both("reset", options={"reset_mask": done})
        assert_same(ours.get_attr("log"), theirs.get_attr("log"))
        assert ours.np_random_seed == theirs.np_random_seed


@pytest.mark.parametrize("mode", AutoresetMode)
@settings(max_examples=35)
@given(data=st.data())
@slow_if(lambda case: case.mode is not AutoresetMode.NEXT_STEP)
def test_results_and_calls_equal_syncs(mode, data):
    play_both(data, mode, backend="thread", workers=2)


@pytest.mark.parametrize("mode", AutoresetMode)
@settings(max_examples=2)
@given(data=st.data())
@slow_if(lambda case: case.mode is not AutoresetMode.NEXT_STEP)
def test_they_equal_syncs_across_processes_too(mode, data):
    play_both(data, mode, workers=2)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (np.zeros(2, np.float32), np.zeros(2)),
        (np.zeros(1), np.zeros(2)),
        ({"a": 1, "_a": 1}, {"a": 1}),
        ([1], (1,)),
        (1, True),
        (np.array([True]), np.array([True], object)),
        (np.array([None, 1]), np.array([None, 2])),
    ],
)
def test_the_comparison_can_fail(ours, theirs):
    with pytest.raises(AssertionError):
        assert_same(ours, theirs)
