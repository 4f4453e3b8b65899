"""Packs and loads the leaves of actions and observations that travel as pickles."""

import copy
import io
from typing import Any

from stepwell._errors import EnvError
from stepwell._pool.faults import Fault
from stepwell._pool.rows import Rows
from stepwell._transport.board import Copied
from stepwell._values.pickling import Sealed, Unloadable, load_result, seal
from stepwell._values.spaces import Array, Layout, object_column


def seal_objects(rows: Rows, columns: list[Array], *, remote: bool) -> dict[int, Sealed[Any]]:
    """Pickle the leaves of each row's action that have no place on the board."""
    by_row = zip(*(column for column in columns if column.dtype.kind == "O"), strict=True)
    return {
        row: seal(list(parts if remote else copy.deepcopy(parts)), "an action", remote=remote)
        for row, parts in zip(rows.numbers.tolist(), by_row, strict=True)
    }


def read_columns(layout: Layout, copied: Copied, rows: Array) -> list[Array]:
    """Return a column for each leaf of the observations, with the pickled ones loaded."""
    if not layout.has_pickled:
        return copied.arrays
    blobs = copied.objects
    values = [_load(layout, row, blobs[at]) for at, row in enumerate(rows.tolist()) if blobs]
    arrays = iter(copied.arrays)
    return [
        object_column([row[place] for row in values]) if leaf.pickled else next(arrays)
        for place, leaf in enumerate(layout.leaves)
    ]


def _load(layout: Layout, row: int, blob: bytes) -> list[Any]:
    """Load a row's pickled leaves. The list has None for each of the others."""
    file = io.BytesIO(blob)
    try:
        return [
            load_result(file, leaf.label("obs")) if leaf.pickled else None for leaf in layout.leaves
        ]
    except Unloadable as error:
        raise UnreadableRow(row, Fault(EnvError, f"{{env}} returned {error}", row, "")) from None


class UnreadableRow(Exception):
    """An observation cannot be unpickled. The arguments are its row and the fault."""
