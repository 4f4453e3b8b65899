"""Runs the manual's Python blocks. Those of one page run in order, as one script.

A `diff` block is applied, and its result is part of that script.
"""

import re

import pytest

from tests.support.processes import ROOT, run_script


def _code(page):
    blocks = re.findall(r"(?ms)^```(python|diff)\n(.*?)^```", page.read_text("utf-8"))
    return "\n".join(text if kind == "python" else _applied(text) for kind, text in blocks)


def _applied(diff):
    return "".join(f"{line[1:]}\n" for line in diff.splitlines() if not line.startswith("-"))


def _environment(page):
    mark = re.match(r"<!-- env: (\w+) -->", page.read_text("utf-8"))
    return mark and mark[1]


def pages_for(environment):
    """Parametrises `page`. A page names its nox environment in its first line; None is the core."""
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    chosen = [page for page in pages if _environment(page) == environment and _code(page)]
    assert chosen
    return pytest.mark.parametrize(
        "page", chosen, ids=lambda page: page.relative_to(ROOT).as_posix()
    )


def assert_page_runs(page, folder, **options):
    result = run_script(folder, _code(page), **options)
    assert result.returncode == 0, result.stderr
