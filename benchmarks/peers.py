"""Races a compiled engine against its peers, each at the best of several settings."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import chdir, closing, contextmanager
from tempfile import TemporaryDirectory

import envpool

from stepwell._bench.contenders import pool_contender, random_actions
from stepwell._bench.race import Contender, Lap, Rate, lap_of, race
from stepwell._platform import usable_cores


@contextmanager
def envpool_contender(task: str, num_envs: int, batch_size: int, threads: int) -> Iterator[Lap]:
    settings = {"num_envs": num_envs, "batch_size": batch_size, "num_threads": threads}
    with closing(envpool.make_gymnasium(task, **settings)) as envs:
        actions = random_actions(envs.action_space, batch_size)
        envs.async_reset()

        def receive_all() -> list:
            return [envs.recv()[-1]["env_id"] for _ in range(num_envs // batch_size)]

        def advance() -> int:
            ids = envs.recv()[-1]["env_id"]
            envs.send(next(actions), ids)
            return batch_size

        def lap(seconds: float) -> float:
            # As for the pool: nothing is in flight between laps, so no work is counted unpaid.
            for ids in idle:
                envs.send(next(actions), ids)
            rate = lap_of(advance)(seconds)
            idle[:] = receive_all()
            return rate

        idle = receive_all()
        yield lap


def best_of_each(
    task: str, num_envs: int, others: Mapping[str, Contender], *, rounds: int, seconds: float
) -> dict[str, tuple[str, Rate]]:
    """The best setting and its rate, for stepwell, EnvPool and each of `others`."""
    env_id, cores, half = f"stepwell/{task}", usable_cores(), num_envs // 2
    contenders = {
        "stepwell: lockstep": pool_contender(env_id, num_envs),
        "stepwell: async": pool_contender(env_id, num_envs, half),
        "EnvPool: lockstep": envpool_contender(task, num_envs, num_envs, cores),
        "EnvPool: async": envpool_contender(task, num_envs, half, cores),
        **others,
    }
    if task.startswith("CartPole"):  # Its step is so short that a second thread can cost time.
        contenders["EnvPool: lockstep, 1 thread"] = envpool_contender(task, num_envs, num_envs, 1)
        contenders["EnvPool: async, 1 thread"] = envpool_contender(task, num_envs, half, 1)
    # MuJoCo logs its warnings to the working directory, and EnvPool's spaces warn of their dtype.
    with TemporaryDirectory() as folder, chdir(folder), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*precision lowered")
        rates = race(contenders, rounds=rounds, seconds=seconds)
    slowest_first = sorted(rates.items(), key=lambda item: item[1].median)
    return {
        name.partition(": ")[0]: (name.partition(": ")[2], rate) for name, rate in slowest_first
    }


def spell(setting: str, rate: Rate) -> str:
    return f"{rate} ({setting})" if setting else str(rate)


def ratio(results: Mapping[str, tuple[str, Rate]], peer: str, goal: float | None) -> str:
    measured = results["stepwell"][1].median / results[peer][1].median
    return f"{measured:.2f}" + (f" (goal {goal:g})" if goal else "")
