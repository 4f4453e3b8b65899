"""Collector threads on Kaggle's Halite or Football: one thread per env, new threads each round.

Without stepwell this program waits on its queue for ever. One line, marked below, cures that.

    python examples/collector_threads.py halite --out replays
"""

import argparse
import queue
import threading
from pathlib import Path

import numpy as np

from stepwell.compat.gym import Env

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


class Game:
    """A Kaggle game in the manner of old Gym, with no spaces."""

    def __init__(self, name, env_id):
        from kaggle_environments import make

        self.env_id = env_id
        self.game = make(name, {"episodeSteps": args.steps + 1})
        self.trainer = self.game.train([None, *OPPONENTS[name]])

    def reset(self):
        return self.trainer.reset()

    def step(self, action):
        return self.trainer.step(action)

    def replay(self):
        return self.game.render(mode="json")

    def close(self):
        pass


class Policy:
    """A small recurrent network with random weights, which all threads share."""

    def __init__(self):
        self.weights = np.random.default_rng(0).normal(size=(HIDDEN, HIDDEN + 3))

    def __call__(self, obs, state):
        if args.game == "football":
            state = np.tanh(self.weights @ [*state, *obs["players_raw"][0]["ball"]])
            return [int(state.argmax())], state
        halite, _, ships = obs["players"][obs["player"]]
        state = np.tanh(self.weights @ [*state, obs["step"] / 400, halite / 5000, len(ships)])
        return dict.fromkeys(ships, MOVES[state[: len(MOVES)].argmax()]), state


def collector(env, policy, round_number, results):
    episodes = []
    for number in range(args.episodes):
        obs, state, done, transitions = env.reset(), np.zeros(HIDDEN), False, []
        while not done:
            action, state = policy(obs, state)
            next_obs, reward, done, _ = env.step(action)
            transitions.append((obs, action, reward))
            obs = next_obs
        name = f"round{round_number}-env{env.env_id}-episode{number}"
        print(f"{name}: {len(transitions)} steps\n", end="")
        (args.out / f"{name}.json").write_text(env.replay(), encoding="utf-8")
        episodes.append(transitions)
    results.put(episodes)


args.out.mkdir(parents=True, exist_ok=True)
policy, results = Policy(), queue.Queue()
# The one line. It was: envs = [Game(args.game, i) for i in range(args.envs)]
envs = [Env(lambda i=i: Game(args.game, i)) for i in range(args.envs)]

for round_number in range(args.rounds):
    for env in envs:
        threading.Thread(target=collector, args=(env, policy, round_number, results)).start()
    episodes = [episode for _ in envs for episode in results.get()]
    mean = np.mean([sum(reward for _, _, reward in episode) for episode in episodes])
    print(f"round {round_number}: {len(episodes)} episodes, mean return {mean:.1f}")

for env in envs:
    env.close()
