"""`scratch` and `memory_limit`."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest

import stepwell
from tests.support.envs import Counter, send_by_value
from tests.support.marks import needs_memory_limit
from tests.support.processes import children, is_running, started_script, wait_until
from tests.support.system import WINDOWS, die, kill

send_by_value(__name__)

LIMIT = 200_000_000


def litter(env, outside):
    locked = Path(tempfile.mkdtemp())
    (locked / "file").touch()
    (locked / "file").chmod(0o400)
    (locked / "link").symlink_to(outside)
    locked.chmod(0o500)
    return Path(tempfile.gettempdir())


def test_a_workers_folder_goes_with_it_however_it_ends(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").touch()
    options = {"workers": 2, "call_timeout": 2, "worker_env": {"TMPDIR": str(tmp_path)}}
    with stepwell.Pool(Counter, 2, scratch=True, **options) as pool:
        pool.reset()
        for kind, end in [
            (stepwell.EnvTimeout, lambda env: time.sleep(1000)),
            (stepwell.WorkerDied, lambda env: die()),
        ]:
            first, second = pool.call(litter, outside)
            assert {*tmp_path.iterdir()} == {first, second, outside}
            with pytest.raises(kind):
                pool.call(end, ids=[0])
            assert {*tmp_path.iterdir()} == {second, outside}
            pool.reset([0])
        if not WINDOWS:  # There the worker's parent is this process.
            (warden,) = pool.call(lambda env: os.getppid(), ids=[0])
            assert psutil.Process(warden) in children()
            kill(warden)
    assert sorted(tmp_path.rglob("*")) == [outside, outside / "kept"]


def test_the_folder_goes_when_the_caller_is_killed(tmp_path):
    source = """
        import tempfile, time, stepwell

        def litter(env):
            print(tempfile.mkdtemp(), flush=True)
            time.sleep(1000)

        stepwell.Pool("CartPole-v1", 1, scratch=True).call(litter)
    """
    with started_script(tmp_path, source) as script:
        folder = Path(script.stdout.readline().strip()).parent
        assert folder.name.startswith("stepwell-")
        assert folder.exists()
        script.kill()
        wait_until(lambda: not folder.exists())


def have_a_child_eat(env):
    subprocess.run([sys.executable, "-c", f"import time; x = b'x' * {LIMIT}; time.sleep(1000)"])


def share_with_forks(env):
    shared = b"x" * (LIMIT // 4)
    for _ in range(5):
        if os.fork() == 0:
            time.sleep(0.3)
            os._exit(0)
    return [os.wait()[1] for _ in range(5)], len(shared)


@needs_memory_limit
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_descendants_count_and_shared_pages_count_once():
    with stepwell.Pool(Counter, 1, memory_limit=float(LIMIT)) as pool:
        assert WINDOWS or pool.call(share_with_forks) == [([0] * 5, LIMIT // 4)]
        with pytest.raises(stepwell.WorkerDied, match=r"\d MB, past memory_limit=200_000_000"):
            pool.call(have_a_child_eat)
        pool.reset()


@needs_memory_limit
def test_under_replay_a_leak_costs_no_step(tmp_path):
    def leak():
        wait_until((tmp_path / "leak").exists)
        if os.getpid() == worker:  # The call is replayed in the successor.
            sys.leaked = b"x" * LIMIT

    with stepwell.Pool("CartPole-v1", 1, seed=0, on_error="replay", memory_limit=LIMIT) as pool:
        pool.reset()
        (worker,) = pool.call(lambda env: os.getpid())
        saved = pool.snapshot()
        expected = pool.step([0]).obs
        pool.restore(saved)
        pool.call(lambda env: threading.Thread(target=leak).start())
        (tmp_path / "leak").touch()
        wait_until(lambda: not is_running(worker))
        with pytest.warns(RuntimeWarning, match="memory_limit"):
            assert (pool.step([0]).obs == expected).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_limit": 512}, "number of bytes"),
        ({"memory_limit": "2GB"}, "number of bytes"),
        ({"scratch": "/tmp"}, "True or False"),
        ({"scratch": True, "backend": "thread"}, "scratch needs workers that are processes"),
    ],
)
def test_bad_bounds_are_refused(options, message):
    with pytest.raises(stepwell.UsageError, match=message):
        stepwell.Pool(Counter, 1, **options)
