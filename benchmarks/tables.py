"""Markdown tables, and their places in the docs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def publish(suite: str, report: str) -> None:
    """Put a report between `<!-- suite -->` and `<!-- /suite -->`, wherever the docs have those."""
    place = re.compile(rf"(?<=<!-- {suite} -->\n).*?(?=<!-- /{suite} -->)", re.DOTALL)
    for page in DOCS.rglob("*.md"):
        text, found = place.subn(lambda _: report + "\n", page.read_text())
        if found:
            page.write_text(text)
            return
    raise SystemExit(f"no page under docs/ has the marks <!-- {suite} --> and <!-- /{suite} -->")
