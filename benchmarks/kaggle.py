"""Collector threads on Halite and Football, against independent processes with no stepwell."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial

from benchmarks.collector_block import ACTIONS, OPPONENTS, make_trainer
from benchmarks.in_workers import compare, processes, timed
from benchmarks.tables import Figure
from stepwell.compat.gym import Env

# Halite's step gets slower as ships are built, so every lap plays the same game.
CONFIGURATIONS = {
    "halite": {"episodeSteps": 51, "randomSeed": 1},
    "football": {"episodeSteps": 121},
}


def play(env, game):
    env.reset()
    steps = 1
    while not env.step(ACTIONS[game])[2]:
        steps += 1
    return steps


@cache
def plain_trainer(game):
    return make_trainer(game, **CONFIGURATIONS[game])


def play_plain(game):
    return play(plain_trainer(game), game)


def settings(game):
    return {"opponents": OPPONENTS[game], "configuration": CONFIGURATIONS[game]}


@contextmanager
def collector_threads(game):
    make_env = partial(Env, f"kaggle/{game}", env_kwargs=settings(game))
    with make_env() as first, make_env() as second, ThreadPoolExecutor(2) as threads:
        yield timed(lambda: sum(threads.map(play, [first, second], [game] * 2)))


def report() -> list[Figure]:
    return [
        compare(
            f"{game.title()}, two collector threads",
            collector_threads(game),
            "Independent processes",
            processes(partial(play_plain, game)),
            rounds=3,
        )
        for game in OPPONENTS
    ]
