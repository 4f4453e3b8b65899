"""Which faults each pool survives, and how soon stepwell reports and replaces a dead worker."""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil

import stepwell
from benchmarks.tables import table
from benchmarks.thirty_faults import ENDS_BY_SIGKILL, NEEDS_IDS, NO_ERROR, SCENARIOS, Env, kill_self

WATCHDOG_SECONDS = 20
POOLS = "Stepwell", "AsyncVectorEnv"


def play(pool: str, name: str) -> str:
    if pool != "Stepwell" and name in NEEDS_IDS:
        return "n/a"
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-m", "benchmarks.thirty_faults", pool, name]
        program = psutil.Popen(command, stdout=output, stderr=subprocess.DEVNULL, process_group=0)
        try:
            code = program.wait(WATCHDOG_SECONDS)
        except psutil.TimeoutExpired:
            for process in [*program.children(recursive=True), program]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            program.wait()
            return "hangs"
        output.seek(0)
        workers = [int(word) for word in output.readline().split()]
    deadline = time.monotonic() + 5
    while (left := [pid for pid in workers if is_running(pid)]) and time.monotonic() < deadline:
        time.sleep(0.02)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    if code == NO_ERROR:
        return "lets it through"
    if code != (-signal.SIGKILL if name in ENDS_BY_SIGKILL else 0):
        return "fails"
    return "leaves workers" if left else "passes"


def is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def recovery_times() -> str:
    reported, replaced = [], []
    with stepwell.Pool(partial(Env, kill_self), 2) as pool:
        pool.reset()
        for _ in range(20):
            started = time.perf_counter()
            with suppress(stepwell.WorkerDied):
                pool.step([0, 1])
            reported.append(time.perf_counter() - started)
            pool.reset()
            replaced.append(time.perf_counter() - started)
    rows = [
        [name, f"{statistics.median(times) * 1e3:.0f} ms", f"{max(times) * 1e3:.0f} ms"]
        for name, times in (("reported", reported), ("replaced and reset", replaced))
    ]
    return table(["A dead worker is", "Median of 20", "Slowest"], rows)


def report() -> str:
    times = recovery_times()
    with ThreadPoolExecutor(3) as threads:  # Most of the time goes on waiting for a watchdog.
        columns = [list(threads.map(partial(play, pool), SCENARIOS)) for pool in POOLS]
    totals = [f"**{c.count('passes')} of {len(c) - c.count('n/a')}**" for c in columns]
    rows = [*zip(SCENARIOS, *columns, strict=True), ["**Passed**", *totals]]
    return f"{table(['Fault', 'stepwell', 'Gymnasium AsyncVectorEnv'], rows)}\n\n{times}"
