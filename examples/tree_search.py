"""Swings a pendulum up with no learning, by a beam search that branches from snapshots.

Before each move, a second pool tries every torque from each of the best states so far, a few
levels deep. The first torque of the best branch is then played in the real env.
"""

import argparse

import numpy as np

import stepwell

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="Pendulum-v1", help="or stepwell/Pendulum-v1, which is faster")
parser.add_argument("--moves", type=int, default=25)
parser.add_argument("--hold", type=int, default=4, help="steps for which a torque is held")
parser.add_argument("--depth", type=int, default=6)
parser.add_argument("--width", type=int, default=6, help="branches kept at each level")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

TORQUES = np.array([[-2.0], [-0.5], [0.5], [2.0]], np.float32)


def hold(pool, torques, ids=None):
    for _ in range(args.hold):
        batch = pool.step(torques, ids)
    return batch


def best_torque(branches, root):
    states, firsts = [root], None
    for _ in range(args.depth):
        parents, choices = np.divmod(np.arange(len(states) * len(TORQUES)), len(TORQUES))
        ids = range(len(parents))
        branches.restore([states[parent] for parent in parents], ids)
        returns = hold(branches, TORQUES[choices], ids).episode_returns  # Those go with a snapshot.
        best = np.argsort(-returns)[: args.width]
        states = branches.snapshot(best)
        firsts = (choices if firsts is None else firsts[parents])[best]
    return TORQUES[firsts[0]]


with (
    stepwell.Pool(args.env, 1, backend="inline") as real,
    stepwell.Pool(args.env, args.width * len(TORQUES), backend="inline") as branches,
):
    real.reset(seed=args.seed)
    for move in range(args.moves):
        batch = hold(real, [best_torque(branches, real.snapshot()[0])])
        cosine, sine, _ = batch.obs[0]
        print(f"move {move}: degrees from upright {abs(np.degrees(np.arctan2(sine, cosine))):.0f}")
