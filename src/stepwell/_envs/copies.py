"""Notices an edit of a value that was read from an env in a worker, which would reach no env."""

import pickle
from contextlib import suppress
from typing import Any

from stepwell._errors import UsageError
from stepwell._values.variables import Mark, Reader, shape_of


class HandedOut:
    """The copies that were read since the env's last step or reset, the latest for each name."""

    def __init__(self, owner: str = "env", instead: str = "within pool.call()") -> None:
        self._owner, self._instead = owner, instead
        self._copies: dict[str, tuple[Any, Any]] = {}

    def note(self, name: str, value: Any) -> None:
        self._copies[name] = value, _fingerprint(value)

    def forget(self, name: str) -> None:
        self._copies.pop(name, None)

    def check(self, only: str | None = None) -> None:
        """Raise, once, if a copy has been changed."""
        for name in [name for name in self._copies if only in (None, name)]:
            value, fingerprint = self._copies.pop(name)
            if _fingerprint(value) != fingerprint:
                raise UsageError(
                    f"{self._owner}.{name} was changed in place, but it is a copy, so the "
                    f"{self._owner} has not seen that. Assign it, as in {self._owner}.{name} = "
                    f"value, or change it {self._instead}."
                )


def _fingerprint(value: Any) -> Any:
    """Return what changes with an edit of the value, but not with its private caches."""
    copy = Reader({type(value).__module__} if getattr(value, "__dict__", None) else ()).copy(value)
    if copy is Mark.OPAQUE or shape_of(value) == "tuple":
        with suppress(Exception):
            return pickle.dumps(value)
    return copy
