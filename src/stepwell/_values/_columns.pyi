from collections.abc import Sequence
from typing import Any

from stepwell._values.spaces import Array

def take(columns: Sequence[Array], positions: Array, /) -> list[Array]: ...
def put(arrays: Sequence[Array], index: Any, columns: Sequence[Array], /) -> None: ...
