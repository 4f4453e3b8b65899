"""What an editor and a type checker are told is true."""

import inspect
import pkgutil
from pathlib import Path

import pytest

import stepwell
from stepwell.compat._adapted import PoolOptions
from tests.support.processes import run_script
from tests.support.surface import surface


def test_the_typed_program_runs(tmp_path):
    result = run_script(tmp_path, Path(__file__).with_name("program.py").read_text())
    assert result.returncode == 0, result.stderr


def test_the_adapters_take_every_option_of_the_pool():
    options = inspect.get_annotations(stepwell.Pool.__init__)
    del options["env"], options["autoreset"], options["return"]
    assert inspect.get_annotations(PoolOptions) == options


@pytest.mark.parametrize("module", ["stepwell", "stepwell.kernels"])
def test_every_public_name_is_described(module):
    lacking = []
    for line in surface(module):
        path = line.partition("(")[0].partition(" ")[0]
        owner, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(owner)
        value = getattr(owner, name, None)
        is_listed = any(f" {name}: " in str(base.__doc__) for base in getattr(owner, "__mro__", ()))
        can_have_one = callable(value) or inspect.ismodule(value) or isinstance(value, property)
        if not (is_listed or (can_have_one and inspect.getdoc(value))):
            lacking.append(path)
    assert lacking == []
