"""The public names, signatures, flags and JSON keys. No change to them goes unseen."""

import json
import pkgutil
import re

import typer

import stepwell
import stepwell.compat
from stepwell._agents.seat import Seat
from stepwell._aio.env import AcquiredEnv, Holding
from stepwell._cli import _app
from stepwell._pool.stats import Stats
from stepwell.compat.envpool._gym import GymnasiumEnvPool
from tests.support.processes import ROOT
from tests.support.stores import command
from tests.support.surface import assert_pinned, members_of, surface

PINS = ROOT / "tests" / "surface"
LIGHT_ADAPTERS = [f"stepwell.compat.{name}" for name in ("envpool", "gym", "gymnasium")]


def test_public_modules():
    found = [
        module.name
        for package in (stepwell, stepwell.compat)
        for module in pkgutil.iter_modules(package.__path__)
        if not module.name.startswith("_")
    ]
    assert found == ["compat", "kernels", "dm_env", "envpool", "gym", "gymnasium", "sb3"]


def test_names_and_signatures():
    modules = ["stepwell", "stepwell.kernels", *LIGHT_ADAPTERS]
    lines = [line for module in modules for line in surface(module)]
    returned = {"stats()": Stats, "seat()": Seat, "envpool.make()": GymnasiumEnvPool}
    returned |= {"acquire()": Holding, "acquire() as env": AcquiredEnv}
    lines += [line for call, kind in returned.items() for line in members_of(kind, call)]
    assert_pinned(lines, PINS / "python.txt")


def test_the_reference_has_every_name():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in stepwell.__all__ if f"`{name}" not in reference] == []


def test_flags_and_json_keys(capsys, tmp_path):
    small = {
        "run": ["CartPole-v1", "--episodes", 2, "--backend", "inline", "--out", tmp_path / "store"],
        "show": [tmp_path / "store"],
        "check": ["CartPole-v1"],
        "bench": ["CartPole-v1", "--num-envs", 1, "--max-envs", 1, "--seconds", 0.1],
    }
    lines = [
        f"{name} {flag}(default={getattr(option.default, 'value', option.default)!r})"
        for name, each in typer.main.get_command(_app).commands.items()
        for option in each.params
        for flag in option.opts
        if flag.startswith("--")
    ]
    for name, arguments in small.items():
        for key, value in json.loads(command(capsys, name, *arguments, "--json")[1]).items():
            inner = value[0] if key in ("findings", "trials") else ()
            lines += [f"{name} JSON {key}", *(f"{name} JSON {key}.{each}" for each in inner)]
    stepwell.EpisodeStore(tmp_path / "store")[:1].to_jsonl(tmp_path / "line")
    lines += [f"to_jsonl JSON {key}" for key in json.loads((tmp_path / "line").read_text())]
    assert_pinned(lines, PINS / "command_line.txt")


def test_no_client_reaches_through_the_driver():
    """`lint-imports` sees imports, but not these attributes."""
    package = ROOT / "src" / "stepwell"
    outside = [path for path in package.rglob("*.py") if package / "_pool" not in path.parents]
    inner = re.compile(r"driver\.(board|dispatch|ledger|supervisor|wait_loop)\b")
    assert [path.name for path in outside if inner.search(path.read_text("utf-8"))] == []
