"""The user's own modules: which they are, how a worker finds them, and a hook on their import."""

import operator
import os
import site
import sys
import traceback
from collections.abc import Callable, Container, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import ModuleType
from typing import Any

Execute = Callable[[ModuleType], None]

_last_look: tuple[list[ModuleType], dict[str, ModuleType]] = [], {}


def user_modules() -> dict[str, ModuleType]:
    """The loaded modules that have a source file outside Python's library and site-packages."""
    global _last_look  # To list them anew would double the time of a short `parallel_map`.
    modules, (seen, found) = sys.modules.copy(), _last_look
    if len(modules) != len(seen) or not all(map(operator.is_, modules.values(), seen)):
        _last_look = _, found = list(modules.values()), _own_among(modules)
    return dict(found)


def _own_among(modules: Mapping[str, ModuleType]) -> dict[str, ModuleType]:
    folders = [os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages()]
    # On Windows `site` also lists the environment's own folder, which may be the project's.
    folders = [folder for folder in folders if folder not in site.PREFIXES]
    libraries = tuple(os.path.normcase(os.path.join(folder, "")) for folder in folders)
    installed = os.path.normcase("/site-packages/")
    found = {}
    for name, module in modules.items():
        # A lazy module would be loaded by a look at its attributes.
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if (
            isinstance(file, str)
            and not (path := os.path.normcase(file)).startswith(libraries)
            and file.endswith(".py")
            and installed not in path
            and name.partition(".")[0] not in ("__main__", "__mp_main__", "stepwell")
            and name == vars(module).get("__name__")
        ):
            found[name] = module
    return found


def being_imported() -> set[str]:
    """Return the modules whose import is under way.

    A worker must not import them, since it would run the code that has started it.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return {str(f.f_globals.get("__name__")) for f in frames if f.f_code.co_name == "<module>"}


def find_by_file(files: Mapping[str, str], *, first: bool) -> None:
    """Have each of these modules come from its file: `first`, or only if it is not on the path."""
    sys.meta_path.insert(0 if first else len(sys.meta_path), _FileFinder(files))


class _FileFinder:
    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        file = self._files.get(name)
        return spec_from_file_location(name, file) if file and os.path.isfile(file) else None


class ImportHook:
    """Has `instead(execute, module)` run the code of each module in `names`, at its import."""

    def __init__(
        self, names: Container[str], instead: Callable[[Execute, ModuleType], None]
    ) -> None:
        self._names, self._instead = names, instead

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in later)), None)
        if spec is not None and isinstance(loader := spec.loader, SourceFileLoader):

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                self._instead(loader.exec_module, module)

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
