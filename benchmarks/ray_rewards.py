"""Slow rewards as Ray tasks, on a cluster that declares four CPUs."""

from contextlib import contextmanager

from benchmarks.local_ray import local_cluster
from benchmarks.slow_rewards import (
    Team,
    in_a_pool,
    milliseconds,
    with_parallel_map,
    with_ray_remote,
)
from benchmarks.tables import table
from stepwell._bench.race import lap_of, race

STEPS = 4


@contextmanager
def in_an_env_runner(cpus):
    import ray
    from ray.rllib.algorithms.ppo import PPOConfig

    algorithm = (
        PPOConfig()
        .environment(Team, env_config={"rewards": with_parallel_map}, disable_env_checking=True)
        .env_runners(num_env_runners=1, num_cpus_per_env_runner=cpus)
        .build_algo()
    )

    def sample():
        (episodes,) = algorithm.env_runner_group.foreach_env_runner(
            lambda runner: runner.sample(num_timesteps=STEPS), local_env_runner=False
        )
        return sum(map(len, episodes))

    try:
        sample()
        assert "CPU" not in ray.available_resources()
        yield lap_of(sample)
    finally:
        algorithm.stop()


def report() -> str:
    # One after another: they need the same CPUs, and Ray ends task workers that stand idle.
    contenders = {
        "`ray.remote`, process backend": in_a_pool(with_ray_remote),
        "`ray.remote`, Ray backend": in_a_pool(with_ray_remote, backend="ray"),
        "`parallel_map`, in an RLlib runner that holds every CPU": in_an_env_runner(4),
    }
    with local_cluster(4):
        rates = {name: race({name: it}, seconds=0.8)[name] for name, it in contenders.items()}
    rows = [[name, milliseconds(rate), "under 300 ms"] for name, rate in rates.items()]
    return table(["Four rewards of 200 ms with", "Step", "Goal"], rows)
