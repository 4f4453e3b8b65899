"""Double buffering: while the policy thinks about one half of the envs, the other half steps.

    python examples/double_buffering.py --env HalfCheetah-v5

In lockstep the workers wait for the policy, and the policy for the workers. Two views hide the
shorter of the two behind the longer, and each view still gets whole batches in a fixed order.
"""

import argparse
import time

import numpy as np

import stepwell

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--env", default="CartPole-v1")
parser.add_argument("--num-envs", type=int, default=256)
parser.add_argument("--steps", type=int, default=500, help="of each env")
parser.add_argument("--policy-us", type=float, default=5, help="microseconds per row")
args = parser.parse_args()


def policy(obs):
    """Stands in for a network on a GPU, which takes time but leaves the cores to the envs."""
    time.sleep(len(obs) * args.policy_us / 1e6)
    return some_actions[: len(obs)]


def lockstep(pool):
    batch = pool.reset()
    for _ in range(args.steps):
        batch = pool.step(policy(batch.obs))
        yield batch


def double_buffered(pool):
    # Every other env, so that each half keeps all the workers busy.
    halves = [pool.view(range(first, pool.num_envs, 2)) for first in (0, 1)]
    for half in halves:
        half.send(policy(half.reset().obs))
    for step in range(args.steps):
        for half in halves:
            batch = half.recv()  # A view gets the replies to its own requests only.
            if step + 1 < args.steps:
                half.send(policy(batch.obs))  # Meanwhile the other half is stepping.
            yield batch


with stepwell.Pool(args.env, args.num_envs, seed=0) as pool:
    some_actions = np.array([pool.action_space.sample() for _ in range(pool.num_envs)])
    for loop in (lockstep, double_buffered):
        started = time.perf_counter()
        steps = sum(len(batch) for batch in loop(pool))
        rate = steps / (time.perf_counter() - started)
        print(f"{loop.__name__}: {steps:,} steps, {rate:,.0f} per second")
