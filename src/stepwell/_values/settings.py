"""Carries what a program has set in its own modules to a worker, which imports them afresh."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from types import ModuleType
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from stepwell._errors import warn
from stepwell._values.merging import Merge
from stepwell._values.user_modules import (
    Execute,
    ImportHook,
    being_imported,
    find_by_file,
    user_modules,
)
from stepwell._values.variables import (
    Branch,
    Mark,
    Place,
    Reader,
    differences,
    value_of,
)

P = ParamSpec("P")
T = TypeVar("T")

_WITHOUT_WORKER_ENV = "STEPWELL_WITHOUT_WORKER_ENV"
_SCOUT = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from stepwell._values.settings import Scout; Scout().run()"
)


class Settings(NamedTuple):
    """The public plain values of the user's modules, and the interpreter's own settings."""

    files: dict[str, str]
    modules: dict[str, bytes]  # A pickled copy of each, which only a worker that needs it loads.
    interpreter: tuple[int, int, dict[str, Any]]
    file_sizes: dict[str, int]

    @classmethod
    def here(cls) -> "Settings":
        modules, running = user_modules(), being_imported()
        modules = {name: module for name, module in modules.items() if name not in running}
        reader = Reader(modules, running)
        # The handler of NumPy's other two modes stays behind.
        errors = {what: how for what, how in np.geterr().items() if how not in ("call", "log")}
        return cls(
            {name: str(module.__file__) for name, module in modules.items()},
            {name: pickle.dumps(reader.namespace(vars(each))) for name, each in modules.items()},
            (sys.get_int_max_str_digits(), sys.getrecursionlimit(), errors),
            {name: _first_file_size(each) for name, each in modules.items()},
        )

    def apply(self) -> None:
        """In a worker: to its modules, now or as it imports them.

        A later call sets only what the caller has changed since the one before.
        """
        _receiver.receive(self)

    def around(self, function: Callable[P, T], *, but_arrays: bool = False) -> Callable[P, T]:
        """In a worker: `function`, with these settings in force only while it runs.

        They reach the modules that are imported by now. A changed value that is too large to be
        sent is refused, `but_arrays` if the caller compares those itself.
        """
        merge = _receiver.overlay(self)
        merge.swap()
        merge.refuse_stale(but_arrays=but_arrays)
        if not merge.changed:
            return function

        def with_settings(*args: P.args, **kwargs: P.kwargs) -> T:
            merge.swap()
            try:
                return function(*args, **kwargs)
            finally:
                merge.swap()

        return with_settings


_file_sizes: dict[str, tuple[object, int]] = {}


def _first_file_size(module: ModuleType) -> int:
    """The size that its file had when this was first asked after its latest import or reload."""
    spec, size = _file_sizes.get(module.__name__, (Mark.ABSENT, 0))
    if spec is not module.__spec__:
        size = os.path.getsize(path) if os.path.isfile(path := str(module.__file__)) else 0
        _file_sizes[module.__name__] = module.__spec__, size
    return size


def note_worker_env(own: Mapping[str, str]) -> dict[str, str]:
    """A further environment variable, which tells a worker what it would have without `own`."""
    usual = {name: os.environ.get(name) for name in own if os.environ.get(name) != own[name]}
    # As `os.environ` will list them, which on Windows is in capitals.
    usual = {os.environ.decodekey(os.environ.encodekey(name)): usual[name] for name in usual}
    return {_WITHOUT_WORKER_ENV: json.dumps(usual)} if usual else {}


class ReceivedSettings:
    """Pickled in a worker, this gives that worker's settings to the process that loads it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_from_worker, (_receiver.settings, _receiver.usual_environment)


def _receive_from_worker(settings: Settings, usual_environment: dict[str, str | None]) -> None:
    _receiver.usual_environment |= usual_environment
    find_by_file(settings.files, first=False)
    settings.apply()


@contextmanager
def naming_carried_settings() -> Iterator[None]:
    """Add their names to an exception. Their values may be secrets."""
    try:
        yield
    except Exception as error:
        if names := ", ".join(_receiver.merge.changed):
            error.add_note(
                f"The worker took these settings from your program: {names}. "
                "Begin a name with an underscore to have each process keep its own."
            )
        raise
    refuse_stale_settings()


def refuse_stale_settings() -> None:
    """Once a worker's set-up is over, raise for what it lacks: now, and at any later import."""
    _receiver.is_set_up = True
    _receiver.merge.refuse_stale()


@contextmanager
def without_repeats() -> Iterator[None]:
    """For code that the caller has run too, and that may append to a list what it has been sent."""
    grown = _receiver.merge.grown
    grown[:] = [(items, start, end) for items, start, end in grown if len(items) == end]
    yield
    for items, start, end in grown:
        copies = list(map(Reader(_receiver.settings.files).copy, items))
        if all(each in copies[start:end] for each in copies[end:]):
            del items[end:]


