"""TorchRL's PPO on CartPole, with stepwell's Gymnasium adapter inside `GymWrapper`.

Trains until the last 20 episodes reach `--target` on average, and fails if they never do.
"""

import argparse
from collections import deque
from statistics import mean

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, RewardSum
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from stepwell.compat.gymnasium import make_vec

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", type=float, default=150)
parser.add_argument("--max-steps", type=int, default=204_800)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.set_num_threads(1)  # The networks are small, and the envs need the other cores.
torch.manual_seed(args.seed)

# TorchRL resets the envs that have ended by itself, so autoreset is off.
env = GymWrapper(make_vec("CartPole-v1", 16, autoreset_mode="Disabled"))
env = env.append_transform(RewardSum())
env.set_seed(args.seed)

actor = ProbabilisticActor(
    TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"]),
    in_keys=["logits"],
    spec=env.action_spec,
    distribution_class=OneHotCategorical,
    return_log_prob=True,
)
critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]), in_keys=["observation"])
add_advantages = GAE(gamma=0.98, lmbda=0.8, value_network=critic, average_gae=True)
ppo_loss = ClipPPOLoss(actor, critic, entropy_bonus=False)
optimizer = torch.optim.Adam(ppo_loss.parameters(), 1e-3)

collector = Collector(env, actor, frames_per_batch=512, total_frames=args.max_steps)
recent_returns, steps, reached = deque(maxlen=20), 0, False
for rollout in collector:
    with torch.no_grad():
        add_advantages(rollout)
    for _ in range(10):
        losses = ppo_loss(rollout.reshape(-1))
        optimizer.zero_grad()
        (losses["loss_objective"] + losses["loss_critic"]).backward()
        optimizer.step()
    collector.update_policy_weights_()

    steps += rollout.numel()
    recent_returns.extend(rollout["next", "episode_reward"][rollout["next", "done"]].tolist())
    if len(recent_returns) == recent_returns.maxlen:
        print(f"steps {steps}: mean return {mean(recent_returns):.1f}")
        if reached := mean(recent_returns) >= args.target:
            break

collector.shutdown()
if not reached:
    raise SystemExit(f"{args.target} was not reached in {steps} steps")
