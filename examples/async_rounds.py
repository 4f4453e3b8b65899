"""Rounds of whole episodes in async use: every env starts afresh, and plays one episode."""

import argparse

import numpy as np

import stepwell

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=10)
parser.add_argument("--num-envs", type=int, default=16)
parser.add_argument("--batch-size", type=int, default=4)
args = parser.parse_args()

random = np.random.default_rng(0)
best_weights, best_return = np.zeros(4), 0.0

with stepwell.Pool("CartPole-v1", args.num_envs, seed=0, autoreset=False) as pool:
    for round_number in range(args.rounds):
        weights, returns = best_weights + random.normal(size=4), []

        pool.async_reset()
        batch = pool.recv()  # Every env's first observation, before any action.
        while len(returns) < args.num_envs:
            playing = batch[~batch.done]
            pool.send(playing.obs @ weights > 0, playing.ids)
            batch = pool.recv(args.batch_size)  # Fewer, once fewer are still playing.
            returns.extend(batch.episode_returns[batch.done])

        if np.mean(returns) > best_return:
            best_weights, best_return = weights, np.mean(returns)
        print(f"round {round_number}: mean return {np.mean(returns):.0f}, best {best_return:.0f}")
