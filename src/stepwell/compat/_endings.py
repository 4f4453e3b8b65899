"""The last step of the rows that ended and were reset, which other libraries put in the infos."""

from collections.abc import Iterator
from typing import Any

from stepwell._batch import Batch, finals_of, layout_of
from stepwell._values.infos import Info


def endings(batch: Batch) -> Iterator[tuple[int, Any, Info]]:
    """Yield the position, last observation and last info of each such row."""
    if (finals := finals_of(batch)) is not None:
        positions, columns, infos = finals
        for row, position in enumerate(positions.tolist()):
            yield position, layout_of(batch).row(columns, row), infos[row]
