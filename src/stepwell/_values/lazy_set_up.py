"""Tells a variable that each process fills for itself from one that only the program has filled."""

import dis
import sys
from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import CodeType


def is_filled_on_demand(name: object, modules: Iterable[str]) -> bool:
    """Whether a function that looks at this variable, attribute or key also sets it.

    That is `if MODEL is None: MODEL = load()`, or the same with a call to a function that sets it.
    """
    readers: list[CodeType] = []
    writers: list[CodeType] = []
    for code in _functions(modules):
        if name in code.co_names or name in code.co_consts:
            for this, following in pairwise(dis.get_instructions(code)):
                if this.argval == name:
                    sets = this.opname.startswith("STORE") or following.opname == "STORE_SUBSCR"
                    (writers if sets else readers).append(code)
    return any(w is r or w.co_name in r.co_names for r in readers for w in writers)


def _functions(modules: Iterable[str]) -> Iterator[CodeType]:
    for name in filter(sys.modules.__contains__, modules):
        if read := getattr(sys.modules[name].__loader__, "get_code", None):
            yield from _within(read(name))


def _within(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if type(each) is CodeType:
            yield each
            yield from _within(each)
