import importlib.util
import os
import sys
import time

import gymnasium
import psutil
import pytest

import stepwell
from stepwell import parallel_map
from stepwell._parallel.runners import end_idle_workers
from tests.parallel.map_contract import *  # noqa: F403
from tests.support.envs import Counter
from tests.support.marks import needs_fork, needs_signals
from tests.support.processes import (
    ROOT,
    assert_ended,
    children,
    press_ctrl_c,
    run_script,
    signal_once_asleep,
    started_script,
    wait_until,
)
from tests.support.system import INTERRUPTED_CODE, KILLED_CODE, kill


@pytest.fixture(scope="module", autouse=True)
def no_process_left():
    """The children are kept from test to test, as they are from call to call."""
    before = children()
    yield
    end_idle_workers()
    assert_ended(children() - before)


def test_children_are_reused_and_one_that_died_idle_is_replaced():
    (first,) = parallel_map(lambda item: os.getpid(), [0])
    assert first != os.getpid()
    assert parallel_map(lambda item: os.getpid(), range(3), workers=1) == [first] * 3
    kill(first)
    wait_until(lambda: not psutil.pid_exists(first))
    assert parallel_map(lambda item: os.getpid(), [0]) != [first]


def test_the_same_workers_serve_under_any_item_timeout():
    def doze(seconds):
        time.sleep(seconds)
        return os.getpid()

    first = parallel_map(doze, [0], item_timeout=90)
    assert parallel_map(doze, [0.1]) == first
    with pytest.raises(stepwell.EnvTimeout, match=r"item 0 \(1000\).*item_timeout=0\.1\b"):
        parallel_map(doze, [1000], item_timeout=0.1)
    assert_ended(first)
    assert parallel_map(doze, [0.3]) != first


@needs_signals
def test_a_signal_that_does_not_interrupt_a_childs_sleep_still_ends_it(tmp_path):
    pids = parallel_map(signal_once_asleep, [tmp_path / "go"])
    (tmp_path / "go").touch()
    assert_ended(pids)


def test_children_follow_the_working_directory(tmp_path, monkeypatch):
    parallel_map(abs, [0])
    monkeypatch.chdir(tmp_path)
    assert parallel_map(lambda item: os.getcwd(), [0]) == [str(tmp_path)]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([1], abs), {}, "takes a function first"),
        ((abs, 3), {}, "items must be"),
        ((abs, [1]), {"workers": 0}, "workers must be"),
        ((abs, [1]), {"timeout": -1}, "timeout must be"),
        ((abs, [1]), {"item_timeout": 0}, "item_timeout must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, options, message):
    with pytest.raises(stepwell.UsageError, match=message):
        parallel_map(*arguments, **options)


class Mapping(Counter):
    def step(self, action):
        self.gain = sum(parallel_map(abs, [-1, -2], workers=1))
        return super().step(action)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@needs_fork
def test_it_works_in_a_forked_daemon_whose_parent_has_children():
    parallel_map(abs, [0])
    envs = gymnasium.vector.AsyncVectorEnv([Mapping], context="fork", daemon=True)
    envs.reset()
    assert envs.step([0])[1].tolist() == [3]
    envs.close()


@pytest.mark.parametrize(("end", "code"), [(kill, KILLED_CODE), (press_ctrl_c, INTERRUPTED_CODE)])
def test_children_end_with_the_script(tmp_path, end, code):
    source = """
        import os, time, stepwell

        def report_and_sleep(item):
            print(os.getpid(), flush=True)
            time.sleep(1000)

        stepwell.parallel_map(report_and_sleep, [0])
    """
    with started_script(tmp_path, source) as script:
        child = int(script.stdout.readline())
        end(script.pid)
        assert script.wait(60) == code
        assert_ended([child], seconds=30)


@pytest.mark.slow
def test_what_holds_the_gil_is_ended_without_other_tools(tmp_path):
    (tmp_path / "psutil.py").write_text("raise ImportError")
    result = run_script(tmp_path, (ROOT / "tests/bare.py").read_text(), env={"PATH": ""})
    assert (result.returncode, result.stdout) == (0, "nothing is left\n"), result.stderr


def test_a_child_does_not_run_the_file_that_started_it(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, stepwell\n"
        "assert 'STARTED' not in os.environ, 'run again'\n"
        "os.environ['STARTED'] = '1'\n"
        "def work(item): pass\n"
        "stepwell.parallel_map(work, [0])\n"
    )
    result = run_script(tmp_path, "import runpy; runpy.run_path('job.py')")
    assert "No module named '<run_path>'" in result.stderr


def test_children_follow_modules_that_are_loaded_by_file_path(tmp_path, monkeypatch):
    for number in range(2):
        file = tmp_path / f"agent{number}.py"
        file.write_text(f"def act(item): return {number}")
        spec = importlib.util.spec_from_file_location("agent", file)
        agent = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "agent", agent)
        spec.loader.exec_module(agent)
        assert parallel_map(agent.act, [0]) == [number]


