from typing import Any

from stepwell._transport.results import Results
from stepwell._values.spaces import Array

def put_actions(
    actions: Any, column: Array, ids: Array, numbers: Array, bounds: Array | None, /
) -> bool: ...
def take(
    ids: Array, was_reset: Array | None, leaves: list[Array], /, *arrays: Array
) -> tuple[list[Array], tuple[Array, Array, Array] | None, Results] | None: ...
