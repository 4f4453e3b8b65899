"""Where the commands write: text for people, or one JSON object and nothing else."""

import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import numpy as np
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from stepwell._system import filesystem

LABEL_WIDTH = 8
_PIPED_WIDTH = 100
# What would steer a terminal, turn the text around, or fail to encode.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Line breaks and tabs stay. Other control characters are spelt as Python spells them."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class _TextConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def print_error(text: str) -> None:
    print("error:", printable(text), file=sys.stderr)


def console() -> Console:
    """Text is printed as it is: ids and messages may hold markup, or a terminal's escapes."""
    width = None if sys.stdout.isatty() else _PIPED_WIDTH
    return _TextConsole(markup=False, emoji=False, highlight=False, width=width)


@contextmanager
def stdout_kept_clean(wanted: bool) -> Iterator[None]:
    """Send to stderr whatever an env, a policy, a C library or a worker prints."""
    if not wanted:
        yield
        return
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        filesystem.flush_c_streams()
        os.dup2(original, 1)
        os.close(original)


def print_table(out: Console, table: Table) -> None:
    """With an empty line after it, and without the spaces that Rich pads lines with."""
    with out.capture() as captured:
        out.print(table, "")
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n", flush=True)


def print_json(facts: dict[str, Any]) -> None:
    print(json.dumps(_finite(facts), allow_nan=False))


def _finite(value: Any) -> Any:
    """JSON has neither NaN nor infinity, so they become null."""
    if isinstance(value, np.ndarray | np.generic):
        return _finite(value.tolist())
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def figure(number: Any) -> str:
    """Four digits, or all that stand before the point: 0.1235, 22.65, 12,346."""
    if np.ndim(number):
        return f"[{'  '.join(map(figure, number))}]"
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e12 else f"{number:.4g}"


@contextmanager
def status(text: str) -> Iterator[Callable[[str], None]]:
    """Say on a terminal what is going on, and yield a function that changes the words.

    A spinner would need a thread, and take time from what is being measured.
    """
    terminal = Console(stderr=True)
    if not terminal.is_terminal or terminal.is_dumb_terminal:
        yield lambda text: None
        return
    with Live(
        console=terminal,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as live:

        def update(text: str) -> None:
            live.update(Text(f"{text} ...", "dim"), refresh=True)

        update(text)
        yield update
