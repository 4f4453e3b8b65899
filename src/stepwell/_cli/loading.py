"""From names on the command line to envs and policies, with one line for a name that is wrong."""

import importlib
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PureWindowsPath
from types import ModuleType
from typing import Any

import gymnasium

from stepwell import kernels
from stepwell._episodes.policy import Policy
from stepwell._errors import EnvError, SeveralAgents, UsageError, did_you_mean
from stepwell._sources import is_prefixed


def load_env(name: str) -> Any:
    """The factory or the `kernels.Env` that `module:factory` names; an id stays as it is."""
    _make_working_directory_importable()
    if name.endswith(".py"):
        raise UsageError(
            f"{name!r} is a file. Name the env's class or factory in it: "
            f"{_in_place_of(name, 'make_env')}."
        )
    module_name, colon, rest = name.rpartition(":")
    if not colon or is_prefixed(name):
        return name
    module = _import(module_name, name)
    is_path = all(part.isidentifier() for part in rest.split("."))
    is_id = any(spec.name == rest for spec in gymnasium.registry.values())
    if not is_path or (is_id and not hasattr(module, rest)):
        return name
    return _find(module, rest, name, kernels.Env)


def load_policy(name: str | None) -> Policy | None:
    if name is None:
        return None
    _make_working_directory_importable()
    module_name, _, rest = name.rpartition(":")
    if not module_name or not rest or name.endswith(".py"):
        raise UsageError(
            f"--policy must be module:function, such as my_agent:act, not {name!r}. "
            "Leave it out for random actions."
        )
    return _find(_import(module_name, name), rest, name)


@contextmanager
def building(name: str) -> Iterator[None]:
    """Where an env cannot be built because of the command line, say so without a traceback."""
    try:
        yield
    except EnvError as error:
        cause = error.__cause__
        if isinstance(cause, SeveralAgents):
            raise UsageError(
                f"{name!r} has several agents, and this command takes envs of one. "
                "`stepwell run` plays it."
            ) from None
        if isinstance(cause, ImportError):
            advice = "Install what it needs."
        elif isinstance(cause, TypeError) and " argument" in str(cause):
            advice = "Give it the arguments that it takes with --kwargs."
        elif isinstance(cause, UsageError | gymnasium.error.Error):
            advice = ""
        else:
            raise
        reason = str(cause).partition(" was raised from the environment creator")[0].rstrip(".")
        raise UsageError(f"cannot build {name!r}: {reason}. {advice}") from None


def _make_working_directory_importable() -> None:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())


def _import(module_name: str, name: str) -> ModuleType:
    if not all(module_name.split(".")) or re.search(r"[/\\]|\.py$", module_name):
        guess = _in_place_of(module_name, name.rpartition(":")[2])
        raise UsageError(f"{name!r} must start with a module, not with a path. Write {guess}.")
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise _broken(module_name, error, "Install what it needs.") from None
        package, dot, _ = str(error.name).rpartition(".")
        folders = getattr(sys.modules.get(package), "__path__", []) if package else [os.getcwd()]
        nearby = (module.name for module in pkgutil.iter_modules(folders, package + dot))
        guess = did_you_mean(module_name, nearby)
        advice = guess or "Install it, or run this in the folder that has it."
        raise UsageError(f"there is no module {module_name!r} for {name!r}. {advice}") from None
    except (Exception, SystemExit) as error:
        advice = f'For the traceback, run: python -c "import {module_name}"'
        raise _broken(module_name, error, advice) from None


def _in_place_of(path: str, attribute: str) -> str:
    """What to write for an attribute of the module that a path most likely stands for."""
    file = PureWindowsPath(path.removesuffix(".py"))  # It takes both kinds of slash.
    if file.anchor or ".." in file.parts:
        return f"{file.name}:{attribute}, and run this in the folder that has it"
    return f"{'.'.join(file.parts).strip('.') or 'my_module'}:{attribute}"


def _broken(module_name: str, error: BaseException, advice: str) -> UsageError:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    # A SyntaxError's text has the place, and its traceback has not.
    where = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
    return UsageError(
        f"importing {module_name!r} raised {type(error).__name__}: {error}{where}. {advice}"
    )


def _find(module: ModuleType, path: str, name: str, *other_kinds: type) -> Callable[..., Any]:
    found: Any = module
    for part in path.split("."):
        if not hasattr(found, part):
            public = [n for n in dir(found) if n[0] != "_" and callable(getattr(found, n, None))]
            listed = ", ".join(public[:8]) or "no function"
            advice = did_you_mean(part, public) or f"It has: {listed}."
            raise UsageError(f"{module.__name__!r} has no {path!r}. {advice}")
        found = getattr(found, part)
    if not (callable(found) or isinstance(found, other_kinds)):
        raise UsageError(f"{name!r} is {found!r:.60}. Name a function or a class.")
    return found  # type: ignore[no-any-return]
