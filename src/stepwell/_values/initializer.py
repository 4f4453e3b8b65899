"""Makes what a pool's `initializer` sets in the user's script hold for the script's envs too.

The script's functions and classes reach a worker by value, and each pickle brings its own copy of
their globals and attributes. So what the initializer changes in its copy is set in later ones.
"""

import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

Holder = FunctionType | type

_changes: dict[str | type, dict[str, Any]] = {}  # By the module's name, or by the class.
_arrivals: list[list[Holder]] = []  # Has a list while the initializer is unpickled.


def on_arrival(holder: Holder) -> None:
    """Apply the initializer's changes to a function or class that has just come by value."""
    for arrived in _arrivals:
        arrived.append(holder)
    for name, value in _changes.get(_key(holder), {}).items():
        if isinstance(holder, type):
            setattr(holder, name, value)
        else:
            holder.__globals__[name] = value


def initialize(
    unpickle: Callable[[], Callable[[], object]], scope: Callable[[], AbstractContextManager[None]]
) -> None:
    """Run the initializer, within `scope`."""
    _arrivals.append([])
    try:
        initializer = unpickle()
    finally:
        variables = {_key(each): _variables(each) for each in _arrivals.pop()}
    before = {
        (key, name): (value, _fingerprint(value))
        for key, named in variables.items()
        for name, value in named.items()
    }
    with scope():
        initializer()
    for key, named in variables.items():
        for name, value in named.items():
            old, fingerprint = before.get((key, name), (object(), None))
            is_changed = value is not old or _fingerprint(value) != fingerprint
            if is_changed and not name.startswith("__"):
                _changes.setdefault(key, {})[name] = value


def _key(holder: Holder) -> str | type:
    return holder if isinstance(holder, type) else str(holder.__globals__.get("__name__"))


def _variables(holder: Holder) -> Any:
    return vars(holder) if isinstance(holder, type) else holder.__globals__


def _fingerprint(value: Any) -> object:
    """Return a hash that shows a change in place, of the fields if the value has no pickle."""
    if isinstance(value, Holder):
        return None
    for each in (value, getattr(value, "__dict__", None)):
        try:
            return hash(pickle.dumps(each))
        except Exception:
            continue
    return None
