"""The MuJoCo and Atari engines, beside EnvPool's and ALE's vector env."""

import warnings
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version

from ale_py.vector_env import AtariVectorEnv

from benchmarks.peers import rates_of, ratio
from benchmarks.tables import table
from stepwell._bench.contenders import vector_contender
from stepwell._engines.mujoco.tasks import TASKS
from stepwell.compat import envpool

WORKLOADS = [("HalfCheetah-v5", 8), *((task, 32) for task in TASKS), ("Pong-v5", 16)]
HEADER = ["Workload", "stepwell", "EnvPool", "ALE's vector env", "÷ EnvPool", "Async ÷ EnvPool"]
HEADER += ["Adapter ÷ stepwell"]


def measure(task: str, count: int) -> list[object]:
    warnings.filterwarnings("ignore", ".*seeds are fixed")
    makers = {"adapter": partial(envpool.make_gymnasium, task, num_envs=count)}
    if task == "Pong-v5":
        makers["ALE"] = partial(AtariVectorEnv, "pong", count, reward_clipping=False)
    contenders = {name: vector_contender(make) for name, make in makers.items()}
    rates = rates_of(task, count, contenders, seconds=0.1 if task in TASKS else 0.2)
    ours, theirs, ale = rates["lockstep"], rates["EnvPool"], rates.get("ALE")
    return [
        f"{task.removesuffix('-v5')} x {count}",
        ours,
        theirs,
        f"{ale} (stepwell ÷ it: {ratio(ours, ale)})" if ale else "",
        ratio(ours, theirs),
        ratio(rates["async"], theirs),
        ratio(rates["adapter"], ours),
    ]


def describe(rows: Sequence[Sequence[object]]) -> str:
    libraries = ("envpool", "mujoco", "ale-py", "gymnasium", "numba")
    versions = ", ".join(f"{name} {version(name)}" for name in libraries)
    return f"{table(HEADER, rows)}\n\nWith {versions}."


def report() -> str:
    return describe([measure(*workload) for workload in WORKLOADS])
