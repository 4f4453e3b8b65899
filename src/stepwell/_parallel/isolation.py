"""`isolate`: a class whose instances each live in a process of their own."""

import asyncio
import copy
import dis
import inspect
import pickle
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from typing import Any, ClassVar, Self, TypeVar, cast

from stepwell._envs.copies import HandedOut
from stepwell._errors import Closed, UsageError, did_you_mean
from stepwell._parallel import jobs
from stepwell._parallel.host import Outcome
from stepwell._parallel.hosts import Death, Hosts, error_of, pack
from stepwell._pool.arguments import check_bounds, check_seconds, check_type

T = TypeVar("T")

# Python looks these up on the class, so `__getattr__` cannot pass them on.
_OPERATORS = "bool call contains delitem getitem iter len setitem str"


def isolate(
    cls: type[T],
    *,
    call_timeout: float | None = None,
    if_lost: Mapping[str, Any] | None = None,
    scratch: bool = False,
    memory_limit: float | None = None,
    initializer: Callable[[], object] | None = None,
) -> type[T]:
    """Return a class with the public methods of `cls`, whose instances each live in a process.

    The process ends when the instance is dropped, or its `with` block is left. Public attributes
    are read and set there. A method's own exception arrives as it is. After a hang or a crash the
    object is lost: calls raise `EnvTimeout` or `WorkerDied`, until `reset` builds it again.
    A type checker takes the result for `cls`, and so accepts `with` only if `cls` has `__enter__`.

    Args:
        cls: The class. The arguments and results of its constructor and methods are pickled.
        call_timeout: Seconds for the constructor and for each call. Then the process is killed.
        if_lost: What these methods or attributes give, in place of the error of a lost object.
        scratch: Whether each process has a temporary directory of its own, which goes with it.
        memory_limit: Bytes for a process and its descendants. Past that it is killed.
        initializer: Called with no arguments in each process, before the object is built.
    """
    if not isinstance(cls, type):
        raise UsageError(f"isolate takes a class, not {cls!r:.80}.")
    check_type(if_lost, "if_lost", Mapping, "a dict from the names of methods to values")
    check_type(initializer, "initializer", Callable, "a function that takes no arguments")
    for name in {*(if_lost or ())} - (known := _public_names(cls)):
        raise UsageError(
            f"if_lost names {name!r}, which is no public method or attribute of {cls.__name__}. "
            f"{did_you_mean(str(name), known)}".rstrip()
        )
    options = {**check_bounds(scratch, memory_limit)._asdict(), "initializer": initializer}
    limit = check_seconds(call_timeout, "call_timeout")
    start = partial(_Process, cls, limit, dict(if_lost or {}), options)

    def construct(self: _Isolated, /, *args: Any, **kwargs: Any) -> None:
        vars(self)["_process"] = start(args, kwargs)

    namespace: dict[str, Any] = {
        "__module__": cls.__module__,
        "__doc__": cls.__doc__,
        "_class": cls,
    }
    namespace |= {"__qualname__": cls.__qualname__, "__init__": _like(cls.__init__, construct)}
    for name in filter(_is_public, dir(cls)):
        member = inspect.getattr_static(cls, name, None)
        if isinstance(member, staticmethod | classmethod):
            namespace[name] = _OfTheClass(cls, name)
        elif inspect.isroutine(getattr(cls, name, None)) and callable(getattr(cls, name)):
            namespace[name] = _method(name, getattr(cls, name))
    for name in (f"__{operator}__" for operator in _OPERATORS.split()):
        if any(vars(base).get(name) for base in cls.__mro__[:-1]):
            namespace[name] = _method(name, getattr(cls, name))
    return cast("type[T]", _IsolatedClass(cls.__name__, (_Isolated,), namespace))


def _is_public(name: str) -> bool:
    return not name.startswith("_")


def _public_names(cls: type) -> set[str]:
    """Return the class's members, and the attributes that its methods assign."""
    names = set(dir(cls))
    for _, function in inspect.getmembers_static(cls, inspect.isfunction):
        code = dis.get_instructions(inspect.unwrap(function))
        names.update(each.argval for each in code if each.opname == "STORE_ATTR")
    return set(filter(_is_public, names))


def _like(original: Any, function: Any) -> Any:
    """Give `function` the name, signature and docstring of `original`."""
    return wraps(original, updated=())(function)


def _method(name: str, original: Any) -> Any:
    def method(self: _Isolated, /, *args: Any, **kwargs: Any) -> Any:
        return self._process.call(name, args, kwargs)

    async def async_method(self: _Isolated, /, *args: Any, **kwargs: Any) -> Any:
        process = self._process
        return await asyncio.wrap_future(process.thread.submit(process.call, name, args, kwargs))

    return _like(original, async_method if inspect.iscoroutinefunction(original) else method)


class _OfTheClass:
    """A static method or a class method. It runs in a process only if called on an instance."""

    def __init__(self, cls: type, name: str) -> None:
        self._cls, self._name = cls, name

    def __get__(self, instance: "_Isolated | None", owner: type | None = None) -> Any:
        original = getattr(self._cls, self._name)
        if instance is None:
            return original
        return _like(original, partial(_method(self._name, original), instance))


