"""Whatever an env is made of, a restore gives the same future, or the env is refused by name."""

from functools import partial

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import stepwell
from tests.snapshots.futures import inline
from tests.snapshots.graphs import DOUBTFUL, EXACT, KINDS, Graph
from tests.support.marks import wine_cannot_show
from tests.support.system import WINE

OWNERS = ["array", "table", "long bytearray", "struct", "own records", "permuted", "objects"]
BASES = [*OWNERS, "dict", "helper", "closure", "generator"]
# Wine puts objects below 4 GB, where an address is not told from an ordinary number.
SHOWN = [kind for kind in KINDS if not (WINE and kind == "keyed by id")]
held_places = st.lists(st.integers(0, 12), max_size=6)


def plans(kinds):
    node = st.tuples(st.sampled_from(kinds), st.integers(0, 3))
    base = st.tuples(st.sampled_from(BASES), st.just(0))
    return st.builds(lambda first, rest: [first, *rest], base, st.lists(node, max_size=10))


def rewards(pool, steps):
    return [pool.step([0]).rewards[0] for _ in range(steps)]


def compare_futures(plan, held, **options):
    """Twice, since what a restore has made must be fit to be saved again."""
    make = partial(inline, partial(Graph, plan, held), seed=0, **options)
    with make() as source, make() as target:
        source.reset(), target.reset()
        rewards(source, 7), rewards(target, 1)
        for saving, restoring in [(source, target), (target, source)]:
            restoring.restore(saving.snapshot())
            assert rewards(saving, 2) == rewards(restoring, 2)


def compare_unless_refused(plan, held):
    try:
        compare_futures(plan, held)
    except stepwell.UsageError as error:
        if "has no snapshot: Graph." not in str(error):
            raise


@settings(max_examples=60)
@given(plans([*EXACT]), held_places)
def test_these_are_always_copied(plan, held):
    compare_futures(plan, held)


@settings(max_examples=60)
@given(plans(SHOWN), held_places)
def test_any_is_copied_or_refused(plan, held):
    compare_unless_refused(plan, held)


@settings(max_examples=25)
@given(plans(SHOWN), held_places)
@example([("array", 0), ("mapped", 0)], [])
def test_with_a_journal_none_is_refused(plan, held):
    compare_futures(plan, held, journal=True)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind in SHOWN else wine_cannot_show("high addresses"))
        for kind in KINDS
    ],
)
def test_each_kind_beside_what_it_shares(kind):
    plan = [(each, 0) for each in (*BASES, "list", kind)]
    compare = compare_unless_refused if kind in DOUBTFUL else compare_futures
    compare(plan, range(len(plan)))
