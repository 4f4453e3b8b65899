"""Finds what a class's own way of pickling would lose of an object."""

import copyreg
import sys
from collections.abc import Callable, Mapping
from typing import Any

from stepwell._state.copying import fidelity
from stepwell._state.copying.own_code import SCALARS
from stepwell._state.copying.paths import fields_of
from stepwell._state.copying.unpickling import fill_object


def left_out(
    fields: Mapping[str, Any],
    given: list[Any],
    can_be_copied: Callable[[Any], bool],
    *,
    is_remade: bool,
) -> dict[str, Any]:
    """Return the attributes that an own pickle lacks and that can be copied: they may be state.

    `given` is what that pickle has. `is_remade` says that code of the class runs on arrival.
    """
    own = set(map(id, fields.values()))
    kept: dict[str, Any] = {}
    pending, unnamed = list(given), []
    for part in pending:
        if type(part) is dict and id(part) not in own:
            kept |= part
        elif type(part) in (tuple, list) and id(part) not in own:
            pending += part
        else:
            unnamed.append(part)
    others = set(map(id, [*unnamed, *(kept[name] for name in kept.keys() - fields.keys())]))
    is_only_a_selection = all(
        id(part) in own or part is None or isinstance(part, type)
        for part in (*kept.values(), *unnamed)
    )
    lacking = {}
    for name, value in fields.items():
        if name in kept and kept[name] is value:
            continue
        if is_remade and type(value) in (int, str):
            # If the pickle has something else in its place, that is the state behind a handle.
            if id(value) in others:  # That may be another attribute with the same value.
                lacking[name] = value
            elif is_only_a_selection:
                raise TypeError(f"its own pickle lacks {name}, which may be state or a handle")
        elif type(value) in SCALARS or can_be_copied(value):
            lacking[name] = value
    return lacking


def handed_on(owner: Any, shown: Mapping[int, Any]) -> dict[str, Any]:
    """Return the attributes that its own pickle holds, and that loading might replace by copies."""
    fields = getattr(owner, "__dict__", {})
    return {k: v for k, v in fields.items() if id(v) in shown and fidelity.can_change(v)}


def has_shared_dict(value: Any) -> bool:
    """Whether anything but the object itself holds its `__dict__`."""
    fields = getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
    unshared: dict[str, Any] = {}
    return isinstance(fields, dict) and sys.getrefcount(fields) > sys.getrefcount(unshared) + 1


def only_calls_the_class(value: Any, reduced: tuple[Any, ...]) -> bool:
    """Whether its pickle would give the object as it was at first, and so lose its state."""
    kind: Any = type(value)
    is_plain = kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
    is_stateless = reduced[0] is kind and all(part is None for part in reduced[2:])
    return is_plain and is_stateless and kind.__hash__ in (None, object.__hash__)


def by_fields(value: Any) -> Any:
    """Return a reduction that copies the attributes, whatever the class says about pickling."""
    return copyreg.__newobj__, (type(value),), fields_of(value), None, None, fill_object  # type: ignore[attr-defined]
