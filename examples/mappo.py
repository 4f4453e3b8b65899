"""MAPPO on MPE's simple_spread: each agent acts on what it sees, and the critic sees the world.

Needs torch and mpe2. Fails if the mean return never reaches `--target`.
"""

import argparse

import torch
from mpe2 import simple_spread_v4
from torch import nn
from torch.distributions import Categorical

import stepwell

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", type=float, default=-17, help="random moves get about -21")
parser.add_argument("--max-updates", type=int, default=150)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

WORLDS, STEPS, GAMMA, LAMBDA, CLIP, EPOCHS = 32, 25, 0.9, 0.8, 0.2, 12
torch.manual_seed(args.seed)
torch.set_num_threads(1)


def network(inputs, outputs):
    layers = nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    layers[-1].weight.data *= 0.1
    return nn.Sequential(*layers)


@torch.no_grad()
def policy(batch):
    choice = Categorical(logits=actor(torch.from_numpy(batch.obs)))
    actions = choice.sample()
    return stepwell.Decision(actions, {"log_prob": choice.log_prob(actions)})


def update(rollout):
    obs, actions, state, next_state, rewards, terminated, truncated, old_log_prob = map(
        torch.from_numpy,
        (
            rollout.obs, rollout.actions, rollout.state, rollout.next_state, rollout.rewards,
            rollout.terminated, rollout.truncated, rollout.extras["log_prob"],
        ),
    )  # fmt: skip
    with torch.no_grad():
        # `next_state` is the true successor, so the time limit is bootstrapped like any step.
        values, next_values = critic(state)[..., 0], critic(next_state)[..., 0]
        advantages = rewards.float() * (1 - GAMMA) + GAMMA * next_values * ~terminated - values
        for t in reversed(range(STEPS - 1)):
            advantages[t] += GAMMA * LAMBDA * advantages[t + 1] * ~(terminated | truncated)[t]
        targets = values + advantages
        advantages = (advantages - advantages.mean()) / advantages.std()
    for _ in range(EPOCHS):
        ratio = (Categorical(logits=actor(obs)).log_prob(actions) - old_log_prob).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        optimizer.zero_grad()
        ((critic(state)[..., 0] - targets).square() - gain).mean().backward()
        optimizer.step()


with stepwell.MultiAgentPool(
    simple_spread_v4.parallel_env, WORLDS, state=True, env_kwargs={"N": 2}, seed=args.seed
) as pool:
    seat = pool.seat("agent_0")  # The agents have equal spaces, so they share a role and an actor.
    actor = network(seat.observation_space.shape[0], seat.action_space.n)
    critic = network(seat.reset().state.shape[1], 1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 2e-3)
    returns = []
    for number, rollout in enumerate(stepwell.rollouts(seat, policy, steps=STEPS), 1):
        returns.append(rollout.episode_returns[rollout.terminated | rollout.truncated].mean())
        score = sum(returns[-4:]) / len(returns[-4:])
        print(f"after {number * WORLDS * STEPS} steps: mean return {score:.1f}", flush=True)
        if score >= args.target:
            break
        if number == args.max_updates:
            raise SystemExit(f"{args.target} was not reached in {number} updates")
        update(rollout)
