"""Looks into an env without slowing it down.

Before Python 3.13, an object whose `__dict__` has once been read loses the interpreter's fast
access to its attributes. That costs CartPole an eighth of each step, or more.
"""

import gc
import inspect
import sys
from types import FunctionType
from typing import Any


def own_attribute(owner: Any, name: str) -> Any:
    """Return an attribute, or None, without running a property or `__getattr__`."""
    declared = getattr(type(owner), name, None)
    if declared is not None and inspect.isdatadescriptor(declared):
        return None
    if hasattr(declared, "__get__") and type(declared) is not FunctionType:
        return getattr(owner, "__dict__", {}).get(name)
    try:
        return object.__getattribute__(owner, name)
    except AttributeError:
        return None


def own_values(owner: Any) -> list[Any]:
    """Return the values of an object's attributes, without making its `__dict__`."""
    held = [each for each in gc.get_referents(owner) if each is not type(owner)]
    has_a_dict = len(held) == 1 and type(held[0]) is dict
    return list(held[0].values()) if has_a_dict else held


def restore_speed(owner: Any) -> None:
    """Undo most of the cost of `vars(owner)`, by a new dict that shares no keys with the class."""
    # If anything else holds the dict, it has to stay the same one.
    if sys.version_info < (3, 13) and sys.getrefcount(vars(owner)) == 2:
        if type(vars(owner)) is dict:
            object.__setattr__(owner, "__dict__", dict(vars(owner)))
