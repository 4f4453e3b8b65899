"""The compiled CartPole, beside EnvPool's and Gymnasium's NumPy version."""

from functools import partial

import gymnasium

from benchmarks.peers import rates_of, ratio
from benchmarks.tables import table
from stepwell._bench.contenders import vector_contender

COUNTS = (8, 64, 1024, 8192)
HEADER = ["Workload", "stepwell", "EnvPool", "Gymnasium's NumPy", "÷ EnvPool", "÷ Gymnasium"]


def measure(count: int) -> list[object]:
    make = partial(gymnasium.make_vec, "CartPole-v1", count, "vector_entry_point")
    rates = rates_of("CartPole-v1", count, {"NumPy": vector_contender(make)}, seconds=0.05)
    ours, peers = rates["lockstep"], (rates["EnvPool"], rates["NumPy"])
    return [f"CartPole x {count:,}", ours, *peers, *(ratio(ours, peer) for peer in peers)]


def report() -> str:
    return table(HEADER, map(measure, COUNTS))
