import asyncio
import functools
import inspect
import os
import pickle
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest

import stepwell
from stepwell._values.pickling import dump_by_value
from tests.support.marks import needs_memory_limit
from tests.support.processes import assert_ended, children, run_script
from tests.support.system import CRASHED, crash, hold_the_gil, interrupt, kill


class NoSuchTool(Exception):
    def __init__(self, name):
        super().__init__(f"there is no tool {name}")
        self.name = name


class Tools:
    """Counts."""

    def __init__(self, start=0):
        self.count, self.pid = start, os.getpid()
        self.alias = self.add

    def reset(self, **row):
        self.reward = 1.0
        return row.get("prompt")

    def add(self, amount: int = 1) -> int:
        """Add to the count."""
        self.count += amount
        return self.count

    def run(self, function):
        return function()

    async def fetch(self, seconds):
        await asyncio.sleep(seconds)
        return id(asyncio.get_running_loop())

    def get_reward(self):
        return self.reward

    @staticmethod
    def where():
        return os.getpid()

    @property
    def double(self):
        return 2 * self.count

    @functools.cached_property
    def first_count(self):
        return self.count

    def _hidden(self):
        pass


def refuse():
    raise NoSuchTool("x")


def test_it_looks_and_acts_like_the_class():
    isolated = stepwell.isolate(Tools)
    public = [name for name in dir(isolated) if not name.startswith("_")]
    assert public == ["add", "fetch", "get_reward", "reset", "run", "where"]
    assert (isolated.__name__, isolated.__doc__) == ("Tools", "Counts.")
    assert inspect.signature(isolated) == inspect.signature(Tools)
    with isolated(start=10) as tools:
        assert inspect.signature(tools.add) == inspect.signature(Tools().add)
        assert inspect.getdoc(tools.add) == "Add to the count."
        assert [tools.add(), tools.alias(amount=2), tools.count, tools.double] == [11, 13, 13, 26]
        tools.count = 0
        assert (tools.add(), tools.first_count, hasattr(tools, "absent")) == (1, 1, False)
        pid = tools.pid
        assert tools.where() == pid != isolated.where() == os.getpid()
        assert tools.reset(prompt="x" * 100_000) == "x" * 100_000
        assert asyncio.run(tools.fetch(0)) == asyncio.run(tools.fetch(0.01))

        with pytest.raises(NoSuchTool) as caught:
            tools.run(refuse)
        assert (str(caught.value), caught.value.name) == ("there is no tool x", "x")
        assert "in refuse" in caught.value.__notes__[0]
        with pytest.raises(stepwell.Error, match="SystemExit: 3"):
            tools.run(lambda: sys.exit(3))
        for cannot_travel in (threading.Lock(), lambda: threading.Lock()):
            with pytest.raises(stepwell.UsageError, match=r"of run\(\) cannot be pickled"):
                tools.run(cannot_travel)
        with pytest.raises(stepwell.UsageError, match="cannot be pickled"):
            pickle.dumps(tools)

        threads = [threading.Thread(target=tools.add) for _ in range(8)]
        for act in (threading.Thread.start, threading.Thread.join):
            list(map(act, threads))
        assert tools.count == 9
    assert_ended([pid])
    with pytest.raises(stepwell.Closed):
        tools.add()


@pytest.mark.parametrize(
    ("fault", "kind", "told"),
    [
        (hold_the_gil, stepwell.EnvTimeout, "run() timed out after 2 s"),
        (crash, stepwell.WorkerDied, f"{CRASHED} in run()"),
    ],
)
def test_a_lost_object_says_so_in_one_line_until_it_is_reset(fault, kind, told):
    if_lost = {"get_reward": 0.0, "reward": -1.0}
    tools = stepwell.isolate(Tools, call_timeout=2, if_lost=if_lost, scratch=True)(5)
    tools.reset()
    folder = Path(tools.run(tempfile.gettempdir))
    assert (tools.add(), folder.exists()) == (6, True)
    for call in (lambda: tools.run(fault), tools.add, lambda: tools.count):
        with pytest.raises(kind) as caught:
            call()
        assert told in str(caught.value)
        assert "\n" not in str(caught.value)
        assert "test_isolate.py" in caught.value.__notes__[0]
    assert (tools.get_reward(), tools.reward, folder.exists()) == (0.0, -1.0, False)
    assert tools.reset(prompt="again") == "again"
    assert (tools.add(), tools.get_reward()) == (6, 1.0)
    tools.__exit__(None, None, None)


