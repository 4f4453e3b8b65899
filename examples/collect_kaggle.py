"""The job of collector_threads.py as one `collect` call a round: no threads, no queue.

python examples/collect_kaggle.py halite --out replays
"""

import argparse
from pathlib import Path

import gymnasium
import numpy as np

import stepwell

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("game", choices=["halite", "football"])
parser.add_argument("--envs", type=int, default=2)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--episodes", type=int, default=2, help="for each env in each round")
parser.add_argument("--steps", type=int, default=100, help="the most that an episode has")
parser.add_argument("--out", type=Path, default=Path("replays"))
args = parser.parse_args()

OPPONENTS = {"halite": ["random"] * 3, "football": ["do_nothing"]}
MOVES = ["NORTH", "SOUTH", "EAST", "WEST"]
HIDDEN = 16


class SaveReplays(gymnasium.Wrapper):
    """Runs in the worker, and names each replay after its episode's seed."""

    def reset(self, *, seed=None, options=None):
        self.path = args.out / f"seed{seed}.json"
        return self.env.reset(seed=seed, options=options)

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            self.path.write_text(self.unwrapped.render(mode="json"), encoding="utf-8")
        return obs, reward, terminated, truncated, info


class Policy:
    """A small recurrent network with random weights, and one state for each env."""

    def __init__(self):
        self.weights = np.random.default_rng(0).normal(size=(HIDDEN, HIDDEN + 3))
        self.states = np.zeros((args.envs, HIDDEN))

    def __call__(self, batch):
        self.states[batch.ids[batch.first]] = 0
        inputs = np.hstack([self.states[batch.ids], [self.features(obs) for obs in batch.obs]])
        self.states[batch.ids] = states = np.tanh(inputs @ self.weights.T)
        return [self.action(obs, state) for obs, state in zip(batch.obs, states, strict=True)]

    def features(self, obs):
        if args.game == "football":
            return obs["players_raw"][0]["ball"]
        halite, _, ships = obs["players"][obs["player"]]
        return [obs["step"] / 400, halite / 5000, len(ships)]

    def action(self, obs, state):
        if args.game == "football":
            return [state.argmax()]
        _, _, ships = obs["players"][obs["player"]]
        return dict.fromkeys(ships, MOVES[state[: len(MOVES)].argmax()])


args.out.mkdir(parents=True, exist_ok=True)
policy = Policy()
settings = {"opponents": OPPONENTS[args.game], "configuration": {"episodeSteps": args.steps + 1}}

with stepwell.Pool(
    f"kaggle/{args.game}", args.envs, env_kwargs=settings, wrappers=[SaveReplays], seed=0
) as pool:
    for round_number in range(args.rounds):
        episodes = stepwell.collect(pool, policy, episodes=args.envs * args.episodes)
        mean = np.mean([episode.total_reward for episode in episodes])
        print(f"round {round_number}: {len(episodes)} episodes, mean return {mean:.1f}")
