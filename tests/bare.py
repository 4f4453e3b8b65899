"""A program that needs the core dependencies alone, and no command on the PATH.

It checks that a pool and `parallel_map` can end what is stuck in such a slim container.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stepwell

WINDOWS = sys.platform == "win32"


def hold_the_gil(file):
    sleep = [sys.executable, "-S", "-c", "import time; time.sleep(1000)"]
    Path(f"{file}.new").write_text(f"{os.getpid()} {subprocess.Popen(sleep).pid}")
    os.rename(f"{file}.new", file)
    while True:
        ctypes.PyDLL("kernel32").Sleep(10**6) if WINDOWS else ctypes.PyDLL(None).sleep(1000)


def runs(pid):
    try:
        if WINDOWS:
            import _winapi

            process = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, int(pid))
            return _winapi.WaitForSingleObject(process, 0) == _winapi.WAIT_TIMEOUT
        if sys.platform != "linux":
            os.kill(int(pid), 0)
            return True
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_ended(file):
    wait_until(lambda: not any(map(runs, file.read_text().split())))


def time_an_item_out(file):
    while not file.exists():  # On a slow machine the time is up before the item has begun.
        stepwell.parallel_map(abs, [0])
        try:
            stepwell.parallel_map(hold_the_gil, [file], timeout=0.3)
        except TimeoutError:
            continue
        raise AssertionError("the item has returned")
    assert_ended(file)


def terminate_a_caller(file):
    with subprocess.Popen([sys.executable, __file__, file]) as caller:
        wait_until(file.exists)
        caller.terminate()
    assert_ended(file)


def time_an_env_out(file):
    with stepwell.Pool("CartPole-v1", 1, step_timeout=0.3) as pool:
        pool.reset()
        pool.call(lambda env: setattr(env.unwrapped, "step", lambda action: hold_the_gil(file)))
        try:
            pool.step([0])
        except stepwell.EnvTimeout:
            if file.exists():
                assert_ended(file)
        else:
            raise AssertionError("the step has returned")


if __name__ == "__main__":
    stepwell.parallel_map(hold_the_gil, sys.argv[1:])  # As the caller that is terminated.
    with tempfile.TemporaryDirectory() as folder:
        for trial in (terminate_a_caller, time_an_item_out, time_an_env_out):
            trial(Path(folder, trial.__name__))
    print("nothing is left")
