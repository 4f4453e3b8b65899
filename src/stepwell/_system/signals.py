"""Keeps the program's signal handlers out of work that must happen whole.

Python runs a handler between any two lines of the main thread, and the handler may raise. So
Python code that changes the pool's state puts a stand-in for each handler, and runs the real ones
afterwards. The native hot path needs none of this: handlers never run within a C function.
"""

# `signal` wraps these in enum look-ups, which cost more than a small step.
import _signal  # type: ignore[import-not-found]
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from itertools import compress
from types import FrameType
from typing import Any, Self, TypeVar

from stepwell._system import interrupts, processes

T = TypeVar("T")

# Python notices a signal that comes just before it sleeps only afterwards, so waits come in slices.
LONGEST_SLEEP = 0.25

_SIGNALS = tuple(_signal.valid_signals())

_main_thread = threading.main_thread().ident
_latest: "DeferredSignals | None" = None


class DeferredSignals:
    """Handlers run at the end of the outermost of these blocks. An instance serves one block."""

    __slots__ = ("_caught", "_handlers", "deferring")

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._caught: list[int] = []
        self.deferring = False

    def __enter__(self) -> Self:
        global _latest
        if threading.get_ident() != _main_thread or (_latest and _latest.deferring):
            return self
        try:
            for number in compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
                self._handlers[number] = _signal.getsignal(number)
                interrupts.swap_handler(number, self)
        except BaseException as error:
            self.restore()
            if "main thread of the main interpreter" not in str(error):  # That one gets no signals.
                raise
        self.deferring, _latest = True, self
        return self

    def __exit__(self, *exception: object) -> None:
        if not self.deferring:
            return
        try:
            self.restore()
        except BaseException:  # From a handler that was back in its place already.
            self.restore()
            raise
        finally:
            self.deferring = False
            self._run_handlers()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        """Stand in for a handler. Outside its block it passes the signal on, so it does no harm."""
        if not self.deferring:
            self._handlers[number](number, frame)
        elif number not in self._caught:
            self._caught.append(number)

    def allowing(self, work: Callable[..., T], *args: Any) -> T:
        """Run some work within the block that is safe to leave at any point."""
        global _latest
        if not self.deferring:
            return work(*args)
        try:
            self.deferring = False
            self._run_handlers()
            return work(*args)
        finally:
            self.deferring, _latest = True, self

    def restore(self) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) is self:  # The program may have set another meanwhile.
                interrupts.swap_handler(number, handler)

    def _run_handlers(self) -> None:
        if self._caught:
            number = self._caught.pop(0)
            try:
                self._handlers[number](number, sys._getframe())
            finally:
                self._run_handlers()


class CriticalSection:
    """A reentrant lock, with signals deferred while it is held. Nothing in it may wait for long.

    Code that only reads may take `lock` alone.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._deferrals: list[DeferredSignals] = []
        _SECTIONS.add(self)

    def __enter__(self) -> None:
        deferral = DeferredSignals().__enter__()
        self.lock.acquire()
        self._deferrals.append(deferral)

    def __exit__(self, *exception: object) -> None:
        deferral = self._deferrals.pop()
        self.lock.release()
        deferral.__exit__()

    def after_fork(self) -> None:
        """Replace the lock if the thread that holds it is not in this child."""
        if self.lock.acquire(blocking=False):
            self.lock.release()
        else:
            self.lock, self._deferrals = threading.RLock(), []


def pass_on_if_from_handler(error: BaseException) -> None:
    """For an `except` that would blame the code it guards: raise what a signal handler raised."""
    if threading.get_ident() != _main_thread:
        return
    handlers = map(_signal.getsignal, _SIGNALS)
    codes = {_code_of(handler) for handler in handlers if callable(handler)}
    reworded = error.__context__ if error.__suppress_context__ else None
    for suspect in filter(None, (error, reworded)):
        if any(frame.f_code in codes for frame, _ in traceback.walk_tb(suspect.__traceback__)):
            raise suspect


def _code_of(handler: Any) -> Any:
    function = getattr(handler, "func", handler)  # Of a partial.
    return getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)


_SECTIONS: "weakref.WeakSet[CriticalSection]" = weakref.WeakSet()


def _after_fork() -> None:
    global _main_thread
    if threading.get_ident() != _main_thread and _latest and _latest.deferring:
        _latest.deferring = False  # The thread that would end that block is not in the child.
        _latest.restore()
    _main_thread = threading.get_ident()
    for section in _SECTIONS:
        section.after_fork()


processes.after_fork(_after_fork)
