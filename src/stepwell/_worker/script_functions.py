"""Lets an env hand the functions and classes of the user's script to `multiprocessing`.

`multiprocessing` pickles them by name, and a worker's `__main__` has no such names: the script is
never run again, and its env arrived by value. So they travel on by value. Nor does a spawned child
run the script, so it is sent the settings that the script has made in its modules.
"""

import gc
import io
import os
import pickle
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, cast

from stepwell._values.pickling import ValuePickler
from stepwell._values.settings import ReceivedSettings

Namespace = dict[str, Any]

# In a child: the globals of the script's functions, by their `id` in the sender.
_namespaces: dict[int, Namespace] = {}
_worker_pid: int | None = None


def send_by_value() -> None:
    """Have `multiprocessing` pickle the script's functions by value. A worker calls this once."""
    global _worker_pid
    _worker_pid = os.getpid()
    _install()


def _install() -> None:
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign]


def _reduce(pickler: pickle.Pickler, value: Any) -> Any:
    if isinstance(value, BaseProcess):  # The settings are loaded before all that it refers to.
        make, arguments, *state = cast(
            tuple[Any, ...], value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        )
        return _load_process, (ReceivedSettings(), make, arguments), *state
    if not isinstance(value, FunctionType | type) or value.__module__ != "__main__":
        return NotImplemented
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return _load, (file.getvalue(),)


def _load_process(settings: None, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    _install()  # A spawned child starts afresh, and may have children of its own.
    return make(*arguments)


def _load(blob: bytes) -> Any:
    _install()  # Whoever loads the script's objects may have to return them.
    unpickler = _Unpickler(io.BytesIO(blob))
    value = unpickler.load()
    for namespace, earlier in unpickler.earlier:
        namespace.update(earlier)
    return value


class _Pickler(ValuePickler):
    def persistent_id(self, value: Any) -> int | None:
        if type(value) is dict and value.get("__name__") == "__main__":
            return next((key for key, stub in self.globals_ref.items() if stub is value), None)
        return None


class _Unpickler(pickle.Unpickler):
    """Gives the functions that reach one child the same globals, and keeps what it set in them.

    Otherwise a task would not see what its pool's initializer has prepared.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.earlier: list[tuple[Namespace, Namespace]] = []
        self._known = {} if os.getpid() == _worker_pid else _namespaces

    def persistent_load(self, key: int) -> Namespace:
        if key not in self._known:
            inherited = _inherited_namespace(key) if self._known is _namespaces else None
            self._known[key] = inherited or {"__name__": "__main__"}
        namespace = self._known[key]
        if all(namespace is not seen for seen, _ in self.earlier):
            self.earlier.append((namespace, dict(namespace)))
        return namespace


def _inherited_namespace(key: int) -> Namespace | None:
    """Find the sender's own globals, which a forked child has at the same address."""
    for value in gc.get_objects():
        if type(value) is FunctionType and id(value.__globals__) == key:
            return value.__globals__ if value.__module__ == "__main__" else None
    return None
