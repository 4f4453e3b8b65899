"""Runs the manual's Python blocks. Those of one page run in order, as one script."""

import re

import pytest

from tests.support.processes import ROOT, run_script


def _code(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    )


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
