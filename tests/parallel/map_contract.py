"""What `parallel_map` promises, wherever its items run. The Ray tests import these too."""

import os
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import stepwell
from stepwell import parallel_map
from tests.support.processes import assert_ended
from tests.support.system import KILLED, die, hold_the_gil


def meeting(folder, count):
    """A function that returns only once `count` calls of it are running."""

    def meet(item):
        (folder / f"{item}.here").touch()
        while len(list(folder.glob("*.here"))) < count:
            time.sleep(0.002)
        return os.getpid()

    return meet


def test_results_are_in_order_although_the_first_ends_last(tmp_path):
    def square(number):
        while number == 0 and not (tmp_path / "5").exists():
            time.sleep(0.002)
        (tmp_path / str(number)).touch()
        return number**2

    assert parallel_map(square, iter(range(6)), workers=2) == [0, 1, 4, 9, 16, 25]
    assert parallel_map(square, []) == []


def test_as_many_items_as_workers_run_at_once_and_no_more(tmp_path):
    meet = meeting(tmp_path, 3)

    def count_running(item):
        (mine := tmp_path / f"{item}.running").touch()
        running = len(list(tmp_path.glob("*.running")))
        meet(item)
        time.sleep(0.02)
        mine.unlink()
        return running

    assert max(parallel_map(count_running, range(7), workers=3, timeout=90)) == 3


def test_a_failure_has_its_type_item_and_traceback_and_stops_the_rest(tmp_path):
    def look_up(key):
        if key == "slow":
            (tmp_path / "new").write_text(str(os.getpid()))
            (tmp_path / "new").rename(tmp_path / "pid")
            time.sleep(1000)
        while not (tmp_path / "pid").exists():
            time.sleep(0.002)
        return {}[key]

    with pytest.raises(KeyError) as caught:
        parallel_map(look_up, ["slow", "absent"], workers=2)
    (note,) = caught.value.__notes__
    assert "item 1 ('absent')" in note
    assert "return {}[key]" in note
    assert_ended([int((tmp_path / "pid").read_text())], seconds=30)


def test_a_dead_child_is_reported_with_its_item_and_the_next_call_works():
    def die_on_two(number):
        return die() if number == 2 else number

    with pytest.raises(stepwell.WorkerDied, match=rf"item 2 \(2\) .*({KILLED}|WorkerCrashed)"):
        parallel_map(die_on_two, range(3), workers=1)
    assert parallel_map(die_on_two, [0, 1], workers=1) == [0, 1]


def test_a_timeout_names_the_items_that_were_running():
    with pytest.raises(TimeoutError, match=r"0 of 2 .* timeout=0\.2.*item 0 \(1000\)") as caught:
        parallel_map(time.sleep, [1000, 0], workers=1, timeout=0.2)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), stepwell.EnvTimeout)


def test_each_failure_takes_its_items_place():
    def grade(item):
        if item == "hang":
            hold_the_gil()
        return die() if item == "crash" else 1 / item

    items = [1, "hang", 2, "crash", 0, 4]
    results = parallel_map(grade, items, workers=2, item_timeout=2, return_exceptions=True)
    one, hung, half, crashed, raised, quarter = results
    assert [one, half, quarter] == [1, 0.5, 0.25]
    assert isinstance(hung, stepwell.EnvTimeout)
    assert "in grade" in hung.__notes__[0]
    assert (type(crashed), type(raised)) == (stepwell.WorkerDied, ZeroDivisionError)


def test_items_and_results_of_any_size_arrive():
    items = [os.urandom(size) for size in (*range(8050, 8200, 3), 0, 3_000_000, 1)]
    assert parallel_map(bytes, items, workers=1) == items


def test_it_nests_in_itself():
    def row(a):
        return stepwell.parallel_map(lambda b: a * b, [1, 2], workers=1)

    assert parallel_map(row, [1, 10], workers=1) == [[1, 2], [10, 20]]


def test_calls_of_two_threads_do_not_wait_for_each_other(tmp_path):
    meet = meeting(tmp_path, 2)
    with ThreadPoolExecutor(2) as threads:
        (a,), (b,) = threads.map(lambda n: parallel_map(meet, [n], workers=1, timeout=90), "ab")
    assert a != b


def test_what_cannot_travel_is_named():
    class Stubborn(Exception):
        def __init__(self, a, b):
            super().__init__(a)
            self.b = b

    def refuse(item):
        raise Stubborn("no", item)

    with pytest.raises(stepwell.UsageError, match="item 1 of parallel_map cannot be pickled"):
        parallel_map(str, [0, threading.Lock()])
    with pytest.raises(stepwell.UsageError, match=r"the result of item 0 \(7\).*lock"):
        parallel_map(lambda item: threading.Lock(), [7])
    with pytest.raises(Stubborn, match=r"^no\n"):
        parallel_map(refuse, ["way"])
    with pytest.raises(stepwell.Error, match=r"item 0 \(7\).*Stubborn: no"):
        parallel_map(lambda item: refuse(threading.Lock()), [7])
    with pytest.raises(stepwell.Error, match="SystemExit: 3"):
        parallel_map(sys.exit, [3])
