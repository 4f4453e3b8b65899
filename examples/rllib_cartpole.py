"""RLlib's PPO learns CartPole, with its envs in a stepwell pool."""

import argparse

import ray
from ray.rllib.algorithms.ppo import PPOConfig
from ray.tune import register_env

from stepwell.compat.gymnasium import make_vec

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--goal", type=float, default=150, help="the mean return at which to stop")
parser.add_argument("--iterations", type=int, default=40, help="at most")
parser.add_argument("--num-envs", type=int, default=16)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

ray.init()
# With "vector_entry_point" below, RLlib asks this function for all of a runner's envs at once.
register_env("pooled-cartpole", lambda config: make_vec("CartPole-v1", config["num_envs"]))

algorithm = (
    PPOConfig()
    .environment("pooled-cartpole")
    .env_runners(
        num_env_runners=0,
        num_envs_per_env_runner=args.num_envs,
        gym_env_vectorize_mode="vector_entry_point",
    )
    .training(
        lr=1e-3,
        lambda_=0.95,
        train_batch_size_per_learner=2048,
        minibatch_size=256,
        num_epochs=6,
        vf_loss_coeff=0.01,
    )
    .rl_module(model_config={"fcnet_hiddens": [64, 64], "vf_share_layers": False})
    .reporting(metrics_num_episodes_for_smoothing=20)
    .debugging(seed=args.seed)
    .build_algo()
)
for _ in range(args.iterations):
    runners = algorithm.train()["env_runners"]
    steps, mean = runners["num_env_steps_sampled_lifetime"], runners["episode_return_mean"]
    print(f"{steps:,.0f} steps: mean return {mean:.1f}")
    if mean >= args.goal:
        break
algorithm.stop()
