"""The manual's code runs, and its links lead somewhere."""

import re

import pytest

from tests.support.docs import assert_page_runs, pages_for
from tests.support.processes import ROOT, run_script


@pytest.mark.slow
@pages_for(None)
def test_page(page, tmp_path):
    assert_page_runs(page, tmp_path)


def _anchors(page):
    """What GitHub makes of a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links():
    links = [
        (page.name, page.parent / path if path else page, anchor)
        for page in [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8"))
    ]
    assert links
    broken = [
        (name, target.name, anchor)
        for name, target, anchor in links
        if not target.exists() or (anchor and anchor not in _anchors(target))
    ]
    assert broken == []


def test_async_rounds_example(tmp_path):
    result = run_script(
        tmp_path, (ROOT / "examples/async_rounds.py").read_text("utf-8"), "--rounds", 3
    )
    assert result.stdout.count("mean return") == 3, result.stderr
