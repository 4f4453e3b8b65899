"""The manual's code runs, and its links lead somewhere."""

import re

import pytest

from tests.support.docs import assert_page_runs, pages_for
from tests.support.processes import ROOT, run_script


@pytest.mark.slow
@pages_for(None)
def test_page(page, tmp_path):
    assert_page_runs(page, tmp_path)


def test_links():
    pages = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
    links = [
        (page, target)
        for page in pages
        for target in re.findall(r"\[[^]\n]*\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text("utf-8"))
    ]
    assert links
    assert [(page.name, to) for page, to in links if not (page.parent / to).exists()] == []


def test_async_rounds_example(tmp_path):
    result = run_script(
        tmp_path, (ROOT / "examples/async_rounds.py").read_text("utf-8"), "--rounds", 3
    )
    assert result.stdout.count("mean return") == 3, result.stderr
