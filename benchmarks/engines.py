"""The MuJoCo and Atari engines, beside EnvPool's and ALE's vector env."""

from functools import partial

from ale_py.vector_env import AtariVectorEnv

from benchmarks.peers import best_of_each, ratio, spell
from benchmarks.tables import table
from stepwell._bench.contenders import vector_contender

# The number of envs, and the goal against EnvPool.
WORKLOADS = {"HalfCheetah": (32, 1.35), "Ant": (32, 1.2), "Humanoid": (32, 1.15), "Pong": (16, 1.1)}


def measure(name: str) -> list[str]:
    count, goal = WORKLOADS[name]
    make = partial(AtariVectorEnv, "pong", count, reward_clipping=False)
    others = {"ALE": vector_contender(make)} if name == "Pong" else {}
    results = best_of_each(f"{name}-v5", count, others, rounds=21, seconds=0.25)
    return [
        f"{name} x {count}",
        *(
            spell(*results[peer]) if peer in results else ""
            for peer in ("stepwell", "EnvPool", "ALE")
        ),
        ratio(results, "EnvPool", goal),
    ]


def report() -> str:
    header = ["Workload", "stepwell", "EnvPool", "ALE's vector env", "÷ EnvPool"]
    return table(header, map(measure, WORKLOADS))
