"""Notices envs of one worker that keep their state in the same variable of a module or a class.

It compares the variables before and after each env's first few calls. One is shared state if two
envs have overwritten it, and an env's code then reads what another env left there. So a cache that
only grows, a value that is set once, a counter that is not read back and an array that is refilled
before it is read do not count.
"""

import dis
import sys
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from time import thread_time
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np

from stepwell._errors import UsageError
from stepwell._values.user_modules import user_modules
from stepwell._values.variables import (
    Attribute,
    Branch,
    Draws,
    Index,
    Mark,
    Place,
    Reader,
    differences,
    value_of,
)

_CALLS_PER_ENV = {"reset": 2, "step": 5}  # A second reset shows what an episode leaves behind.
_SURELY_WATCHED = 2  # Further envs are watched only until it has taken this long in all:
_SECONDS = 0.015
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__")
_WHOLE = ([...], [slice(None)], [None, None])  # The constants in `[...]` and `[:]`.
_ENDS_OF_STATEMENTS = ("STORE_", "POP_", "RETURN_", "YIELD_")


@dataclass
class _Writes:
    cells: dict[int, Any]  # What each env has written: True, or a mask for an array.
    is_contested: bool = False
    only_counts: bool = True
    is_generator: bool = False


class ModuleWatch:
    def __init__(self) -> None:
        self._calls: dict[int, Counter[str]] = {}
        self._seconds = 0.0
        self._writes: dict[Place, _Writes] = {}
        self._verdict: str | None = None
        self._modules: tuple[int, dict[str, Mapping[str, Any]]] = 0, {}

    def takes_call(self, row: int, method: str) -> bool:
        """Return whether this env's next call is to be watched. If so, it is counted."""
        is_affordable = self._seconds < _SECONDS or row in list(self._calls)[:_SURELY_WATCHED]
        is_affordable |= len(self._calls) < _SURELY_WATCHED
        if (
            is_affordable
            and (calls := self._calls.setdefault(row, Counter()))[method] < _CALLS_PER_ENV[method]
        ):
            calls[method] += 1
            return True
        return self._verdict is not None

    def run(self, row: int, classes: Iterable[type], function: Callable[[], Any]) -> Any:
        """Run code of an env that is made of these classes, while no other env runs."""
        namespaces = self._namespaces(classes)
        others = {p: writes for p, writes in self._writes.items() if writes.cells.keys() - {row}}
        before, codes = self._copy(namespaces), set[tuple[CodeType, bool]]()
        try:
            return _traced(function, namespaces, codes) if others else function()
        finally:
            self._note_writes(row, differences(before, self._copy(namespaces), ()))
            for place, writes in others.items():
                if writes.is_contested and _is_read(place, writes, codes):
                    self._verdict = self._verdict or _spell(place)

    def check(self) -> None:
        if self._verdict is not None:
            raise UsageError(
                f"envs that share a worker overwrite each other's {self._verdict}. Keep it in the "
                "env, or give each env a process: workers=num_envs. If it does no harm, pass any "
                "number as workers=."
            )

    def _namespaces(self, classes: Iterable[type]) -> dict[str, Mapping[str, Any]]:
        if self._modules[0] != len(sys.modules):
            self._modules = len(sys.modules), {n: vars(m) for n, m in user_modules().items()}
        # The script's classes arrive with a copy of the globals that their methods use.
        script = [kind for kind in classes if kind.__module__ == "__main__"]
        variables: dict[str, Any] = {kind.__name__: kind for kind in script}
        methods = (f for kind in script for f in vars(kind).values() if type(f) is FunctionType)
        scopes = {id(f.__globals__): f.__globals__ for f in methods}
        return {**self._modules[1], "__main__": ChainMap(variables, *scopes.values())}

    def _copy(self, namespaces: Mapping[str, Mapping[str, Any]]) -> Branch:
        started, reader = thread_time(), Reader(namespaces, for_watching=True)
        copies = {name: reader.namespace(variables) for name, variables in namespaces.items()}
        self._seconds += thread_time() - started
        return Branch("object", copies, 0)

    def _note_writes(self, row: int, changes: Iterator[tuple[Place, Any, Any]]) -> None:
        for place, old, new in changes:
            if old is Mark.ABSENT or new is Mark.ABSENT:
                if type(place[-1]) is not Index:
                    continue  # A cache or a registry has gained or dropped an entry.
                place, cells = place[:-1], np.True_
            else:
                cells = _overwritten(value_of(old), value_of(new))
            writes = self._writes.setdefault(place, _Writes({}))
            for other, theirs in writes.cells.items():
                if other != row and old is not Mark.ABSENT:
                    is_alike = np.shape(cells) == np.shape(theirs)
                    writes.is_contested |= not is_alike or bool((cells & theirs).any())
            own = writes.cells.get(row, cells)
            writes.cells[row] = cells | own if np.shape(own) == np.shape(cells) else cells
            writes.is_generator = type(new) is Draws
            writes.only_counts &= type(old) is type(new) is int and old < new


