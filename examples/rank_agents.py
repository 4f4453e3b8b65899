"""Rank ConnectX agents by playing each against every other, from both sides.

Needs the `kaggle` extra. The agents are Kaggle's kind: a function from an observation to a move.
"""

import argparse
import itertools
import random
from collections import defaultdict

import numpy as np

import stepwell

ROWS, COLUMNS = 6, 7


def open_columns(obs):
    return [column for column in range(COLUMNS) if not obs.board[column]]


def wins(obs, column, mark):
    board = np.reshape(obs.board, (ROWS, COLUMNS))
    board[np.flatnonzero(board[:, column] == 0)[-1], column] = mark
    diagonals = [side.diagonal(k) for side in (board, board[::-1]) for k in range(-2, 4)]
    return any(str(mark) * 4 in "".join(map(str, line)) for line in [*board, *board.T, *diagonals])


def leftmost(obs):
    """Once it is blocked it fills its column, and then forfeits the game."""
    return 0


def at_random(obs):
    return random.choice(open_columns(obs))


def centre(obs):
    return min(open_columns(obs), key=lambda column: abs(column - 3) + 2 * random.random())


def lookahead(obs):
    """Win if it can, block if it must, and otherwise play near the centre."""
    for mark, column in itertools.product((obs.mark, 3 - obs.mark), open_columns(obs)):
        if wins(obs, column, mark):
            return column
    return centre(obs)


AGENTS = {"leftmost": leftmost, "random": at_random, "centre": centre, "lookahead": lookahead}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", type=int, default=50, help="for each pairing and side")
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    random.seed(0)

    points = defaultdict(list)
    with (
        stepwell.MultiAgentPool("kaggle/connectx", 8, workers=args.workers) as pool,
        pool.seat("0") as seat,  # Both players have equal spaces, so they form one role.
    ):
        for names in itertools.permutations(AGENTS, 2):

            def policy(batch, names=names):
                return [AGENTS[names[obs.mark - 1]](obs) for obs in batch.obs]

            # By rank and not by return: a forfeit pays 0, which is more than a loss does.
            for info in stepwell.evaluate(seat, policy, episodes=args.games, seed=0).final_infos:
                own, other = info["ranks"][info["player"]], info["ranks"][1 - info["player"]]
                points[names[info["player"]]].append(0.5 if own == other else float(own < other))

    print(f"{'Agent':<10} {'Games':>6} {'Points':>7}")
    for name in sorted(points, key=lambda name: -np.mean(points[name])):
        print(f"{name:<10} {len(points[name]):>6} {np.mean(points[name]):>7.0%}")


if __name__ == "__main__":
    main()
