"""The compiled CartPole, beside EnvPool's and Gymnasium's NumPy version."""

from functools import partial

import gymnasium

from benchmarks.peers import best_of_each, ratio, spell
from benchmarks.tables import table
from stepwell._bench.contenders import vector_contender

# By the number of envs: the goals against EnvPool and against Gymnasium.
GOALS = {8: (1, None), 64: (2.5, None), 1024: (15, 2), 8192: (30, 1.5)}


def measure(count: int) -> list[str]:
    make = partial(gymnasium.make_vec, "CartPole-v1", count, "vector_entry_point")
    others = {"Gymnasium": vector_contender(make)}
    results = best_of_each("CartPole-v1", count, others, rounds=21, seconds=0.1)
    return [
        f"CartPole x {count:,}",
        *(spell(*results[name]) for name in ("stepwell", "EnvPool", "Gymnasium")),
        *map(partial(ratio, results), ("EnvPool", "Gymnasium"), GOALS[count]),
    ]


def report() -> str:
    header = ["Workload", "stepwell", "EnvPool", "Gymnasium's NumPy", "÷ EnvPool", "÷ Gymnasium"]
    return table(header, map(measure, GOALS))