def _overwritten(old: Any, new: Any) -> Any:
    if type(old) is type(new) is np.ndarray and (old.shape, old.dtype) == (new.shape, new.dtype):
        return (old != new) & ((old == old) | (new == new))
    if type(old) is type(new) and type(old) in (set, frozenset):
        return np.bool_(not old <= new)
    return np.True_


def _traced(
    function: Callable[[], Any], modules: Mapping[str, Any], codes: set[tuple[CodeType, bool]]
) -> Any:
    """Call it, and note the code of the user's that runs, and whether a constructor runs that."""

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_globals.get("__name__") in modules:
            callers = frame, frame.f_back or frame
            codes.add((frame.f_code, any(f.f_code.co_name in _CONSTRUCTORS for f in callers)))

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        return function()
    finally:
        sys.settrace(earlier)


def _is_read(place: Place, writes: _Writes, codes: set[tuple[CodeType, bool]]) -> bool:
    """Return whether envs read a variable. A counter that only constructors read does not count."""
    readers = (code for code, constructs in codes if not (constructs and writes.only_counts))
    return writes.is_generator or _is_among(place, set[str]().union(*map(_names_read, readers)))


@lru_cache(maxsize=256)
def _names_read(code: CodeType) -> set[str]:
    """Return the names and keys whose earlier values the code uses, other than to update them."""
    read, assigned = set[str](), set[str]()
    on_every_path: set[str] | None = None  # What is assigned before the first branch.
    loads: list[dis.Instruction] = []  # Those of the present statement.
    refilled: dis.Instruction | None = None  # The array that it overwrites whole.
    instructions = list(dis.get_instructions(code))
    for at, this in enumerate(instructions):
        following = instructions[at + 1 : at + 5] or [this]
        if on_every_path is None and (this.opcode in dis.hasjrel or this.is_jump_target):
            on_every_path = set(assigned)
        if this.is_jump_target:
            assigned = set(on_every_path or ())
        if this.opname == "LOAD_GLOBAL" and _is_refill(following):
            refilled = this
        elif this.opname in ("LOAD_GLOBAL", "LOAD_ATTR"):
            if this.argval not in assigned and not _is_key(following[0], this):
                loads.append(this)
        elif this.opname == "LOAD_CONST" and type(this.argval) is str:
            if following[0].opname not in ("BUILD_MAP", "LOAD_GLOBAL", "LOAD_FAST"):
                loads.append(this)
        elif this.opname.startswith(_ENDS_OF_STATEMENTS):
            names = {load.argval for load in loads}
            target = this if this.opname == "STORE_GLOBAL" else refilled
            if target and target.argval not in names:
                assigned.add(target.argval)
            read |= names if refilled else names - _names_written(this, loads)
            loads.clear()
            refilled = None
    return read


def _is_refill(following: list[dis.Instruction]) -> bool:
    """Return whether a name is followed by `.fill(`, `[:] =` or `[...] =`."""
    constants = [each.argval for each in takewhile(lambda i: i.opname == "LOAD_CONST", following)]
    rest = [each.opname for each in following[len(constants) :] if each.opname != "BUILD_SLICE"]
    is_stored = rest[:1] in (["STORE_SUBSCR"], ["STORE_SLICE"])
    return (is_stored and constants in _WHOLE) or (not constants and following[0].argval == "fill")


def _names_written(store: dis.Instruction, loads: list[dis.Instruction]) -> set[str]:
    if store.opname in ("STORE_GLOBAL", "STORE_ATTR"):
        return {store.argval}
    if store.opname not in ("STORE_SUBSCR", "STORE_SLICE"):
        return set()
    start, end = _span(store)  # Of the target: a container, and what is in its brackets.
    return {
        load.argval
        for load in loads
        if _span(load)[0] == start or (load.opname == "LOAD_CONST" and start < _span(load)[0] < end)
    }


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    at = instruction.positions or dis.Positions()
    return (at.lineno or 0, at.col_offset or 0), (at.end_lineno or 0, at.end_col_offset or 0)


def _is_key(instruction: dis.Instruction, load: dis.Instruction) -> bool:
    """Return whether this is a string just after a name, as in `STATE["level"]`."""
    line, column = _span(load)[1]
    is_string = instruction.opname == "LOAD_CONST" and type(instruction.argval) is str
    return is_string and _span(instruction)[0] == (line, column + 1)


def _is_among(place: Place, read: set[str]) -> bool:
    """Return whether a variable's name is read, or that of the dict or list that holds it."""
    for step in reversed(place[1:]):
        if step in read:
            return True
        if isinstance(step, Attribute):
            break
    return False


def _spell(place: Place) -> str:
    steps = (f".{step}" if isinstance(step, Attribute) else f"[{step!r}]" for step in place)
    return "".join(steps).removeprefix(".").removeprefix("__main__.")
