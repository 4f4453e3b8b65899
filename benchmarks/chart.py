"""`python -m benchmarks.chart` draws the README's chart from the tables in docs/performance.md."""

import re

import matplotlib.pyplot as plt

from benchmarks.tables import DOCS, published_row
from stepwell._bench.race import abbreviate

GYMNASIUM = {"Gym Sync": "SyncVectorEnv", "Gym Async": "AsyncVectorEnv"}
OURS = "Lockstep", "Async use", "stepwell"
# A title, the suite and row that hold the figures, and the peers' names by column.
PANELS = [
    ("Python CartPole x 64", "pool", "CartPole x 64", GYMNASIUM),
    ("Python HalfCheetah x 32", "pool", "HalfCheetah x 32", GYMNASIUM),
    ("Python Pong x 16", "pool", "Pong, wrapped x 16", GYMNASIUM),
    (
        "Compiled CartPole x 1,024",
        "engines",
        "CartPole x 1,024",
        {"EnvPool": "EnvPool", "Its own vector env": "Gymnasium, NumPy"},
    ),
    ("Compiled HalfCheetah x 32", "engines", "HalfCheetah x 32", {"EnvPool": "EnvPool"}),
    (
        "Compiled Pong x 16",
        "engines",
        "Pong x 16",
        {"EnvPool": "EnvPool", "Its own vector env": "ALE's vector env"},
    ),
]


def rate(cell: str) -> float:
    found = re.match(r"([\d.]+)([kM]?)", cell)
    return float(found[1]) * {"": 1, "k": 1e3, "M": 1e6}[found[2]] if found else 0.0


def main() -> None:
    figure, grid = plt.subplots(2, 3, figsize=(11, 3.4), layout="constrained")
    for axes, (title, suite, workload, peers) in zip(grid.flat, PANELS, strict=True):
        row = published_row(suite, workload)
        rates = {"stepwell": max(rate(row.get(column, "")) for column in OURS)}
        rates |= {name: rate(row[column]) for column, name in peers.items()}
        bars = axes.barh(list(rates), list(rates.values()), color=["#1c6fb5", "#b4b9bf", "#b4b9bf"])
        axes.bar_label(bars, [abbreviate(value) for value in rates.values()], padding=3)
        axes.set(xticks=[], xlim=(0, max(rates.values()) * 1.25), ylim=(2.6, -0.6))
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.suptitle("Steps per second on two cores")
    figure.savefig(DOCS / "speed.png", dpi=130)


if __name__ == "__main__":
    main()
