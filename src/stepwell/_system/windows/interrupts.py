"""Ctrl-C and Ctrl-Break, which are all the signals that reach a process from outside."""

# `signal` wraps this in enum look-ups, which cost more than a small step.
import _signal  # type: ignore[import-not-found]
import signal
import sys
from contextlib import nullcontext

assert sys.platform == "win32"

swap_handler = _signal.signal
all_blocked = nullcontext  # A signal comes in a thread of its own, and breaks no system call.


def handled_here() -> set[int]:
    return set()


def outlive(handled: set[int], caller: int | None) -> None:
    """Ctrl-Break reaches all processes of a console. If it ends the caller, this one ends too."""
    for number in (signal.SIGINT, signal.SIGBREAK):
        signal.signal(number, lambda number, frame: None)
