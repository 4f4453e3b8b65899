"""Collector threads on Halite and Football, against independent processes with no stepwell."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from time import perf_counter

import stepwell
from benchmarks.collector_block import ACTIONS, OPPONENTS, make_trainer
from benchmarks.tables import table
from stepwell._bench.race import race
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


def timed(count_steps):
    """A lap of whole episodes, however long they take."""

    def lap(seconds):
        started = perf_counter()
        return count_steps() / (perf_counter() - started)

    return lap


def settings(game):
    return {"opponents": OPPONENTS[game], "configuration": CONFIGURATIONS[game]}


@contextmanager
def processes(game, count):
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        children = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(count)]

        def count_steps():
            futures = [child.submit(play_plain, game) for child in children]
            return sum(future.result() for future in futures)

        yield timed(count_steps)


@contextmanager
def collector_threads(game):
    make_env = partial(Env, f"kaggle/{game}", env_kwargs=settings(game))
    with make_env() as first, make_env() as second, ThreadPoolExecutor(2) as threads:
        yield timed(lambda: sum(threads.map(play, [first, second], [game] * 2)))


@contextmanager
def one_collect_call(game):
    def policy(batch):
        return [ACTIONS[game]] * len(batch)

    with stepwell.Pool(f"kaggle/{game}", 2, workers=2, env_kwargs=settings(game)) as pool:
        yield timed(lambda: sum(map(len, stepwell.collect(pool, policy, episodes=2))))


def report() -> str:
    rows = []
    for game in OPPONENTS:
        contenders = {
            "One thread, no stepwell": processes(game, 1),
            "Two processes, no stepwell": processes(game, 2),
            "Two collector threads": collector_threads(game),
            "`collect` on two envs": one_collect_call(game),
        }
        rates = race(contenders, rounds=3)
        one, two = (rate.median for rate in list(rates.values())[:2])
        for name, rate in rates.items():
            goal = "90%" if name == "Two collector threads" else ""
            ratios = f"{rate.median / one:.2f}", f"{rate.median / two:.0%}"
            rows.append([game.title(), name, rate, *ratios, goal])
    return table(["Game", "Run as", "Steps/s", "To one thread", "To two processes", "Goal"], rows)
