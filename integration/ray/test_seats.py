"""Seats on RLlib's own multi-agent envs, and worlds on the Ray backend."""

import numpy as np
import pytest
from ray.rllib.examples.envs.classes.multi_agent.rock_paper_scissors import RockPaperScissors
from ray.rllib.examples.envs.classes.multi_agent.tic_tac_toe import TicTacToe

import stepwell
from tests.agents.games import TWO_ROLES, Comings, loop_over_dicts, play_on_seats


def choose(agent, obs, count):
    return (count + ord(agent[-1])) % 3


@pytest.mark.parametrize(
    ("make", "roles", "backend"),
    [
        (lambda: RockPaperScissors({}), {"one": ["player1"], "two": ["player2"]}, "inline"),
        (Comings, TWO_ROLES, "ray"),
    ],
)
def test_rows_equal_a_plain_loop(make, roles, backend):
    options = {"roles": roles, "backend": backend, "autoreset": False, "stall_after": None}
    with stepwell.MultiAgentPool(make, 2, **options) as pool:
        played = play_on_seats(pool, [1, 2], choose, threads=True)
    assert played == [loop_over_dicts(make(), seed, choose) for seed in (1, 2)]


def test_the_loser_of_a_game_in_turns_is_paid_on_the_winners_move():
    def first_free_cell(batch):
        return np.argmax(batch.obs == 0, axis=1)

    with stepwell.MultiAgentPool(TicTacToe, 1, backend="inline") as pool:
        episodes = stepwell.collect(pool.seat("player1"), first_free_cell, episodes=1)
    loser, winner = sorted(episodes, key=len)
    assert (len(loser), len(winner)) == (3, 4)
    assert loser.rewards[-1] == -winner.rewards[-1] < 0
    assert (loser.terminated, winner.terminated) == (True, True)


def test_a_plain_pool_points_to_the_other_kind():
    with pytest.raises(stepwell.Error, match="Use a MultiAgentPool"):
        stepwell.Pool(TicTacToe, 1, backend="inline")
