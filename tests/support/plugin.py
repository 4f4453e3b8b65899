"""What every test gets: a check that it leaves no process behind, and repeatable Hypothesis."""

import compileall
import contextlib
import ctypes
import gc
import sys
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from tests.support.preloaded import Preloader
from tests.support.processes import ROOT, assert_ended, children
from tests.support.system import WINDOWS, WINE

settings.register_profile(
    "stepwell",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("stepwell")

# These are not about how a worker starts, what it inherits, or whose child it is.
MAY_PRELOAD = (
    *("agents/", "aio/", "compat/", "engines/", "episodes/", "foreign/", "journal/", "store/"),
    *("faults/test_env_failures", "faults/test_restart", "faults/test_views_apart"),
    *("parallel/test_async_envs", "parallel/test_async_sources"),
    *("pool/test_calls", "pool/test_module_state", "pool/test_objectives", "pool/test_requests"),
    *("pool/test_spaces", "pool/test_state_machine", "pool/test_trajectories"),
    *("pool/test_waking", "pool/test_wrong_values"),
)


def pytest_configure(config):
    if WINDOWS:  # CI starts its jobs deaf to Ctrl-C, and their children inherit that.
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
    if WINE:  # A script that started Wine's desktop would leave its pipes open in that process.
        ctypes.windll.user32.GetDesktopWindow()
    # Under PYTHONDONTWRITEBYTECODE, each of a thousand processes would compile all it imports.
    if sys.dont_write_bytecode and not hasattr(config, "workerinput"):
        for folder in ("src", "tests"):
            compileall.compile_dir(ROOT / folder, quiet=1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # Ray's folder borrows some of these tests, and there the backend is no parameter.
    for item in (item for item in items if item.nodeid.startswith("tests/")):
        for mark in item.iter_markers("slow_if"):
            if mark.args[0](SimpleNamespace(**item.callspec.params)):
                item.add_marker("slow")


def pytest_collection_finish():
    """Or every full collection goes through all the test modules and their libraries."""
    gc.freeze()


@pytest.fixture(scope="session")
def preloader():
    with contextlib.closing(Preloader()) as preloader:
        yield preloader


@pytest.fixture(scope="module", autouse=True)
def quick_starts(request, preloader):
    """Only in a plain `pytest`. With the slow tests, as nox runs them, workers start afresh."""
    is_plain = request.config.option.markexpr == "not slow"
    may = request.node.nodeid.startswith(tuple(f"tests/{name}" for name in MAY_PRELOAD))
    with preloader.in_use() if is_plain and may else contextlib.nullcontext():
        yield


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
