"""Races a compiled engine against its peers."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import chdir, closing, contextmanager
from tempfile import TemporaryDirectory

import envpool

from stepwell._bench.contenders import pool_contender, random_actions
from stepwell._bench.race import Contender, Lap, Rate, lap_of, race
from stepwell._system import machine

ROUNDS = 15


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


def rates_of(
    task: str, num_envs: int, others: Mapping[str, Contender], *, seconds: float
) -> dict[str, Rate]:
    """For stepwell in lockstep and in async use, each setting of EnvPool's, and `others`."""
    env_id, half = f"stepwell/{task}", num_envs // 2
    contenders = {
        "lockstep": pool_contender(env_id, num_envs),
        "async": pool_contender(env_id, num_envs, half),
        **others,
    }
    # CartPole's step is so short that a second thread can cost EnvPool time.
    for threads in {
        machine.usable_cores(),
        1 if task.startswith("CartPole") else machine.usable_cores(),
    }:
        for size in (num_envs, half):
            contenders[f"EnvPool {threads} {size}"] = envpool_contender(
                task, num_envs, size, threads
            )
    # MuJoCo logs its warnings to the working directory, and EnvPool's spaces warn of their dtype.
    with TemporaryDirectory() as folder, chdir(folder), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*precision lowered")
        rates = race(contenders, rounds=ROUNDS, seconds=seconds)
    envpools = [rate for name, rate in rates.items() if name.startswith("EnvPool")]
    return rates | {"EnvPool": max(envpools, key=lambda rate: rate.median)}
