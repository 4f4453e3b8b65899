"""Keeps what a call imports as it runs from counting against its time limit."""

import importlib
import os
import threading
import time
from contextlib import suppress
from importlib.machinery import ModuleSpec
from typing import Any

from stepwell._system import monotonic
from stepwell._transport.row_writer import RowWriter
from stepwell._transport.status import SINCE

_MOST_SECONDS = 60.0  # For all imports of one call, so that one that hangs is still ended.


class ImportCredit:
    """Moves the start of the call's clock forward by the time that its imports take.

    A file that is newer than this process gets no credit, since a model may have written it.
    """

    def __init__(self, writer: RowWriter) -> None:
        self._writer, self._born, self._left = writer, time.time(), 0.0
        # No public hook sees the end of every import.
        machinery: Any = vars(importlib)["_bootstrap"]
        self._load = vars(machinery)["_load_unlocked"]
        vars(machinery)["_load_unlocked"] = self._load_on_credit

    def renew(self) -> None:
        self._left = _MOST_SECONDS

    def _load_on_credit(self, spec: ModuleSpec) -> Any:
        is_in_call = self._left > 0 and threading.current_thread() is threading.main_thread()
        if not is_in_call or self._is_new(spec):
            return self._load(spec)
        credit, self._left = self._left, 0.0  # That covers the imports within this one.
        since, began = self._writer.status[SINCE], monotonic()
        self._writer.status[SINCE] = since + credit
        try:
            return self._load(spec)
        finally:
            used = min(monotonic() - began, credit)
            self._writer.status[SINCE], self._left = since + used, credit - used

    def revoke(self) -> None:
        self._left = 0.0

    def _is_new(self, spec: ModuleSpec) -> bool:
        with suppress(OSError):
            return spec.has_location and os.path.getmtime(str(spec.origin)) > self._born
        return False
