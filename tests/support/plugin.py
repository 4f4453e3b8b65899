"""What every test gets: a check that it leaves no process behind, and repeatable Hypothesis."""

import compileall
import ctypes
import gc
import sys
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from tests.support.processes import ROOT, assert_ended, children
from tests.support.system import WINDOWS

settings.register_profile(
    "stepwell",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("stepwell")


def pytest_configure(config):
    if WINDOWS:  # CI starts its jobs deaf to Ctrl-C, and their children inherit that.
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
    # Under PYTHONDONTWRITEBYTECODE, each of a thousand processes would compile all it imports.
    if sys.dont_write_bytecode and not hasattr(config, "workerinput"):
        for folder in ("src", "tests"):
            compileall.compile_dir(ROOT / folder, quiet=1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for mark in item.iter_markers("slow_if"):
            if mark.args[0](SimpleNamespace(**item.callspec.params)):
                item.add_marker("slow")


def pytest_collection_finish():
    """Or every full collection goes through all the test modules and their libraries."""
    gc.freeze()


@pytest.fixture(autouse=True)
def no_process_left():
    """Fixtures of a wider scope are set up earlier, so their processes are not counted."""
    before = children()
    yield
    if children() - before:
        gc.collect()
        assert_ended(children() - before)


@pytest.fixture
def no_patrol(monkeypatch):
    """A ring that is missed then hangs the test, where otherwise the next patrol would hide it."""
    monkeypatch.setattr("stepwell._pool.supervisor._PATROL_INTERVAL", 3600.0)


@pytest.fixture
def eager_checkpoints(monkeypatch):
    monkeypatch.setattr("stepwell._pool.supervisor._PATROL_INTERVAL", 0.0)
    monkeypatch.setattr("stepwell._pool.replay.journaling._LOOK_INTERVAL", 0.0)
    monkeypatch.setattr("stepwell._pool.replay.rules.LONGEST_REPLAY", 0.0)
    monkeypatch.setattr("stepwell._pool.replay.rules._WORK_PER_CHECKPOINT", 0)


@pytest.fixture(params=["process", "thread", "inline"])
def backend(request):
    return request.param


@pytest.fixture(params=["process"])
def killable_backend(request):
    """The backends whose workers are processes."""
    return request.param


@pytest.fixture(params=["process", "thread"])
def concurrent_backend(request):
    """The backends whose envs run while the caller goes on."""
    return request.param