class _IsolatedClass(type):
    """Refuses the changes to a class that its instances' processes would not see."""

    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        if any(isinstance(base, _IsolatedClass) for base in bases):
            raise UsageError(
                f"{name} cannot inherit from an isolated class, whose processes would not have its "
                "methods. Inherit from the original class, and isolate the subclass."
            )
        super().__init__(name, bases, namespace)

    def __setattr__(cls, name: str, value: Any) -> None:
        if _is_public(name) and not (callable(value) or isinstance(value, _OfTheClass)):
            raise UsageError(
                f"{cls.__name__} is isolated, so its instances would not see {name!r}. Set it on "
                "each instance, or on the original class before they are made."
            )
        super().__setattr__(name, value)


class _Isolated:
    """The base of the classes that `isolate` makes. Trainers offer public names to the model."""

    _class: ClassVar[type]
    _process: "_Process"

    def __getattr__(self, name: str) -> Any:
        if not _is_public(name):
            raise AttributeError(f"{type(self).__name__} is isolated, and hides {name!r}")
        is_method, value = self._process.read(name)
        return partial(_method(name, None), self) if is_method else value

    def __setattr__(self, name: str, value: Any) -> None:
        self._process.write(name, value)

    def __enter__(self) -> Self:
        try:
            if hasattr(self._class, "__enter__"):
                self._process.call("__enter__", (), {})
        except BaseException:
            self._process.close()
            raise
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        try:
            if hasattr(self._class, "__exit__") and not self._process.loss:
                return self._process.call("__exit__", (kind, error, None), {})
            return None
        finally:
            self._process.close()

    def __reduce__(self) -> Any:
        raise UsageError(
            f"an isolated {type(self).__name__} cannot be pickled or copied: its process belongs "
            "to this one. Pass the class, and make the instance where it is used."
        )


class _Process:
    """The process of one object. Calls from several threads take turns.

    Attributes:
        loss: While the object is lost, how its process ended and the message for that.
        thread: Waits for the calls of `async def` methods, from the first of them.
    """

    def __init__(
        self,
        cls: type,
        limit: float | None,
        if_lost: dict[str, Any],
        options: dict[str, Any],
        args: Any,
        kwargs: Any,
    ) -> None:
        self._cls, self._limit, self._if_lost = cls, limit, if_lost
        self._factory = pack(partial(cls, *args, **kwargs), f"{cls.__name__}, with its arguments,")
        self._lock = threading.Lock()
        self._is_closed = False
        self._copies = HandedOut("object", "in a method")
        self.loss: tuple[Death, str] | None = None
        self.thread = ThreadPoolExecutor(1)
        self._hosts = Hosts(1, **options)
        try:
            self._hosts.limit_calls(limit)
            self._open(self._build(), f"{cls.__name__}()")
        except BaseException:
            self.close()
            raise

    def call(self, name: str, args: Any, kwargs: Any) -> Any:
        what = f"{name}()"
        arguments = pack((args, kwargs), f"the arguments of {what}")
        request = what, jobs.act, jobs.call_method, name, arguments
        with self._lock:
            self._copies.check()
            outcome = self._ask(*request)
            if name == "reset" and isinstance(outcome, Death) and not outcome.had_begun:
                outcome = self._build()
                if isinstance(outcome, bytes):
                    outcome = self._ask(*request)
            if isinstance(outcome, Death) and name in self._if_lost:
                return copy.deepcopy(self._if_lost[name])
            return self._open(outcome, what)

    def read(self, name: str) -> Any:
        what = f"reading {name}"
        with self._lock:
            self._copies.check(name)
            outcome = self._ask(what, jobs.act, jobs.read_attribute, name, pickle.dumps(()))
            if isinstance(outcome, Death) and name in self._if_lost:
                return False, copy.deepcopy(self._if_lost[name])
            is_method, value = self._open(outcome, what)
            self._copies.note(name, value)
            return is_method, value

    def write(self, name: str, value: Any) -> None:
        what, arguments = f"setting {name}", pack((value,), f"the value for {name}")
        with self._lock:
            self._copies.forget(name)
            self._open(self._ask(what, jobs.act, setattr, name, arguments), what)

    def close(self) -> None:
        self._is_closed = True
        self._hosts.close()

    def _build(self) -> Outcome | Death:
        """If the constructor raises, the object stays lost."""
        loss, self.loss = self.loss, None
        outcome = self._ask(f"{self._cls.__name__}()", jobs.build, self._factory)
        if not isinstance(outcome, bytes | Death):
            self.loss = loss
        return outcome

    def _ask(self, what: str, *request: Any) -> Outcome | Death:
        if self._is_closed:
            raise Closed(f"this {self._cls.__name__} ended with its `with` block. Make a new one.")
        if self.loss:
            return self.loss[0]._replace(had_begun=False)
        try:
            self._hosts.start(0, *request)
            while not (ended := self._hosts.wait()):
                pass
        except BaseException:  # After Ctrl-C the call must not run on, with nobody to time it.
            if not self._is_closed:
                self.loss = Death("was killed"), f"{what} was interrupted"
                self._hosts.stop()
            raise
        if isinstance(outcome := ended[0], Death):
            when = f"in {what}" if outcome.had_begun else f"before {what}"
            late = f"{what} timed out after {self._limit or 0:g} s"
            self.loss = (
                outcome,
                late if outcome.timed_out else f"the process {outcome.ending} {when}",
            )
        return outcome

    def _open(self, outcome: Outcome | Death, what: str) -> Any:
        if isinstance(outcome, bytes):
            return pickle.loads(outcome)
        if not isinstance(outcome, Death):
            raise error_of(outcome, what)
        assert self.loss is not None
        until = " until it is reset" if hasattr(self._cls, "reset") else ""
        raise outcome.error(f"{self.loss[1]}, so {self._cls.__name__} is lost{until}.")
