"""A progress bar on stderr."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from stepwell._system import monotonic

T = TypeVar("T")

_REFRESH_SECONDS = 0.1


@contextmanager
def counted(episodes: Iterable[T], total: int | None, *, shown: bool) -> Iterator[Iterable[T]]:
    """Give the same episodes. If `shown`, a bar counts them for as long as the block lasts."""
    if not shown:
        yield episodes
        return
    from rich import progress  # It takes as long to import as the rest of stepwell.
    from rich.console import Console

    columns = (
        progress.TextColumn("episodes"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    # Rich would move what is printed to the bar's stream, even out of a pipe.
    with progress.Progress(
        *columns,
        console=console,
        auto_refresh=False,  # Seats would take its thread for one that may yet play.
        transient=console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("", total=total)

        def tracked() -> Iterator[T]:
            refreshed = monotonic()
            for episode in episodes:
                yield episode
                bar.advance(task)
                if monotonic() - refreshed > _REFRESH_SECONDS:
                    bar.refresh()
                    refreshed = monotonic()

        yield tracked()
