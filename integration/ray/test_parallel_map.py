"""`parallel_map` in a process that is connected: its usual promises, and that nothing starves."""

import inspect
import multiprocessing
from contextlib import suppress

import psutil
import pytest
import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import stepwell
from stepwell._system.ray_starvation import explain_cluster
from tests.parallel.map_contract import *  # noqa: F403
from tests.support.processes import wait_until


@pytest.fixture(autouse=True)
def end_kept_workers(request):
    """Under `item_timeout`, a process of Ray's keeps an idle worker for as long as it lives."""
    yield
    if "item_timeout" in inspect.getsource(request.function):
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if "warden_main" in str(process.cmdline()):
                    process.kill()


@ray.remote(num_cpus=2)
class Holder:
    def map(self):
        def whereabouts(item):
            context = ray.get_runtime_context()
            return bool(context.get_task_id()), context.get_placement_group_id()

        return stepwell.parallel_map(whereabouts, [0], timeout=90)

    def starve(self):
        return ray.get(ray.remote(lambda: None).remote())


def test_it_runs_where_a_plain_task_starves():
    """Every CPU is in a placement group, which captures the tasks of the actor that fills it."""
    group = placement_group([{"CPU": 2}] * 2)
    strategy = PlacementGroupSchedulingStrategy(group, placement_group_capture_child_tasks=True)
    holders = [Holder.options(scheduling_strategy=strategy).remote() for _ in range(2)]
    try:
        assert ray.get([holder.map.remote() for holder in holders]) == [[(True, None)]] * 2
        holders[0].starve.remote()
        within = f"in placement group {group.id.hex()[:8]}"
        wait_until(lambda: f"1 that each need 1 CPU {within}" in explain_cluster())
        assert f"2 x actor Holder with 2 CPU {within}" in explain_cluster()
    finally:
        remove_placement_group(group)
        wait_until(lambda: ray.available_resources().get("CPU") == 4)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_away_from_ray():
    with multiprocessing.get_context("fork").Pool(1) as children:
        assert children.apply_async(stepwell.parallel_map, (abs, [-1])).get(90) == [1]


def test_a_remote_function_runs_without_its_options():
    @ray.remote(num_cpus=64)
    def double(number):
        return 2 * number

    assert stepwell.parallel_map(double, [1, 2], timeout=90) == [2, 4]
    assert ray.get(double.options(num_cpus=0).remote(3)) == 6  # A call changes the function.
    assert stepwell.parallel_map(double, [4], timeout=90) == [8]
