"""Signals: swapping their handlers, blocking them, and a worker's part in those of its job."""

# `signal` wraps these in enum look-ups, which cost more than a small step.
import _signal  # type: ignore[import-not-found]
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stepwell._system.posix import read_kernel_file

assert sys.platform != "win32"

_SIGNALS = tuple(_signal.valid_signals())
_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_size_t * 64  # Room for any system's `struct sigaction`.


def swap_handler(number: int, handler: Any) -> None:
    """Change Python's handler alone. C code may have put its own in front, as faulthandler does."""
    action = _Action()
    _sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


@contextmanager
def all_blocked() -> Iterator[None]:
    """A process or thread that is started meanwhile begins with every signal blocked."""
    before = _signal.pthread_sigmask(_signal.SIG_BLOCK, [])
    try:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _SIGNALS)
        yield
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, before)


def _named(names: str) -> set[int]:
    return {int(each) for name in names.split() if (each := getattr(signal, f"SIG{name}", None))}


# A program often installs its handler for one of these only once it has a pool to save.
_SENT_TO_JOBS = _named("HUP INT QUIT TERM USR1 USR2 ALRM XCPU")
# These report a fault of the process itself, or do not end it. The last asks for last words.
_LEFT_ALONE = _named("SEGV BUS FPE ILL ABRT TRAP SYS CHLD CONT TSTP TTIN TTOU URG WINCH VTALRM")


def _handled_by(pid: int) -> set[int]:
    """The signals that a process catches or ignores, in C too. Empty if that cannot be told."""
    lines = read_kernel_file(f"/proc/{pid}/status").splitlines()
    masks = [int(line[7:], 16) for line in lines if line.startswith((b"SigCgt:", b"SigIgn:"))]
    return {bit + 1 for mask in masks for bit in range(mask.bit_length()) if mask >> bit & 1}


def handled_here() -> set[int]:
    """Return the signals that this process handles, for its workers to `outlive`."""
    valid = {int(number) for number in signal.valid_signals()}
    in_python = {number for number in valid if callable(signal.getsignal(number))}
    return ((in_python | _handled_by(os.getpid())) & valid) - _LEFT_ALONE


def outlive(handled: set[int], caller: int | None) -> None:
    """Let this worker outlive the signals that its caller handles, now or later. Call it once.

    A scheduler warns every process of a job at once, and the caller then needs its workers for a
    checkpoint. They catch such a signal and do nothing. To ignore or block it would be less code,
    but an env's children would inherit that.
    """
    handled = handled | {signal.SIGINT}

    def on_signal(number: int, frame: object) -> None:
        if number not in handled and not (caller and number in _handled_by(caller)):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    caught = [n for n in handled | _SENT_TO_JOBS if signal.getsignal(n) is not signal.SIG_IGN]
    for number in caught:
        signal.signal(number, on_signal)
        signal.siginterrupt(number, number not in handled)
    _restore_in_forks(caught, on_signal)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _restore_in_forks(caught: list[int], handler: object) -> None:
    """Restore the defaults in forks. Signals are blocked meanwhile, so that none is lost."""
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, caught)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        for number in caught:
            if signal.getsignal(number) is handler:
                is_ctrl_c = number == signal.SIGINT
                signal.signal(number, signal.default_int_handler if is_ctrl_c else signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)
