"""The modules' variables that one pickle of a state refers to by name."""

import enum
import pickle
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from stepwell._state.copying import fidelity
from stepwell._state.copying.variables import Name, Variables, fingerprint

_PROTOCOL = 5


class NamedVariables:
    """Numbers them, and adds copies for the case that they have changed by the restore.

    `names` has the variables by their ids, and is None if the pickle may refer to none. Those whose
    ids are in `unnamed` have to be copied.
    """

    def __init__(
        self, variables: Variables, names: Mapping[int, str] | None, unnamed: Container[int]
    ) -> None:
        self.names = {key: name for key, name in (names or {}).items() if key not in unnamed}
        self.member_ids = () if names is None else variables.member_ids
        self._variables, self._unnamed = variables, unnamed
        self._numbered: list[tuple[Name, Any]] = []
        self._without_copy: set[int] = set()
        self._parts: list[tuple[Any, set[int]]] = []  # Each one, with the ids of what it holds.

    def refer(self, value: Any) -> tuple[str, int] | None:
        """Return the persistent id of a variable or of a member of one, if it should have one."""
        if id(value) in self._unnamed or isinstance(value, enum.Enum):
            return None
        variable = self.names.get(id(value))
        if not (name := (variable, []) if variable else self._variables.name_of_member(value)):
            return None
        self._numbered.append((name, value))
        return "variable", len(self._numbered) - 1

    def dump(
        self, copy_alone: Callable[[Any], tuple[bytes, bool] | None], known: Iterable[int]
    ) -> tuple[bytes | None, bool]:
        """Return the pickle of their names, checksums and copies, and whether it has bytecode."""
        if not self._numbered:
            return None, False
        names, values = zip(*self._numbered, strict=True)
        checksums = [*map(fingerprint, values)]
        # A bare object cannot change, and has no copy.
        copy = copy_alone([None if type(value) is object else value for value in values])
        if copy is None or None in checksums:
            culprits = [
                value
                for value, checksum in zip(values, checksums, strict=True)
                if checksum is None or not (type(value) is object or copy_alone(value))
            ]
            self._without_copy = set(map(id, culprits or values))
            return None, False
        parts = [fidelity.hidden_parts([value], {}, known) for value in values]
        self._parts = list(zip(values, parts, strict=True))
        holders = Counter(key for keys in parts for key in keys)
        sharing = {n for n, keys in enumerate(parts) if any(holders[key] > 1 for key in keys)}
        blob, has_code = copy
        return pickle.dumps((names, checksums, sharing, blob), _PROTOCOL), has_code

    def needing_copies(self, pickled: Callable[[], Mapping[int, Any]]) -> set[int]:
        """After `dump`, return the ids of those that a name cannot stand for.

        They have no copy of their own, or share a part with what was `pickled`.
        """
        sharing = (value for value, parts in self._parts if parts and pickled().keys() & parts)
        return self._without_copy.union(map(id, sharing))
