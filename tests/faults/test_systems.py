"""What an operating system could get wrong when it starts or ends a worker."""

import os
import site
import socket
import subprocess
import sys
import tempfile
import venv
from functools import partial
from pathlib import Path

import pytest

import stepwell
from stepwell._system import processes
from tests.support import inside
from tests.support.envs import Counter, Scripted, pid
from tests.support.marks import needs_fork, only_windows
from tests.support.processes import wait_until
from tests.support.system import die


def test_what_a_worker_sent_is_read_after_its_death(capsys):
    def print_and_die(env):
        print("last " * 2000)
        die()

    with stepwell.Pool(partial(Scripted, print_and_die), 1) as pool:
        pool.reset()
        (link,) = inside.links(pool)
        pool.send([0])
        wait_until(lambda: not link.is_alive())
        with pytest.raises(stepwell.WorkerDied):
            pool.recv()
    assert capsys.readouterr().out.count("last") == 2000


def test_folders_with_spaces_and_other_scripts(tmp_path, monkeypatch):
    (folder := tmp_path / "мои 環境 é").mkdir()
    (folder / "nearby.py").write_text("FOUND = True")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))

    def look_around(env):
        return __import__("nearby").FOUND, Path.cwd(), Path(tempfile.gettempdir()).parent

    with stepwell.Pool(Counter, 1, scratch=True) as pool:
        assert pool.call(look_around) == [(True, folder, folder)]
    assert {each.name for each in folder.iterdir()} - {"__pycache__"} == {"nearby.py"}


@needs_fork
def test_a_worker_that_starts_afresh_after_its_fork_as_on_a_mac(monkeypatch):
    monkeypatch.setattr(processes, "_MUST_EXEC", True)
    with stepwell.Pool(Counter, 1, scratch=True) as pool:
        ((command, folder),) = pool.call(lambda env: (sys.orig_argv, tempfile.gettempdir()))
        assert any(word.endswith(",worker") for word in command)
        with pytest.raises(stepwell.WorkerDied, match=r"(?s)SIGABRT.*in <lambda>"):
            pool.call(lambda env: os.abort())
    assert not os.path.exists(folder)


def test_a_default_timeout_for_sockets_does_not_reach_the_pool():
    socket.setdefaulttimeout(1e-3)
    try:
        with stepwell.Pool(Counter, 1) as pool:
            assert pool.call(lambda env, bulk: len(bulk), bytes(5_000_000)) == [5_000_000]
    finally:
        socket.setdefaulttimeout(None)


@pytest.mark.slow
@only_windows("a launcher in place of a virtual environment's interpreter")
def test_workers_run_in_the_callers_virtual_environment(tmp_path):
    venv.create(tmp_path)
    ours = f"import site; [*map(site.addsitedir, {site.getsitepackages()!a})]"
    (tmp_path / "Lib" / "site-packages" / "ours.pth").write_text(ours)
    source = f"""if True:
        import os, sys, stepwell
        with stepwell.Pool("CartPole-v1", 1) as pool:
            assert pool.call(lambda env: (sys.prefix, os.getppid())) == [(sys.prefix, os.getpid())]
        assert os.path.samefile(sys.prefix, {str(tmp_path)!a})
    """
    subprocess.run([tmp_path / "Scripts" / "python.exe", "-c", source], check=True)


@only_windows("a limit of 64 on the objects of one wait")
@pytest.mark.parametrize("backend", ["thread", pytest.param("process", marks=pytest.mark.slow)])
def test_more_than_64_workers(backend):
    with stepwell.Pool(Counter, 66, workers=66, backend=backend) as pool:
        pool.reset()
        assert pool.step([0] * 66).obs.tolist() == [1] * 66
        assert len(set(pool.call(pid))) == (66 if backend == "process" else 1)


@only_windows("a limit of 512 on the sockets of one wait")
def test_the_most_workers_work_and_one_more_is_refused():
    with stepwell.Pool(Counter, 500, workers=500, backend="thread") as pool:
        assert len(pool.reset()) == 500
    with pytest.raises(stepwell.UsageError, match="workers=501 is more than the limit of 500"):
        stepwell.Pool(Counter, 501, workers=501)


@only_windows("no Ray backend")
def test_ray_is_refused():
    with pytest.raises(stepwell.UsageError, match="does not work on Windows"):
        stepwell.Pool(Counter, 1, backend="ray")


@only_windows("exit codes for crashes")
def test_an_exit_code_is_put_in_words():
    with (
        stepwell.Pool(Counter, 1) as pool,
        pytest.raises(stepwell.WorkerDied, match=r"killed by a stack overflow \(0xC00000FD\)"),
    ):
        pool.call(lambda env: os._exit(0xC00000FD - 2**32))
