"""Balances CartPole with no learning, by a beam search that branches from snapshots.

Before each move, a second pool tries every action from each of the best states so far, a few
levels deep. The first action of the best branch is then played in the real env.
"""

import argparse

import numpy as np

import stepwell

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="CartPole-v1", help="or stepwell/CartPole-v1, which is faster")
parser.add_argument("--moves", type=int, default=100)
parser.add_argument("--depth", type=int, default=3)
parser.add_argument("--width", type=int, default=2, help="branches kept at each level")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

ACTIONS = 2


def danger(batch):
    """How far the pole will lean in a moment."""
    angle, spin = batch.step_obs[:, 2], batch.step_obs[:, 3]
    return np.where(batch.terminated, np.inf, abs(angle + 0.2 * spin))


def best_action(branches, root):
    states, firsts = [root], None
    for _ in range(args.depth):
        parents, actions = np.divmod(np.arange(len(states) * ACTIONS), ACTIONS)
        ids = range(len(parents))
        branches.restore([states[parent] for parent in parents], ids)
        best = danger(branches.step(actions, ids)).argsort()[: args.width]
        states = branches.snapshot(best)
        firsts = (actions if firsts is None else firsts[parents])[best]
    return firsts[0]


with (
    stepwell.Pool(args.env, 1, backend="inline") as real,
    stepwell.Pool(args.env, args.width * ACTIONS, backend="inline") as branches,
):
    real.reset(seed=args.seed)
    for _ in range(args.moves):
        batch = real.step([best_action(branches, real.snapshot()[0])])
        if batch.done[0]:
            break
    print(f"the pole stood for {batch.episode_lengths[0]} steps")
