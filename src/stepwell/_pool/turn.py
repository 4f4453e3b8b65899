"""One call's hold on the pool: the lock is held, and Ctrl-C is put off, except while it waits.

Ctrl-C can land between any two lines. The bookkeeping is brief and must happen whole, so an
interrupt is kept until the call next waits or returns. Waits change nothing, and are safe to leave.
"""

# `signal` wraps these in enum look-ups, which cost more than a small step.
import _signal  # type: ignore[import-not-found]
import os
import threading
from collections.abc import Callable
from signal import SIGINT
from threading import get_ident, main_thread
from types import FrameType
from typing import Any, Self, TypeVar

T = TypeVar("T")

_main_thread = main_thread().ident


def _note_fork() -> None:
    global _main_thread
    _main_thread = get_ident()


os.register_at_fork(after_in_child=_note_fork)


class Turn:
    __slots__ = ("_handler", "_interrupted", "_lock", "_waiting")

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self._handler: Any = None  # The program's own, while ours stands in for it.
        self._interrupted = self._waiting = False

    def __enter__(self) -> Self:
        if get_ident() == _main_thread and callable(handler := _signal.getsignal(SIGINT)):
            self._handler = handler
            try:
                _signal.signal(SIGINT, self)
            except ValueError:  # An embedded interpreter, which gets no signals.
                self._handler = None
        self._lock.acquire()
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
        if self._handler is not None:
            replaced = _signal.signal(SIGINT, self._handler)
            if replaced is not self:  # The program has set another handler meanwhile.
                _signal.signal(SIGINT, replaced)
            self.deliver_interrupt()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        """Handle SIGINT."""
        if not self._waiting:
            self._interrupted = True
            return
        self._waiting = False  # A second Ctrl-C must not land in the clean-up after this one.
        self._handler(number, frame)
        self._waiting = True

    def deliver_interrupt(self) -> None:
        if self._interrupted:
            self._interrupted = False
            self._handler(SIGINT, None)

    def outside(self, wait: Callable[..., T], *args: Any) -> T:
        """Run `wait` without the lock and open to Ctrl-C."""
        self.deliver_interrupt()
        self._lock.release()
        try:
            self._waiting = True
            return wait(*args)
        finally:
            self._waiting = False
            self._lock.acquire()
