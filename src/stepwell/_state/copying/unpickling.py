"""Loads the pickle of an env's state, and finds what it refers to."""

import io
import pickle
import pkgutil
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import MemberDescriptorType
from typing import Any

from stepwell._state.copying import emulators, sets
from stepwell._state.copying.surroundings import Surroundings, shared
from stepwell._state.copying.variables import Name, fingerprint
from stepwell._values.stored_names import PLACES, PREFIX

# Each system can make only its own kind of `Path`, so the other's is translated.
_FOREIGN_PATHS = {"PosixPath": PurePosixPath, "WindowsPath": PureWindowsPath}
del _FOREIGN_PATHS[type(Path()).__name__]


@cache
def _stored_code(name: str) -> Any:
    return pkgutil.resolve_name(PREFIX + PLACES[name])


class StateUnpickler(pickle.Unpickler):
    """Loads a state and changes no env. The caller then gives `emulators` to `emulators.load`."""

    def __init__(
        self,
        blob: bytes,
        around: Surroundings,
        gaps: Sequence[Any] = (),
        variables: bytes | None = None,
    ) -> None:
        self._file, self._size = io.BytesIO(blob), len(blob)
        super().__init__(self._file)
        self.emulators: list[tuple[Any, bytes, int]] = []
        self._around, self._gaps = around, gaps
        self._numbered = self._load_variables(*pickle.loads(variables)) if variables else []
        self._variables: dict[str, Any] = {}

    def load(self) -> Any:
        value = super().load()
        for layout in super().load() if self._file.tell() < self._size else ():
            sets.arrange(*layout)
        return value

    def _load_variables(
        self, names: Sequence[Name], checksums: list[int], sharing: set[int], blob: bytes
    ) -> list[Any]:
        """Return each variable, or its copy if it has changed. Those that share parts go alike."""
        values = [self._around.variables.get(*name) for name in names]
        changed = {n for n, value in enumerate(values) if fingerprint(value) != checksums[n]}
        copies = StateUnpickler(blob, self._around).load() if changed else []
        for number in changed | sharing if changed & sharing else changed:
            if copies[number] is None:
                raise pickle.UnpicklingError(f"the env's code no longer has {names[number][0]}")
            values[number] = copies[number]
        return values

    def find_class(self, module: str, name: str) -> Any:
        if isinstance(own := self._around.code.get((module, name)), type):
            return own
        if module.partition(".")[0] == "pathlib" and (foreign := _FOREIGN_PATHS.get(name)):
            return lambda *parts: Path(foreign(*parts).as_posix())
        # The script that saved the env may be an imported module here.
        for layer in reversed([*self._around.layers.values()]) if module == "__main__" else ():
            with suppress(AttributeError, ImportError):
                return super().find_class(type(layer).__module__, name)
        return super().find_class(module, name)

    def persistent_load(self, reference: Any) -> Any:
        around = self._around
        match reference:
            case "stepwell", name:
                return _stored_code(name)
            case "layer", place:
                return around.layers[place]
            case "fields", place:
                return vars(around.layers[place])
            case "class", module, name:
                return around.code.get((module, name)) or self.find_class(module, name)
            case "shared", name:
                return shared()[name]
            case "variable", number:
                return self._numbered[number]
            case "module variable", name, checksum, copy:  # As format 1 has them.
                if name not in self._variables:
                    self._variables[name] = self._variable(name, checksum, copy)
                return self._variables[name]
            case "asset", key if key in around.assets:
                return around.assets[key]
            case "asset", _:
                raise pickle.UnpicklingError("this env was built with other meshes or textures")
            case ("gaps",):
                return self._gaps
            case "ale", place, name, state, action:
                ale = emulators.bare(getattr(around.layers[place], name))
                self.emulators.append((ale, state, action))
                return ale
        raise pickle.UnpicklingError(f"unknown reference {reference!r:.60}")

    def _variable(self, name: str, checksum: int, copy: bytes | None) -> Any:
        if fingerprint(value := self._around.variables.get(name)) == checksum:
            return value
        if copy is None:
            raise pickle.UnpicklingError(f"the env's code no longer has {name}")
        return StateUnpickler(copy, self._around).load()


# Stored pickles call these.


def fill_object(empty: Any, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if isinstance(getattr(type(empty), name, None), MemberDescriptorType):  # A slot.
            object.__setattr__(empty, name, value)
        else:
            vars(empty)[name] = value


def adopt_fields(empty: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    object.__setattr__(empty, "__dict__", state[0])
    fill_object(empty, state[1])


def set_state(empty: Any, states: tuple[Any, dict[str, Any]]) -> None:
    """Do what `pickle` does with a state, and then undo any copying of the attributes."""
    state, handed = states
    if state is not None and hasattr(empty, "__setstate__"):
        empty.__setstate__(state)
    else:
        for fields in state if isinstance(state, tuple) else [state]:
            fill_object(empty, fields or {})
    fill_object(empty, handed)
