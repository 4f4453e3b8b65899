"""The worlds of a list differ in their action spaces, or show NaN."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import stepwell
from tests.agents.games import Pair


class Choosy(Pair):
    def __init__(self, space):
        super().__init__()
        self.space = space

    def action_space(self, agent):
        return self.space


@pytest.mark.parametrize("sizes", [(6, 2), (2, 6)])
def test_each_world_has_its_own_action_space(sizes):
    worlds = [partial(Choosy, spaces.Discrete(size)) for size in sizes]
    with stepwell.MultiAgentPool(worlds, backend="inline", seed=0) as pool:
        seat = pool.seat("a")
        assert seat.view([2, 3]).action_space == spaces.Discrete(sizes[1])
        seat.reset()
        seat.step(np.repeat(sizes, 2) - 1)
        with pytest.raises(stepwell.UsageError, match=r"out of range.*Discrete\(2\)"):
            seat.step([2] * 4)
        episodes = stepwell.collect(seat, episodes=20)
    assert [max(e.actions.max() for e in episodes if e.index % 2 == k) + 1 for k in (0, 1)] == [
        *sizes
    ]


def test_a_nan_action_is_put_down_to_a_nan_observation():
    class Dazed(Choosy):
        def observation_space(self, agent):
            return self.space

        def _observe(self, agents):
            return {agent: np.float32([np.nan if agent == "b" else 0]) for agent in agents}

    with stepwell.MultiAgentPool(partial(Dazed, spaces.Box(0, 1)), 1, backend="inline") as pool:
        seat = pool.seat("a")
        with pytest.raises(stepwell.UsageError, match=r"env 1 .*observation was NaN already"):
            seat.step(seat.reset().obs)