class _Receiver:
    """A worker's side."""

    def __init__(self) -> None:
        self.settings = Settings({}, {}, (-1, -1, {}), {})
        self.is_set_up = False
        self._names: set[str] = set()
        self._own: set[Place] = set()
        self._edited: set[str] = set()
        self.merge = Merge(self._names, self._own, edited=self._edited)
        self._hook = ImportHook(self._names, self._execute)
        self.usual_environment: dict[str, str | None] = {}
        self._applied: dict[str, Branch] = {}
        self._imported: list[ModuleType] | None = None  # Within an import of the user's.

    def receive(self, settings: Settings) -> None:
        if settings.interpreter != self.settings.interpreter:
            digits, depth, errors = settings.interpreter
            sys.set_int_max_str_digits(digits)
            sys.setrecursionlimit(depth)
            np.seterr(**errors)
        self.usual_environment |= json.loads(os.environ.pop(_WITHOUT_WORKER_ENV, "{}"))
        self._hook.install()
        earlier = self.merge
        self.merge, self.settings = self.overlay(settings), settings
        self.merge.stale |= earlier.stale
        self.merge.unfilled |= earlier.unfilled
        self._names.clear()
        self._names.update(settings.modules)
        for name in self._names.intersection(sys.modules):
            self._applied[name] = pickle.loads(settings.modules[name])

    def overlay(self, settings: Settings) -> Merge:
        """Set what the caller has changed in the modules that are imported."""
        merge = Merge(settings.files, self._own, edited=self._edited)
        names = [name for name in settings.modules if name in sys.modules]
        if any(settings.modules[name] != self.settings.modules.get(name) for name in names):
            # What is set may import further ones.
            waiting = dict(settings.modules)
            while name := next(filter(sys.modules.__contains__, waiting), None):
                module, wanted = sys.modules[name], pickle.loads(waiting.pop(name))
                if name not in self._applied:
                    self._examine(module, wanted, settings)
                merge.into(module, wanted, self._applied.get(name), (name,))
        return merge

    def _execute(self, execute: Execute, module: ModuleType) -> None:
        """Dicts and lists are filled only when the outermost import is over.

        Otherwise a module that registers itself in another would find its entry there already.
        """
        if self._imported is not None:
            execute(module)
            self._on_executed(module)
            self._imported.append(module)
            return
        imported: list[ModuleType] = []
        try:
            self._imported = imported
            with without_repeats():
                self._execute(execute, module)
        finally:
            self._imported = None
            package, _, child = module.__name__.rpartition(".")
            if imported and package in sys.modules:  # What is set may import a module that uses it.
                setattr(sys.modules[package], child, module)
            for each in imported:
                self.merge.into(each, self._applied[each.__name__], None, (each.__name__,))
        if self.is_set_up:
            self.merge.refuse_stale()

    def _on_executed(self, module: ModuleType) -> None:
        """Its leaves are set at once, since its importer may compute something from them."""
        name = module.__name__
        self._applied[name] = wanted = pickle.loads(self.settings.modules[name])
        if self._examine(module, wanted, self.settings):
            self.merge.of_leaves().into(module, wanted, None, (name,))

    def _examine(self, module: ModuleType, wanted: Branch, settings: Settings) -> bool:
        """Whether it differs. Note what follows from `worker_env`, or from where its file lies."""
        name, found = module.__name__, Reader(settings.files).namespace(vars(module))
        if found == wanted:
            return False
        if _first_file_size(module) != settings.file_sizes[name]:
            self._edited.add(name)
        ours, theirs = PurePath(str(module.__file__)), PurePath(settings.files[name])
        while ours.name == theirs.name != "":
            ours, theirs = ours.parent, theirs.parent
        if ours != theirs:  # As on another machine.
            for place, here, there in differences(found, wanted, (name,)):
                if str(value_of(here)).replace(str(ours), str(theirs)) == str(value_of(there)):
                    self._own.add(place)
        if self.usual_environment:
            usual = self._scout(name, settings)
            self._own.update(place for place, _, _ in differences(found, usual, (name,)))
        return True

    def _scout(self, name: str, settings: Settings) -> Any:
        """The module as a process without `worker_env` imports it."""
        variables = {**os.environ, **self.usual_environment}
        with tempfile.TemporaryFile() as file:  # What the import starts could hold a pipe open.
            subprocess.run(
                [sys.executable, "-c", _SCOUT, *sys.path],
                input=pickle.dumps((settings, name, sys.argv)),
                env={key: value for key, value in variables.items() if value is not None},
                stdout=file,
                stderr=subprocess.DEVNULL,
                check=False,
            )
            file.seek(0)
            if copy := file.read():
                return pickle.loads(copy)
        warn(
            f"{name} cannot be imported without worker_env, so its values stay the worker's own. "
            "Pass a function that sets them as initializer=."
        )
        return Mark.OPAQUE


class Scout(_Receiver):
    """The program that writes one module's copy to its output, as soon as that has been run."""

    def run(self) -> None:
        settings, self._name, sys.argv = pickle.load(sys.stdin.buffer)
        self._output = os.dup(1)
        os.dup2(2, 1)
        find_by_file(settings.files, first=False)
        self.receive(settings)
        __import__(self._name)

    def _on_executed(self, module: ModuleType) -> None:
        if module.__name__ == self._name:
            with open(self._output, "wb") as file:
                pickle.dump(Reader(self.settings.files).namespace(vars(module)), file)
            os._exit(0)
        super()._on_executed(module)


_receiver = _Receiver()