def test_the_keyword_of_a_path_hook_arrives_as_it_is(monkeypatch):
    keyword = "__editable__.envs-1.0.finder.__path_hook__"
    monkeypatch.setattr(sys, "path", [*sys.path, keyword])
    assert parallel_map(lambda item: sys.path[-1], [0]) == [keyword]


def test_settings_arrive_as_they_stand_and_imports_are_not_timed(tmp_path, monkeypatch):
    (tmp_path / "slow_grader.py").write_text(
        "import os, time\n"
        f"time.sleep(0 if os.getpid() == {os.getpid()} else 1.5)\n"
        "SCALE = 1\n"
        "def grade(item): return SCALE * item\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    grader = importlib.import_module("slow_grader")
    try:
        for grader.SCALE in (2, 3, 1):
            assert parallel_map(grader.grade, [1], item_timeout=1) == [grader.SCALE]
    finally:
        del sys.modules["slow_grader"]

    def load(name):
        if name == "written_by_a_model":
            (tmp_path / f"{name}.py").write_text("while True: pass")
        importlib.invalidate_caches()
        return importlib.import_module(name).__name__

    (tmp_path / "slow_library.py").write_text("import time; time.sleep(1.5)")
    os.utime(tmp_path / "slow_library.py", (0, 0))
    names = ["slow_library", "written_by_a_model"]
    library, written = parallel_map(load, names, workers=1, item_timeout=1, return_exceptions=True)
    assert library == "slow_library"
    assert isinstance(written, TimeoutError)


def test_a_call_sees_the_callers_state_and_not_what_earlier_items_left(tmp_path, monkeypatch):
    (tmp_path / "novelty.py").write_text(
        "import os, threading\n"
        "SEEN, MODEL, _calls = [], None, []\n"
        "async def look(item):\n"
        "    global MODEL\n"
        "    MODEL = MODEL or threading.Lock()\n"
        "    _calls.append(item)\n"
        "    found = os.getcwd(), os.environ.get('RUBRIC'), len(_calls)\n"
        "    os.chdir('/')\n"
        "    return found\n"
        "def count(item): return SEEN.append(item) or len(SEEN)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    novelty, here = importlib.import_module("novelty"), os.getcwd()
    try:
        assert parallel_map(novelty.look, "ab", workers=1) == [(here, None, 1), (here, None, 2)]
        monkeypatch.setenv("RUBRIC", "strict")
        assert parallel_map(novelty.look, "c") == [(here, "strict", 3)]
        monkeypatch.delenv("RUBRIC")
        assert parallel_map(novelty.look, "d") == [(here, None, 4)]
        assert parallel_map(novelty.count, "a") == [1]
        with pytest.warns(RuntimeWarning, match=r"changed novelty\.SEEN in"):
            assert parallel_map(novelty.count, "a") == [1]
    finally:
        del sys.modules["novelty"]
