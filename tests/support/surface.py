"""Spells out the public surface of modules, to compare with a committed list."""

import ast
import dataclasses
import importlib
import inspect
import os

MADE_BY_STEPWELL = {"Batch", "Episode", "Evaluation", "Rollout"}


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def _is_ours(thing):
    return getattr(thing, "__module__", "").startswith("stepwell")


def _attributes_set_by(kind):
    for node in ast.walk(ast.parse(inspect.getsource(kind))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if getattr(node.value, "id", None) == "self":
                yield node.attr


def _names_in(kind):
    ours = [base for base in kind.__mro__ if _is_ours(base)]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    names |= {name for base in ours for name in _attributes_set_by(base)}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return sorted(name for name in names if not name.startswith("_"))


def members_of(kind, path):
    for name in _names_in(kind):
        value = inspect.getattr_static(kind, name, None)
        yield f"{path}.{name}{_signature(value) if inspect.isfunction(value) else ''}"


def surface(module_name):
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__):
        thing, path = getattr(module, name), f"{module_name}.{name}"
        if inspect.isclass(thing):
            is_public = not inspect.isabstract(thing) and name not in MADE_BY_STEPWELL
            made = is_public and _is_ours(thing.__init__)
            yield f"{path}{_signature(thing.__init__) if made else ''}"
            yield from members_of(thing, path)
            if issubclass(thing, Exception):
                bases = thing.__mro__[1 : thing.__mro__.index(Exception)]
                yield from (f"{path} is caught as {base.__name__}" for base in bases)
        else:
            yield path + (_signature(thing) if callable(thing) else "")


def assert_pinned(lines, path):
    """`STEPWELL_PIN=1 pytest` rewrites the list. `test_releases.py` says what may not change."""
    if os.environ.get("STEPWELL_PIN"):
        path.write_text("".join(f"{line}\n" for line in lines))
    assert lines == path.read_text().splitlines()
