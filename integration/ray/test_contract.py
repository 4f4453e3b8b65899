"""The tests of tests/pool and tests/faults that take a backend, run on Ray."""

import importlib
import inspect

import pytest

from tests.support.processes import ROOT

BACKENDS = {"backend", "killable_backend", "concurrent_backend"}
NOT_ON_RAY = {
    "test_no_descriptor_or_mapping_is_left": "Ray opens and closes sockets in the background",
    "test_a_worker_that_cannot_load_the_spaces_is_not_restarted_for_ever": (
        "the actor loads the spaces first, so its WorkerDied has no exit code to match"
    ),
}


def is_fixture(value):
    return isinstance(value, type(pytest.fixture(lambda: None)))


def takes_a_backend(function, module):
    fixtures = (vars(module).get(name) for name in inspect.signature(function).parameters)
    return bool(BACKENDS & inspect.signature(function).parameters.keys()) or any(
        takes_a_backend(fixture, module) for fixture in fixtures if is_fixture(fixture)
    )


def borrow(module):
    for name, value in vars(module).items():
        is_test = name.startswith("test_") and name not in NOT_ON_RAY
        if is_fixture(value) or (is_test and takes_a_backend(value, module)):
            assert globals().setdefault(name, value) is value, f"two modules have a {name}"


for folder in ("pool", "faults"):
    for path in sorted((ROOT / "tests" / folder).glob("test_*.py")):
        borrow(importlib.import_module(f"tests.{folder}.{path.stem}"))
