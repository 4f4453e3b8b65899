"""Markdown tables, and their places in the docs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _find(suite: str) -> tuple[Path, re.Match[str]]:
    """A suite's report stands between `<!-- suite -->` and `<!-- /suite -->`."""
    place = re.compile(rf"(?<=<!-- {suite} -->\n).*?(?=<!-- /{suite} -->)", re.DOTALL)
    for page in DOCS.rglob("*.md"):
        if found := place.search(page.read_text()):
            return page, found
    raise SystemExit(f"no page under docs/ has the marks <!-- {suite} --> and <!-- /{suite} -->")


def publish(suite: str, report: str) -> None:
    page, found = _find(suite)
    page.write_text(f"{found.string[: found.start()]}{report}\n{found.string[found.end() :]}")


def published_row(suite: str, name: str) -> dict[str, str]:
    """The cells, by column, of the row called `name` in a suite's first table."""
    lines = _find(suite)[1][0].splitlines()
    header, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return dict(zip(header, next(row for row in rows if row[:1] == [name]), strict=True))
