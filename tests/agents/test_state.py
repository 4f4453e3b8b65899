"""The world's state beside each row, random fallbacks, options by world, and stats."""

import itertools
import re
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import stepwell
from stepwell import EnvError, MultiAgentPool, UsageError
from tests.agents.games import TWO_ROLES, Comings, Nim, Pair, in_threads
from tests.support.envs import send_by_value
from tests.support.stores import assert_same

send_by_value(__name__)


class Watched(Comings):
    """Its state is ten times what the agents observe."""

    state_space = spaces.Box(0, 10**7, (2,), np.int64)

    def state(self):
        return np.array([self.t, self.total]) * 10


class OpenNim(Nim):
    """Declares no space for its state."""

    def state(self):
        return {"stones": self.stones, "words": f"{self.stones} left"}


def ones(batch):
    return np.ones(len(batch), int)


@pytest.mark.parametrize("autoreset", [True, False])
def test_each_row_has_the_state_in_which_it_was_observed(backend, autoreset):
    options = {"backend": backend, "workers": 1, "autoreset": autoreset}
    with MultiAgentPool(Watched, 2, state=True, **options) as pool:
        seat, ends = pool.seat("a"), 0
        batch = seat.reset()
        while len(going := batch[batch.first | ~batch.done]) and ends < 12:
            assert_same([going.state], [going.obs * 10])
            batch = seat.step(ones(going), going.ids)
            assert_same([batch.state, batch.step_state], [batch.obs * 10, batch.step_obs * 10])
            ends += batch.done.sum()
    assert ends >= 6


def test_rollouts_have_it_too():
    with MultiAgentPool(Watched, 2, state=True, backend="inline") as pool:
        seat = pool.seat("a")
        rollouts = stepwell.rollouts(seat, ones, steps=12)
        for rollout in itertools.islice(rollouts, 2):
            assert rollout.truncated.any()
            assert_same([rollout.state], [rollout.obs * 10])
            assert_same([rollout.next_state], [rollout.next_obs * 10])
            stepwell.evaluate(seat, episodes=1)


def test_policies_and_fallbacks_see_a_state_that_has_no_declared_space():
    seen = []

    def policy(batch):
        assert batch.state["stones"].tolist() == batch.obs["stones"].tolist()
        seen.extend(batch.state["words"])
        return np.zeros(len(batch), int)

    roles = {"x": ["x"], "o": ["o"]}
    with MultiAgentPool(partial(OpenNim, 3), 1, roles=roles, state=True, backend="inline") as pool:
        pool.set_fallback("o", policy)
        stepwell.collect(pool.seat("x"), policy, episodes=1)
    assert seen == ["3 left", "2 left", "1 left"]


def test_without_it_there_is_none():
    with MultiAgentPool(Watched, 1, backend="inline") as pool:
        seat = pool.seat("a")
        batch, rollout = seat.reset(), next(stepwell.rollouts(seat, ones, steps=1))
    assert [batch.state, batch.step_state, rollout.state, rollout.next_state] == [None] * 4


def test_an_env_with_no_state_or_a_wrong_one_is_named():
    with pytest.raises(UsageError, match=re.escape("needs an env with a state() method")):
        MultiAgentPool(Comings, 1, state=True, backend="inline")
    wrong = type("Wrong", (Watched,), {"state": lambda self: np.zeros(3, int)})
    with (
        MultiAgentPool(wrong, 1, state=True, backend="inline") as pool,
        pytest.raises(EnvError, match=r"state has shape \(3,\), but its space declares \(2,\)"),
    ):
        pool.seat("a").reset()


def test_a_random_fallback_plays_as_a_seat_with_no_policy_does():
    """`Nim` asserts that each move is legal."""
    roles = {"x": ["x"], "o": ["o"]}
    play = partial(stepwell.collect, episodes=12, seed=0)
    with MultiAgentPool(Nim, 2, roles=roles, backend="inline") as pool:
        expected, _ = in_threads(*(partial(play, pool.seat(role)) for role in roles))
    with MultiAgentPool(Nim, 3, roles=roles, backend="inline") as pool:
        pool.set_fallback("o", "random")
        assert_same(play(pool.seat("x")), expected)


def test_a_random_fallback_does_not_repeat_itself_in_episodes_with_no_seed():
    with MultiAgentPool(Pair, 1, roles={"a": ["a"], "b": ["b"]}, seed=0, backend="inline") as pool:
        pool.set_fallback("b", "random")
        rollout = next(stepwell.rollouts(pool.seat("a"), ones, steps=25))
    assert len({episode.tobytes() for episode in rollout.next_obs.reshape(5, -1)}) == 5


def test_a_fallback_that_cannot_play_is_refused():
    blind = {"stayer": stepwell.ObjectSpace()}
    with MultiAgentPool(Comings, 1, roles=TWO_ROLES, action_space=blind, backend="inline") as pool:
        with pytest.raises(UsageError, match="'random' or None, not 'greedy'"):
            pool.set_fallback("others", "greedy")
        with pytest.raises(UsageError, match="no action space"):
            pool.set_fallback("stayer", "random")


def test_a_list_of_options_has_one_entry_per_id():
    with MultiAgentPool(Pair, 3, backend="inline") as pool:
        seat = pool.seat("a")
        seat.reset([4, 0, 1, 2], options=[{"level": 2}, None, {"level": 0}, None])
        given = [options for _, options in seat.get_attr("given", [0, 2, 4])]
        assert given == [{"level": 0}, None, {"level": 2}]
        with pytest.raises(UsageError, match="3 entries in options for 6"):
            seat.reset(options=[{}] * 3)


def test_stats_count_worlds():
    with MultiAgentPool(Pair, 2, backend="inline") as pool:
        stepwell.evaluate(pool.seat("a"), episodes=3)
        stats = pool.stats()
    assert (stats.steps.tolist(), stats.episodes.tolist()) == ([10, 5], [2, 1])
