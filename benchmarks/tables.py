"""Markdown tables, and their places in the docs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from stepwell._bench.race import Rate

DOCS = Path(__file__).parents[1] / "docs"


class Figure(NamedTuple):
    """A row of the table that the smaller suites share."""

    job: str
    ours: object
    peer: str = ""
    theirs: object = ""
    ratio: str = ""


def beside(job: str, ours: Rate, peer: str, theirs: Rate) -> Figure:
    return Figure(job, ours, peer, theirs, f"{ours.ratio_to(theirs):.2f}")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return _rows([header, ["---"] * len(header), *rows])


def _rows(rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def markdown(suite: str, report: str | Sequence[Figure]) -> str:
    return report if isinstance(report, str) else _rows((f"`{suite}`", *row) for row in report)


def _find(suite: str) -> tuple[Path, re.Match[str]]:
    """Its report stands between `<!-- suite -->` and `<!-- /suite -->`, or in rows of its name."""
    marked = rf"(?s)(?<=<!-- {suite} -->\n).*?(?=<!-- /{suite} -->)"
    places = [(page, marked) for page in DOCS.rglob("*.md")]
    for page, place in [*places, (DOCS / "performance.md", rf"(?m)(^\| `{suite}` \|.*\n)+")]:
        if found := re.search(place, page.read_text()):
            return page, found
    raise SystemExit(f"no page under docs/ has the marks or the rows of {suite}")


def publish(suite: str, report: str) -> None:
    page, found = _find(suite)
    page.write_text(f"{found.string[: found.start()]}{report}\n{found.string[found.end() :]}")


def published_row(suite: str, name: str) -> dict[str, str]:
    """The cells, by column, of the row called `name` in a suite's first table."""
    lines = _find(suite)[1][0].splitlines()
    header, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return dict(zip(header, next(row for row in rows if row[:1] == [name]), strict=True))
