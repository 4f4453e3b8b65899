"""This checkout beside another commit, in turns: `python -m benchmarks.against COMMIT`.

The other commit runs from its sources, and so on its Python twins.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.tables import DOCS, table
from stepwell._bench.race import Lap, race

# Answers each number of seconds with a rate. It uses only what every release has.
PROGRAM = """
import itertools, sys, time, gymnasium, numpy, stepwell

env, count, collects = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "collect"
with stepwell.Pool(env, count, seed=0) as pool:
    space = gymnasium.vector.utils.batch_space(pool.action_space, count)
    actions = itertools.cycle([space.sample() for _ in range(251)])
    policy = lambda batch: next(actions)[: len(batch)]
    print("started", flush=True)
    for seconds in sys.stdin:
        pool.reset()
        steps, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < float(seconds):
            if collects:
                steps += sum(map(len, stepwell.collect(pool, policy, episodes=2000)))
            else:
                steps += len(pool.step(next(actions)))
        print(steps / elapsed, flush=True)
"""
WORKLOADS = [("CartPole-v1", 8), ("CartPole-v1", 64), ("HalfCheetah-v5", 32)]


@contextmanager
def contender(env: str, count: int, use: str, **variables: str) -> Iterator[Lap]:
    command, pipe = [sys.executable, "-c", PROGRAM, env, str(count), use], subprocess.PIPE
    environment = os.environ | variables
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as program:
        assert program.stdout.readline() == "started\n"

        def lap(seconds: float) -> float:
            print(seconds, file=program.stdin, flush=True)
            return float(program.stdout.readline())

        yield lap


def measure(env: str, count: int, sources: str) -> list[str]:
    contenders = {
        "other": contender(env, count, "step", PYTHONPATH=sources),
        "native": contender(env, count, "step"),
        "twin": contender(env, count, "step", STEPWELL_PURE_PYTHON="1"),
    }
    if count == 64:
        contenders["collect"] = contender(env, count, "collect")
    rates = race(contenders, rounds=15, seconds=0.15)
    other = rates.pop("other")
    ratios = [f"{rate.ratio_to(other):.2f}" for rate in rates.values()]
    return [f"{env} x {count}", str(other), *ratios, ""][:5]


def report(commit: str) -> str:
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=DOCS.parent)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        rows = [measure(*workload, f"{folder}/src") for workload in WORKLOADS]
    return table(["Workload", f"`step` at {commit}", "`step`", "Its twin", "`collect`"], rows)


if __name__ == "__main__":
    print(report(sys.argv[1]))
