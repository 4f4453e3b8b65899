"""A table of values learns PettingZoo's tic-tac-toe by playing both sides of the board.

After each round it plays second against random moves. Fails if it never reaches `--target` there.
"""

import argparse
from collections import defaultdict

import numpy as np
import pettingzoo

import stepwell

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", type=float, default=0.4, help="a win counts 1, and a loss -1")
parser.add_argument("--max-rounds", type=int, default=30)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

generator = np.random.default_rng(args.seed)
values = defaultdict(lambda: np.zeros(9))  # Of each move, by the board as the mover sees it.


def make_game():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


def player(exploration):
    def policy(batch):
        scores = np.array([values[board.tobytes()] for board in batch.obs["observation"]])
        noise = generator.random(scores.shape)
        explores = generator.random((len(batch), 1)) < exploration
        scores = np.where(explores, noise, scores + 1e-6 * noise)
        return np.where(batch.obs["action_mask"], scores, -np.inf).argmax(axis=1)

    return policy


def learn(episode):
    """An episode is one player's: it runs from turn to turn, and the loser's ends with -1."""
    target = 0.0
    for t in reversed(range(len(episode))):
        row, move = values[episode.obs["observation"][t].tobytes()], episode.actions[t]
        row[move] += 0.5 * (episode.rewards[t] + target - row[move])
        target = row[episode.obs["action_mask"][t] == 1].max()


sides = {"first": ["player_1"], "second": ["player_2"]}
with (
    stepwell.MultiAgentPool(make_game, 64, seed=args.seed) as practice,
    stepwell.MultiAgentPool(make_game, 64, seed=args.seed, roles=sides) as match,
):
    both = practice.seat("player_1")  # Agents with equal spaces share a role by default.
    second = match.seat("second")
    match.set_fallback("first", player(exploration=1))
    for number in range(args.max_rounds):
        score = stepwell.evaluate(second, player(exploration=0), episodes=256).mean
        print(f"after {number * 1024} games: mean return {score:.2f}")
        if score >= args.target:
            break
        for episode in stepwell.collect(both, player(exploration=0.3), episodes=1024):
            learn(episode)
    else:
        raise SystemExit(f"{args.target} was not reached in {args.max_rounds} rounds")
