"""The workers and the planner of some AI Economist economies, driven from a single thread.

The workers choose legal actions at random, and the planner sets one flat tax rate in each world.
"""

import argparse

import numpy as np

import stepwell

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--worlds", type=int, default=4)
parser.add_argument("--episodes", type=int, default=3)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

generator = np.random.default_rng(args.seed)
rates = np.linspace(1, 21, args.worlds).astype(int)  # Action 1 is no tax, and 21 is 100%.


def make_economy():
    from ai_economist import foundation

    return foundation.make_env_instance(
        "layout_from_file/simple_wood_and_stone",
        components=[
            ("Build", {}),
            ("ContinuousDoubleAuction", {"max_num_orders": 5}),
            ("Gather", {}),
            ("PeriodicBracketTax", {"period": 10}),
        ],
        env_layout_file="quadrant_25x25_20each_30clump.txt",
        n_agents=4,
        world_size=[25, 25],
        episode_length=100,
        starting_agent_coin=10,
        multi_action_mode_agents=False,
        multi_action_mode_planner=True,
        flatten_observations=True,
        flatten_masks=True,
    )


def work(batch):
    mask = batch.obs["action_mask"]
    return (mask * generator.random(mask.shape)).argmax(axis=1)


def tax(batch):
    # Rates can be set only when a tax period begins. Until then the one legal action is 0.
    mask = batch.obs["action_mask"].reshape(len(batch), 7, 22)
    return mask[:, :, 1].astype(int) * rates[batch.ids, None]


roles = {"workers": ["0", "1", "2", "3"], "planner": ["p"]}
with stepwell.MultiAgentPool(make_economy, args.worlds, roles=roles, seed=args.seed) as pool:
    workers, planner = pool.seat("workers"), pool.seat("planner")
    # Ask on every seat before waiting on any: a world needs them all.
    workers.async_reset()
    planner.async_reset()
    of_workers, of_planner = workers.recv(), planner.recv()
    for _ in range(100 * args.episodes):
        workers.send(work(of_workers), of_workers.ids)
        planner.send(tax(of_planner), of_planner.ids)
        of_workers, of_planner = workers.recv(), planner.recv()
        for world in of_planner.ids[of_planner.done]:
            utility = of_workers.episode_returns.reshape(-1, 4)[world].mean()
            print(
                f"world {world}, tax {(rates[world] - 1) / 20:4.0%}: workers' mean return "
                f"{utility:6.2f}, planner's return {of_planner.episode_returns[world]:6.2f}"
            )
