"""The AI Economist's wood-and-stone economy, which needs that package."""

ROLES = {"workers": ["0", "1", "2", "3"], "planner": ["p"]}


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
