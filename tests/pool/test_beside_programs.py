"""A worker behaves as a part of its caller's program and job."""

import asyncio
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tracemalloc
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest

import stepwell
from stepwell._sources.shared_data import SharingPickler
from stepwell._values.pickling import dump_by_value
from tests.support.envs import Counter, pid
from tests.support.marks import needs_signals, only_linux_path, windows_lacks
from tests.support.processes import assert_ended, run_script, signal_once_asleep
from tests.support.system import LINUX, kill


def deaths_of_children(env, number):
    """How a program and a fork of the env's end at that signal."""
    program = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(1000)"])
    fork = multiprocessing.get_context("fork").Process(target=signal.pause)
    fork.start()
    for child in (program, fork):
        os.kill(child.pid, number)
    fork.join()
    return [program.wait(), fork.exitcode]


@pytest.fixture
def handle():
    before = {}
    yield lambda number: before.setdefault(number, signal.signal(number, lambda *_: None))
    for number, handler in before.items():
        signal.signal(number, handler)


@needs_signals
def test_workers_outlive_the_signals_that_the_caller_handles_and_no_others(handle):
    handled = [signal.SIGUSR1, signal.SIGRTMIN + 3 if sys.platform == "linux" else signal.SIGHUP]
    for number in handled:
        handle(number)
    before = set(psutil.Process().children(recursive=True))

    def signal_the_job(number):
        for process in set(psutil.Process().children(recursive=True)) - before:
            if "resource_tracker" not in str(process.cmdline()):
                process.send_signal(number)

    with stepwell.Pool(Counter, 1) as pool:
        pool.reset()
        if LINUX:  # A handler that comes after the pool counts too.
            handle(signal.SIGTERM)
            handled.append(signal.SIGTERM)
        for t, number in enumerate(handled, 1):
            signal_the_job(number)
            assert pool.step([0]).obs.tolist() == [t]
            assert pool.call(deaths_of_children, number) == [[-number] * 2]
        (worker,) = pool.call(pid)
        signal_the_job(signal.SIGUSR2)
        assert_ended([worker])
        with pytest.raises(stepwell.WorkerDied, match="SIGUSR2"):
            pool.step([0])
        pool.async_reset()
        signal_the_job(signal.SIGUSR1)  # The successor is still starting.
        assert pool.recv().obs.tolist() == [0]


class Forever(Counter):
    async def step(self, action):
        await asyncio.Event().wait()


@pytest.mark.parametrize("env", [Counter, Forever], ids=["idle", "awaiting"])
@needs_signals
def test_a_signal_that_does_not_interrupt_a_workers_sleep_still_ends_it(env, tmp_path):
    with stepwell.Pool(env, 1) as pool:
        pool.reset()
        workers = pool.call(lambda env: signal_once_asleep(tmp_path / "go"))
        pool.send([0])
        (tmp_path / "go").touch()
        assert_ended(workers)


@pytest.mark.slow
@windows_lacks("the warden: a job object does its work")
def test_a_worker_ends_with_its_warden_and_is_replaced():
    with stepwell.Pool(Counter, 1) as pool:
        ((worker, warden),) = pool.call(lambda env: (os.getpid(), os.getppid()))
        kill(warden)
        with pytest.raises(stepwell.WorkerDied, match="SIGKILL"):
            pool.call(lambda env: signal.pause())
        assert_ended([worker])
        assert pool.reset().obs.tolist() == [0]


def test_what_multiprocessing_shares_by_name_works_and_outlives_the_pool(tmp_path):
    source = """
        import multiprocessing, stepwell
        from multiprocessing.managers import SyncManager
        from multiprocessing.shared_memory import SharedMemory
        from tests.support.envs import Counter
        from tests.support.system import WINDOWS

        def read(env, levels, name):
            levels["seen"] = True
            memory = SharedMemory(name)
            return levels["level"], memory.buf[0], env.length

        if __name__ == "__main__":
            way = multiprocessing.get_context("spawn" if WINDOWS else "fork")
            with way.Manager() as manager, SyncManager(authkey=b"own", ctx=way) as keyed:
                levels, length = manager.dict(level=3), keyed.Value("i", 5)
                with stepwell.Pool(lambda: Counter(length.value), 1) as pool:
                    memory = SharedMemory(create=True, size=1)
                    memory.buf[0] = 7
                    print(pool.call(read, levels, memory.name))
                again = SharedMemory(memory.name)
                print(levels["seen"], again.buf[0])
                memory.unlink()
    """
    result = run_script(tmp_path, source)
    assert (result.stdout, result.stderr) == ("[(3, 7, 5)]\nTrue 7\n", "")


def test_modules_that_were_loaded_by_file_path(tmp_path):
    (tmp_path / "far").mkdir()
    (tmp_path / "maze.py").write_text("raise ImportError('this is another maze')")
    (tmp_path / "far" / "file.py").write_text(
        "from tests.support.envs import Counter\nclass Maze(Counter): pass"
    )
    source = """
        import importlib.util, sys, stepwell

        def load(name):
            spec = importlib.util.spec_from_file_location(name, "far/file.py")
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module.Maze

        with stepwell.Pool([load("maze"), load("plugins.mazes.small")], workers=1) as pool:
            print(pool.call(lambda env: type(env).__module__))
    """
    result = run_script(tmp_path, source)
    assert (result.stdout, result.stderr) == ("['maze', 'plugins.mazes.small']\n", "")


