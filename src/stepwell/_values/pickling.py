"""Pickling for users' values."""

import contextlib
import io
import pickle
import sys
import weakref
from contextvars import ContextVar
from functools import cache, cached_property, lru_cache, partial
from pkgutil import resolve_name
from types import CodeType, FunctionType
from typing import Any, Generic, TypeVar

import cloudpickle
import numpy as np

from stepwell._errors import UsageError
from stepwell._system.signals import pass_on_if_from_handler
from stepwell._values.initializer import on_arrival

T = TypeVar("T")

_WITH_SETTER = 6  # The length of a reduction that ends with the function that sets its state.
# The classes that have travelled by value. This process defined those that left before they came.
_DEFINED_HERE: "weakref.WeakKeyDictionary[type, bool]" = weakref.WeakKeyDictionary()
_GLOBAL_GENERATORS = {
    id(resolve_name(name)): name for name in ("random:_inst", "numpy.random.mtrand:_rand")
}
_CACHED: Any = type(cache(len))
_RENEW_CLASSES = ContextVar("renew_classes", default=True)


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, but for four things that it does.

    It may drop the file name of code, which leaves a traceback without its lines. It copies
    the global generators. When a class comes back to the process that defined it, it
    overwrites the class with that copy. It cannot send a script's cached functions.
    """

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            return _make_code, (*self.dispatch_table[CodeType](value), value.co_filename)
        if is_global_generator(value):  # As in a script's `from random import randint`.
            return resolve_name, (_GLOBAL_GENERATORS[id(value)],)
        if type(value) is cached_property:  # It has a lock before Python 3.12.
            return cached_property, (value.func,), {"attrname": value.attrname}
        if type(value) is _CACHED and not _can_be_imported(value):
            parameters = value.cache_parameters()
            return _make_cached, (value.__wrapped__, parameters["maxsize"], parameters["typed"])
        if isinstance(value, type | FunctionType):
            _send_orphan_by_value(value.__module__)
        reduced = super().reducer_override(value)
        if type(value) is FunctionType and type(reduced) is tuple and len(reduced) == _WITH_SETTER:
            return *reduced[:-1], partial(_fill_function, reduced[-1])
        if isinstance(value, type) and type(reduced) is tuple and len(reduced) == _WITH_SETTER:
            _DEFINED_HERE.setdefault(value, True)
            return *reduced[:-1], partial(_fill_class, reduced[-1])
        return reduced


def is_global_generator(value: Any) -> bool:
    return id(value) in _GLOBAL_GENERATORS


def _can_be_imported(function: Any) -> bool:
    module, name = function.__module__, getattr(function, "__qualname__", "<")
    by_value = "__main__", *cloudpickle.list_registry_pickle_by_value()
    return module not in by_value and "<" not in name


def _make_cached(function: Any, maxsize: int | None, typed: bool) -> Any:
    return lru_cache(maxsize, typed)(function)


def _fill_class(set_state: Any, kind: type, state: Any) -> None:
    is_new = kind not in _DEFINED_HERE
    if not _DEFINED_HERE.setdefault(kind, False) and (is_new or _RENEW_CLASSES.get()):
        set_state(kind, state)
        on_arrival(kind)


def _fill_function(set_state: Any, function: FunctionType, state: Any) -> None:
    set_state(function, state)
    on_arrival(function)


def _send_orphan_by_value(name: str | None) -> None:
    """Send a module by value if it cannot be imported, as `plugins.maze` with no `plugins`."""
    if name in sys.modules and name.partition(".")[0] not in sys.modules:
        cloudpickle.register_pickle_by_value(sys.modules[name])


def _make_code(make: Any, arguments: tuple[Any, ...], filename: str) -> Any:
    return make(*arguments).replace(co_filename=filename)


def holds_code(pickled: bytes) -> bool:
    return _make_code.__name__.encode() in pickled


def dump_by_value(value: Any, pickler: type[ValuePickler] = ValuePickler) -> bytes:
    """Pickle anything that can be: lambdas, closures and the classes of the main script too."""
    file = io.BytesIO()
    pickler(file).dump(value)
    return file.getvalue()


class Sealed(Generic[T]):
    """A user's value on its way to or from a worker.

    It is pickled at once, so the sender hears if it cannot be. It is unpickled only in `open`,
    so a value that cannot be loaded fails its own request and not the channel.
    """

    __slots__ = ("_content", "_remote")

    def __init__(
        self, value: T, *, remote: bool, pickler: type[ValuePickler] = ValuePickler
    ) -> None:
        self._remote = remote
        self._content: Any = dump_by_value(value, pickler) if remote else value

    @classmethod
    def of_pickle(cls, pickled: bytes) -> "Sealed[Any]":
        sealed: Sealed[Any] = Sealed(pickled, remote=False)
        sealed._remote = True
        return sealed

    def pickled(self) -> bytes:
        content: bytes = self._content if self._remote else dump_by_value(self._content)
        return content

    def size(self) -> int:
        """Return about how many bytes it keeps alive, without pickling it."""
        return _size_of(self._content, 3)

    def open(self, *, renew_classes: bool = False, result_of: str | None = None) -> T:
        """Return the value.

        A class that came by value before keeps its attributes and globals, unless it is renewed.
        What an env returned as the `result_of` a call raises `Unloadable` if it cannot be loaded.
        """
        value: T = self._content
        if self._remote:
            token = _RENEW_CLASSES.set(renew_classes)
            try:
                file, what = io.BytesIO(self._content), f"a result of {result_of}"
                value = load_result(file, what) if result_of else pickle.load(file)
            finally:
                _RENEW_CLASSES.reset(token)
        return value


def _size_of(value: Any, depth: int) -> int:
    if isinstance(value, partial):
        parts = [*value.args, *value.keywords.values()]
    else:
        parts = [*value.values()] if type(value) is dict else value
    if depth and type(parts) in (list, tuple):
        return sum(_size_of(part, depth - 1) for part in parts)
    return value.nbytes if isinstance(value, np.ndarray) else sys.getsizeof(value, 0)


def seal(
    value: T, what: str, *, remote: bool, pickler: type[ValuePickler] = ValuePickler
) -> Sealed[T]:
    """Seal an argument of the caller's, or refuse it by the name `what`."""
    try:
        return Sealed(value, remote=remote, pickler=pickler)
    except Exception as error:
        pass_on_if_from_handler(error)
        raise UsageError(
            f"{what} cannot be pickled for a worker ({type(error).__name__}: {error}). "
            "Make such objects inside the env, or use backend='thread' or 'inline'."
        ) from error


def dump_result(value: Any) -> bytes:
    """Pickle what an env returned: the fast way if that works, by value if not."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        pass_on_if_from_handler(error)
        return dump_by_value(value)


class Unloadable(Exception):
    """A value that a worker has pickled cannot be unpickled. The text goes after "returned"."""


class _Unpickler(pickle.Unpickler):
    latest = "value"

    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith(("numpy", "cloudpickle", "copyreg", "builtins", "stepwell.")):
            self.latest = name
        return super().find_class(module, name)


def load_result(file: io.BytesIO, what: str) -> Any:
    """Unpickle the next of an env's values, which the error calls `what`."""
    start = file.tell()
    try:
        return pickle.load(file)
    except Exception as error:
        pass_on_if_from_handler(error)
        file.seek(start)
        culprit = _Unpickler(file)
        with contextlib.suppress(Exception):
            culprit.load()
        raise Unloadable(
            f"{what} with a {culprit.latest} that was pickled but cannot be unpickled here "
            f"({type(error).__name__}: {error}). Mend its class, or return plain data."
        ) from error
