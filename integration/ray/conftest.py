"""One cluster of two nodes, with two CPUs each, for all the tests here."""

import os
from contextlib import ExitStack
from unittest import mock

import psutil
import pytest

from benchmarks.local_ray import local_cluster, offline
from tests.support.processes import assert_ended, wait_until

_offline = ExitStack()
_offline.enter_context(offline())  # Before any test module imports Ray.


def pytest_unconfigure():
    _offline.close()


def pytest_collection_modifyitems(config, items):
    """An actor takes a second to start, so one env of these four has to do."""
    repeats = [
        item
        for item in items
        if item.path.name == "test_contract.py"
        and item.originalname == "test_matches_sync_vector_env"
        and item.callspec.params["env_id"] != "Blackjack-v1"
    ]
    config.hook.pytest_deselected(items=repeats)
    items[:] = [item for item in items if item not in repeats]


@pytest.fixture(scope="session", autouse=True)
def cluster():
    # Ray would end task workers after a second's rest, and a busy machine would never get further.
    patient = mock.patch.dict(os.environ, RAY_idle_worker_killing_time_threshold_ms="60000")
    with patient, local_cluster(2, 2) as started:
        yield started


@pytest.fixture
def joined(cluster):
    """The variables with which a script's `ray.init()` joins the cluster."""
    return {"RAY_ADDRESS": cluster.address}


@pytest.fixture
def backend():
    return "ray"


@pytest.fixture
def killable_backend():
    return "ray"


@pytest.fixture
def concurrent_backend():
    return "ray"


def is_a_workers(process):
    try:
        return any("warden_main" in word for word in process.cmdline())
    except psutil.Error:
        return False


@pytest.fixture(autouse=True)
def no_process_left(cluster):
    """Ray's own processes come and go, so only a pool's workers and actors are looked for."""
    import ray

    yield
    assert_ended(filter(is_a_workers, psutil.Process().children(recursive=True)), seconds=30)

    def actors():
        alive = ray._private.state.actors(actor_state_name="ALIVE").values()
        return [actor for actor in alive if actor["ActorClassName"] == "StepwellWorker"]

    wait_until(lambda: not actors())
