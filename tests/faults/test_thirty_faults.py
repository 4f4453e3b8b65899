"""The faults that docs/failures.md lists, each in a process of its own."""

import pytest

from tests.faults.thirty_faults import SCENARIOS, play
from tests.support.marks import needs_fork

# These go by the clock, so that any pool can play them. Other tests meet them with events.
TIMED = "step never returns", "close never returns", "Ctrl-C", "two threads", "a constructor"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[needs_fork] * ("fork" in name))
        for name in SCENARIOS
        if not name.startswith(TIMED)
    ],
)
def test_the_pool_survives(name):
    assert play("Stepwell", name, patience=200) == "passes"
