"""The policy in the workers, against independent processes and against the caller.

Ray needs an environment of its own: see `ray`.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from time import perf_counter

import gymnasium
import numpy as np

import stepwell
from benchmarks.tables import Figure, beside
from stepwell._bench.contenders import think
from stepwell._bench.race import lap_of, race
from stepwell._system import machine

CHEETAH, NUM_CHEETAHS, CHEETAH_STEPS = "HalfCheetah-v5", 32, 1000
WEIGHTS = [
    np.random.default_rng(0).normal(size=shape) / 8 for shape in [(17, 64), (64, 64), (64, 6)]
]
GENERATOR = np.random.default_rng(0)


def network(obs):
    for weights in WEIGHTS:
        obs = np.tanh(obs @ weights)
    return obs.astype(np.float32)


def by_network(batch):
    return network(batch.obs)


def slow_thinker(batch):
    think(200e-6 * len(batch))
    return GENERATOR.integers(0, 2, len(batch))


def timed(count_steps):
    """A lap of whole episodes, however long they take."""

    def lap(seconds):
        started = perf_counter()
        return count_steps() / (perf_counter() - started)

    return lap


@contextmanager
def evaluations(pool, policy, **arguments):
    with pool:
        yield timed(lambda: int(stepwell.evaluate(pool, policy, **arguments).lengths.sum()))


@contextmanager
def processes(play):
    """One per core, each of which calls `play` for a lap."""
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        children = [
            stack.enter_context(ProcessPoolExecutor(1, spawn))
            for _ in range(machine.usable_cores())
        ]
        yield timed(lambda: sum(f.result() for f in [child.submit(play) for child in children]))


@cache
def bare_cheetahs():
    return [gymnasium.make(CHEETAH) for _ in range(NUM_CHEETAHS // machine.usable_cores())]


def play_bare_cheetahs():
    envs = bare_cheetahs()
    obs = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    for _ in range(CHEETAH_STEPS):
        actions = network(np.stack(obs))
        obs = [env.step(action)[0] for env, action in zip(envs, actions, strict=True)]
    return CHEETAH_STEPS * len(envs)


def record_bare_cheetahs():
    """Also keep the transitions, which a learner needs. They stay in this process."""
    envs = bare_cheetahs()
    leading = CHEETAH_STEPS, len(envs)
    obs = np.empty((CHEETAH_STEPS + 1, len(envs), 17))
    actions, rewards = np.empty((*leading, 6), np.float32), np.empty(leading)
    terminated, truncated = np.empty((2, *leading), bool)
    obs[0] = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    for t in range(CHEETAH_STEPS):
        actions[t] = network(obs[t])
        results = [env.step(action) for env, action in zip(envs, actions[t], strict=True)]
        obs[t + 1], rewards[t], terminated[t], truncated[t], _ = zip(*results, strict=True)
    return rewards.size


def cheetahs_in_workers(steps=CHEETAH_STEPS, **options):
    pool = stepwell.Pool(CHEETAH, NUM_CHEETAHS, workers=machine.usable_cores(), **options)
    return evaluations(
        pool, by_network, episodes=NUM_CHEETAHS, seed=0, max_episode_steps=steps, in_workers=True
    )


@contextmanager
def cheetah_rollouts(steps=128, **options):
    with stepwell.Pool(CHEETAH, NUM_CHEETAHS, workers=machine.usable_cores(), **options) as pool:
        stream = stepwell.rollouts(pool, by_network, steps=steps, seed=0, in_workers=True)
        yield lambda seconds: lap_of(lambda: next(stream).rewards.size)(2 * seconds)


def compare(job, ours, peer, theirs, rounds=5):
    mine, other = race({"ours": ours, peer: theirs}, rounds=rounds).values()
    return beside(job, mine, peer, other)


def report() -> list[Figure]:
    def cartpoles(in_workers):
        pool = stepwell.Pool("CartPole-v1", 64)
        return evaluations(pool, slow_thinker, episodes=512, seed=0, in_workers=in_workers)

    return [
        compare(
            f"`evaluate`, HalfCheetah x {NUM_CHEETAHS}, a small NumPy network",
            cheetahs_in_workers(),
            "Independent processes",
            processes(play_bare_cheetahs),
        ),
        compare(
            f"`rollouts` of 128 steps, HalfCheetah x {NUM_CHEETAHS}, a small NumPy network",
            cheetah_rollouts(),
            "Independent processes",
            processes(record_bare_cheetahs),
        ),
        compare(
            "`evaluate`, CartPole x 64, a policy of 200 µs a row",
            cartpoles(True),
            "The policy in the caller",
            cartpoles(False),
        ),
    ]
