"""Where a worker stands, learned without disturbing its env.

A signal would break a system call that the env waits in, and `faulthandler` reads the frames of
running threads, which can crash. So a thread of the worker answers, under the GIL. An env that
keeps the GIL can be looked at only as its worker dies, by its last words.
"""

import _thread
import contextlib
import gc
import socket
import sys
import threading
import traceback
from collections.abc import Callable

from stepwell._system import interrupts, monotonic, pipes
from stepwell._worker.last_words import MOST_THREADS

_ANSWER_WAIT = 0.25
_END = b"\0"
_MOST_FRAMES, _MOST_BYTES = 60, 1 << 16


class StackReader:
    """Asks a worker for its stack, from the caller's side."""

    def __init__(self, line: socket.socket) -> None:
        line.setblocking(False)
        self._line, self._unread = line, b""
        self.unanswered = 0

    def ask(self) -> str:
        deadline = monotonic() + _ANSWER_WAIT
        with contextlib.suppress(OSError, EOFError):  # The worker has ended.
            self._line.send(b"?", pipes.NO_SIGPIPE)
            self.unanswered += 1
            has_input = pipes.watch(self._line.fileno())
            while has_input(max(deadline - monotonic(), 0) * 1000):
                # The answers to earlier questions come first, and tell of the past.
                answer = self._read()
                if not self.unanswered:
                    return answer
        return ""

    def _read(self) -> str:
        if not (data := self._line.recv(_MOST_BYTES)):
            raise EOFError
        *answers, self._unread = (self._unread + data).split(_END)
        self.unanswered = max(self.unanswered - len(answers), 0)
        return answers[-1].decode(errors="replace").rstrip() if answers else ""


def _encode(text: str) -> bytes:
    return text.encode(errors="replace").replace(_END, b"")[:_MOST_BYTES]


def answer_questions(line: int, waits: Callable[[], str]) -> None:
    """Start answering for this thread's stack. `waits` says what `async def` envs await."""
    # Signals are for the env's threads, and `threading` need not list this one.
    with interrupts.all_blocked():
        _thread.start_new_thread(_answer, (line, threading.get_ident(), waits))


def _answer(line: int, main: int, waits: Callable[[], str]) -> None:
    with contextlib.suppress(OSError):
        while questions := pipes.read(line, 4096):
            # A collection would run the env's finalizers here, in the wrong thread.
            collects = gc.isenabled()
            gc.disable()
            try:
                text = _describe(main, waits)
            except Exception:  # The env has moved on meanwhile.
                text = ""
            finally:
                if collects:
                    gc.enable()
            pipes.write(line, _END * (len(questions) - 1) + _encode(text) + _END)


def _describe(main: int, waits: Callable[[], str]) -> str:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    # All places first: reading their source lets the other threads run on.
    places = {ident: list(traceback.walk_stack(frame)) for ident, frame in frames.items()}
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    lines = []
    for ident in sorted(places, key=lambda ident: ident != main)[:MOST_THREADS]:
        lines.append(f"{names.get(ident, 'A thread')} (most recent call last):\n")
        lines += traceback.StackSummary.extract(reversed(places[ident][:_MOST_FRAMES])).format()
    if awaited := waits():
        lines.append(f"The env is awaiting (most recent call last):\n{awaited}")
    return "".join(lines)
