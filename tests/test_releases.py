"""Whatever a program could name or pass in a release, it still can.

A release copies today's three lists into `surface/release_VERSION.txt`, which is never rewritten.
`test_surface.py` and `integration/test_manual.py` hold the code to today's lists. What releases
stored is opened by the files `test_format*.py` under `tests/` and `integration/`.
"""

import ast
import re

import pytest

from tests.support.processes import ROOT

PINS = ROOT / "tests" / "surface"
TODAY = ("python", "adapters", "command_line")


def signatures(*lists):
    """What follows each name: nothing, or its parameters in brackets."""
    lines = [line for name in lists for line in (PINS / f"{name}.txt").read_text().splitlines()]
    return dict(re.fullmatch(r"(.*?)(\([^)].*\)|\(\)|)", line).groups() for line in lines)


def parameters(signature):
    """The kind and the default of each, by name. A place is a part of the kind."""
    source = re.sub(r"<.*?>", lambda default: repr(default[0]), signature)
    found = ast.parse(f"def function{source}: pass").body[0].args
    placed = [*found.posonlyargs, *found.args]
    kinds = [(place, each in found.args) for place, each in enumerate(placed)]
    kinds += ["keyword"] * len(found.kwonlyargs)
    defaults = [None] * (len(placed) - len(found.defaults)) + found.defaults + found.kw_defaults
    named = {
        each.arg: (kind, default and ast.unparse(default))
        for each, kind, default in zip(placed + found.kwonlyargs, kinds, defaults, strict=True)
    }
    rest = {"*": found.vararg and len(placed), "**": found.kwarg and "keyword"}
    return named | {stars: (kind, "nothing") for stars, kind in rest.items() if kind is not None}


def takes_the_same_calls(old, new):
    if not old or not new:
        return old == new
    old, new = parameters(old), parameters(new)
    required = {name for name, (_, default) in new.items() if default is None}
    return required <= old.keys() and all(
        name in new and new[name][0] == kind and default in (None, new[name][1])
        for name, (kind, default) in old.items()
    )


def test_the_surface_of_each_release_is_a_part_of_todays():
    releases, now = [file.stem for file in PINS.glob("release_*.txt")], signatures(*TODAY)
    assert releases
    assert signatures(*releases).keys() - now.keys() == set()
    for then in map(signatures, releases):
        assert [name for name in then if not takes_the_same_calls(then[name], now[name])] == []


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("(a, b=1, d=0, *, e=0, c=2, **rest)", True),
        ("(a=0, b=1, *, c=2, **rest)", True),
        ("(a, b, *, c=2, **rest)", False),
        ("(a, d=0, b=1, *, c=2, **rest)", False),
        ("(a, b=1, *, c=2, d, **rest)", False),
        ("(a, b=1, *, c=3, **rest)", False),
        ("(a, /, b=1, *, c=2, **rest)", False),
        ("(a, *, b=1, c=2, **rest)", False),
        ("(a, b=1, *, c=2)", False),
        ("", False),
    ],
)
def test_a_signature_may_change_only_where_no_old_call_notices(new, is_kept):
    assert takes_the_same_calls("(a, b=1, *, c=2, **rest)", new) == is_kept