def test_workers_share_a_hash_seed_unless_one_is_set(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    own = [{}, {"PYTHONHASHSEED": "5"}]
    with stepwell.Pool(Counter, 2, workers=2, worker_env=own.__getitem__) as pool:
        hashes = pool.call(lambda env: hash("level"))
    command = [sys.executable, "-S", "-c", "print(hash('level'))"]
    assert hashes == [
        int(subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": s})) for s in "05"
    ]


@windows_lacks("a way to delete the directory that a process is in")
def test_a_worker_is_replaced_after_its_directory_was_deleted(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.chdir(folder)
    with stepwell.Pool("CartPole-v1", 1) as pool:
        shutil.rmtree(folder)
        with pytest.raises(stepwell.WorkerDied):
            pool.call(lambda env: os._exit(1))
        assert pool.reset().first.all()


@only_linux_path("sets a worker's scheduling")
@pytest.mark.slow
def test_workers_weigh_as_their_caller_does_and_keep_off_its_terminal(tmp_path):
    source = """
        import os, sys, stepwell
        from tests.support.envs import Counter

        def standing(env=None):  # Linux shares the CPU out by session first.
            return os.getsid(0), os.nice(0), os.sched_getscheduler(0)

        def terminal(env=None):
            return open("/proc/self/stat").read().rpartition(")")[2].split()[4] != "0"

        os.open(sys.argv[1], os.O_RDWR)
        os.nice(1)
        with stepwell.Pool(Counter, 1) as pool:
            assert pool.call(standing) == [(*standing()[:2], os.SCHED_BATCH)]
            assert (terminal(), pool.call(terminal)) == (True, [False])
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        stepwell._system.machine.yield_to_the_caller()
        assert os.sched_getscheduler(0) == os.SCHED_IDLE
        os._exit(0)
    """
    ends = os.openpty()
    result = run_script(tmp_path, source, os.ttyname(ends[1]))
    for end in ends:
        os.close(end)
    assert (result.returncode, result.stderr) == (0, "")


def test_equal_factories_are_kept_once():
    def make(data):
        return Counter()

    data = bytes(4_000_000)
    factories = [partial(make, data)] * 16 + [partial(make, data) for _ in range(16)]
    tracemalloc.start()
    try:
        with stepwell.Pool(factories, workers=1):
            _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * len(data)


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_mapped_file_stays_mapped_if_it_is_read_only(tmp_path, mode):
    np.save(file := tmp_path / "data.npy", np.arange(24).reshape(4, 6))
    data = np.load(file, mode)
    parts = [data, data[::-2, 1:], np.asarray(data).T]
    ours = pickle.loads(blob := dump_by_value(parts, SharingPickler))
    for copy, part in zip(ours, parts, strict=True):
        np.testing.assert_array_equal(copy, part, strict=True)
        assert (type(copy), copy.flags.writeable) == (type(part), part.flags.writeable)
    assert np.shares_memory(ours[0], pickle.loads(blob)[1]) == (mode == "r")


def test_the_envs_of_a_worker_share_one_mapping(tmp_path):
    def make(data):
        env = Counter()
        env.data = data
        return env

    np.save(file := tmp_path / "data.npy", np.arange(5))
    with stepwell.Pool(make, 2, workers=1, env_kwargs={"data": np.load(file, "r")}) as pool:
        first, second = pool.call(lambda env: (env.data.ctypes.data, env.data.filename))
    assert first == second
    assert first[1] == str(file)


@pytest.mark.parametrize("where", ["thread", "inline"])
def test_one_instance_is_refused_for_two_workers(where):
    env = Counter()
    with pytest.raises(stepwell.EnvError, match="same env twice"):
        stepwell.Pool(lambda: env, 2, workers=2, backend=where)


def test_an_env_that_its_wrapper_has_given_up_is_free_for_another():
    """As is its address, which is what a new env gets by chance."""
    spare = []

    class Renewing(gymnasium.Wrapper):
        def reset(self, **options):
            spare.append(self.env)
            self.env = Counter()
            return self.env.reset(**options)

        def step(self, action):
            raise ValueError

    def make():
        return Renewing(spare.pop() if spare else Counter())

    with stepwell.Pool(make, 2, backend="inline") as pool:
        pool.reset()
        with pytest.raises(stepwell.EnvError):
            pool.step([0, 0])
        assert len(pool.reset()) == 2


@only_linux_path("tells which file is mapped")
def test_a_map_whose_file_has_been_replaced_is_copied(tmp_path):
    np.save(tmp_path / "levels.npy", [1, 2])
    levels = np.load(tmp_path / "levels.npy", "r")
    np.save(tmp_path / "new.npy", [3, 4])
    os.replace(tmp_path / "new.npy", tmp_path / "levels.npy")
    assert pickle.loads(dump_by_value(levels, SharingPickler)).tolist() == [1, 2]
