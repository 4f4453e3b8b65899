"""Watching real processes and files from a test."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil

from tests.support.system import WINDOWS, interrupt

ROOT = Path(__file__).parents[2]
_adopted = set()


def wait_until(condition, seconds=60.0):
    """For events that announce themselves in no other way, such as a file that appears."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"{condition} did not hold within {seconds} s"
        time.sleep(0.005)


def adopt(pid):
    """Count among this process's children one that another has started for it."""
    _adopted.add(process := psutil.Process(pid))
    return process


def children():
    _adopted.difference_update([each for each in _adopted.copy() if not is_running(each)])
    return _adopted | _descendants()


def _descendants():
    if sys.platform == "linux":
        try:  # Far quicker than psutil, which reads every process of the machine.
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return set()
    return {each for each in psutil.Process().children(recursive=True) if not _is_tracker(each)}


def _is_tracker(process):
    """multiprocessing starts one resource tracker, which stays for the whole program."""
    try:
        return "resource_tracker" in " ".join(process.cmdline())
    except (psutil.Error, OSError):
        return False


def is_running(process):
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_ended(processes, seconds=5.0):
    """Takes pids or psutil processes. Survivors are killed, so that they spoil no later test."""
    processes = list(processes)
    with contextlib.suppress(AssertionError):
        wait_until(lambda: not any(map(is_running, processes)), seconds)
    survivors = [psutil.Process(getattr(p, "pid", p)) for p in processes if is_running(p)]
    commands = [survivor.cmdline() for survivor in survivors]
    for survivor in survivors:
        survivor.kill()
    assert not survivors, f"left behind: {commands}"


def job_of(pid):
    """A process and all its descendants."""
    return [first := psutil.Process(pid), *first.children(recursive=True)]


@contextlib.contextmanager
def suspended(pid):
    """What a scheduler does to a job."""
    job = job_of(pid)
    for process in job:
        process.suspend()
    try:
        yield
    finally:
        for process in reversed(job):
            process.resume()


def press_ctrl_c(pid):
    """As at the terminal of a `started_script`. A Windows console tells all its processes."""
    if not WINDOWS:
        os.killpg(pid, signal.SIGINT)
        return
    for process in reversed(job_of(pid)):
        with contextlib.suppress(OSError):
            interrupt(process.pid)


def signal_once_asleep(go):
    """As a signal that came just before the main thread fell asleep: noted, but waking nobody.

    It comes once the file `go` exists. Returns the pid.
    """

    def work_done():
        if sys.platform == "linux":
            return time.clock_gettime(time.pthread_getcpuclockid(threading.main_thread().ident))
        return psutil.Process().threads()[0]

    def has_slept():
        before = work_done()
        time.sleep(0.05)
        return work_done() == before

    def send():
        wait_until(lambda: go.exists() and has_slept())
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR2)

    threading.Thread(target=send, daemon=True).start()
    return os.getpid()


@contextlib.contextmanager
def started_script(folder, source, *args, **options):
    """Start `source` as a user's script, in a process group of its own."""
    path = folder / "script.py"
    path.write_text(textwrap.dedent(source), encoding="utf-8")
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    with subprocess.Popen(
        [sys.executable, str(path), *map(str, args)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **options.pop("env", {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def run_script(folder, source, *args, timeout=240, **options):
    with started_script(folder, source, *args, **options) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