def test_a_death_between_calls_an_interrupt_and_a_hung_coroutine_each_lose_it():
    with stepwell.isolate(Tools, call_timeout=2)() as tools:
        pid = tools.pid
        assert psutil.Process(pid) in children()
        kill(pid)
        assert_ended([pid])
        tools.reset()
        pid, caller = tools.pid, os.getpid()
        with pytest.raises(KeyboardInterrupt):
            tools.run(lambda: (interrupt(caller), time.sleep(1000)))
        assert_ended([pid])
        with pytest.raises(stepwell.WorkerDied, match=r"run\(\) was interrupted"):
            tools.add()
        tools.reset()
        with pytest.raises(stepwell.EnvTimeout, match=r"fetch\(\) timed out"):
            asyncio.run(tools.fetch(1000))


@needs_memory_limit
def test_memory_limit():
    with stepwell.isolate(Tools, memory_limit=2e8)() as tools:  # noqa: SIM117
        with pytest.raises(stepwell.WorkerDied, match="memory_limit"):
            tools.run(lambda: (b"x" * int(2e8), time.sleep(1000)))


def test_a_constructors_exception_arrives_and_leaves_no_process():
    before = children()
    with pytest.raises(TypeError, match="unexpected keyword argument 'begin'"):
        stepwell.isolate(Tools)(begin=1)
    assert_ended(children() - before)


def test_a_class_of_the_script_needs_none_of_its_imports_and_ends_when_dropped(tmp_path):
    (tmp_path / "heavy.py").touch()
    source = """
        import os, sys, heavy, psutil, stepwell

        @stepwell.isolate
        class Tools:
            def __enter__(self):
                print("in")

            def __exit__(self, *error):
                print("out")

            def look(self):
                return "heavy" in sys.modules, os.getpid()

        has_it, pid = Tools().look()
        print(has_it, psutil.pid_exists(pid), flush=True)
        with Tools():
            pass
    """
    result = run_script(tmp_path, source)
    assert result.stdout.split() == ["False", "False", "in", "out"], result.stderr


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (Tools(), {}, "takes a class"),
        (Tools, {"if_lost": {"get_rewrad": 0}}, "Did you mean 'get_reward'"),
        (Tools, {"if_lost": ["get_reward"]}, "if_lost must be"),
        (Tools, {"call_timeout": 0}, "call_timeout must be"),
    ],
)
def test_bad_arguments_are_refused(cls, options, message):
    with pytest.raises(stepwell.UsageError, match=message):
        stepwell.isolate(cls, **options)


def test_no_change_is_lost_on_the_way_to_the_process():
    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    class Notes:
        def __init__(self):
            self.lines, self._key = [], 0

        def __len__(self):
            return len(self.lines)

        @functools.cached_property
        def large(self):
            return fibonacci(80)

        def key(self):
            return self._key

    isolated = stepwell.isolate(Notes)
    with pytest.raises(stepwell.UsageError, match="isolate the subclass"):
        type("More", (isolated,), {})
    with pytest.raises(stepwell.UsageError, match="would not see 'level'"):
        isolated.level = 2
    with pickle.loads(dump_by_value(isolated))() as notes:
        assert not notes
        notes.lines.append("lost")
        with pytest.raises(stepwell.UsageError, match="lines was changed in place"):
            notes.key()
        notes.lines += ["kept"]
        notes._key = 5
        assert (len(notes), notes.key(), notes.large) == (1, 5, 23416728348467685)
