"""Runs jobs in local processes, which are kept for the next call.

Each child is a loky executor of its own. With one executor for all, a death could not be traced
to its item, and a timeout would end the jobs of other threads.
"""

import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from multiprocessing.util import Finalize

from loky import BrokenProcessPool, ProcessPoolExecutor

from stepwell._backends.process import describe_ending, with_thread_caps
from stepwell._parallel.jobs import Death, Job, Outcome, run

_PARENT_CHECK_INTERVAL = 0.25


class _Shelf:
    """The idle children. One that was started with another path or directory is of no use."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.children: list[tuple[list[str], ProcessPoolExecutor]] = []
        self._finalizer: Finalize[None] | None = None

    def take(self, setting: list[str]) -> ProcessPoolExecutor | None:
        while True:
            with self.lock:
                if not self.children:
                    return None
                its_setting, child = self.children.pop()
            if its_setting == setting and all(p.is_alive() for p in child._processes.values()):
                return child
            child.shutdown(kill_workers=True)

    def put(self, setting: list[str], child: ProcessPoolExecutor) -> None:
        with self.lock:
            self.children.append((setting, child))
            # A process of multiprocessing's waits for its children before loky tells them to end.
            self._finalizer = self._finalizer or Finalize(None, end_idle_children, exitpriority=20)


_shelf = _Shelf()
os.register_at_fork(after_in_child=lambda: _Shelf.__init__(_shelf))


def end_idle_children() -> None:
    _shelf.take([])  # No child has this setting.


class ChildRunner:
    def __init__(self) -> None:
        self._setting = [os.getcwd(), *sys.path]
        self._running: dict[Future[Outcome], tuple[int, ProcessPoolExecutor]] = {}

    def start(self, index: int, job: Job) -> None:
        while (child := _shelf.take(self._setting)) is not None:
            try:
                self._running[child.submit(run, job)] = index, child
                return
            except BrokenProcessPool:  # It died while it was idle.
                child.shutdown()
        child = ProcessPoolExecutor(
            1, initializer=_settle_in, initargs=(os.getpid(),), env=with_thread_caps(os.environ)
        )
        with _children_allowed():
            self._running[child.submit(run, job)] = index, child

    def wait(self, timeout: float) -> dict[int, Outcome | Death]:
        outcomes: dict[int, Outcome | Death] = {}
        for future in wait(self._running, timeout, FIRST_COMPLETED).done:
            index, child = self._running.pop(future)
            try:
                outcomes[index] = future.result()
            except BrokenProcessPool as error:
                outcomes[index] = _death(error)
                child.shutdown()
            else:
                _shelf.put(self._setting, child)
        return outcomes

    def stop(self) -> None:
        for _, child in self._running.values():
            child.shutdown(kill_workers=True)


def _death(error: Exception) -> Death:
    # loky gives the exit code only in its message, as in `{SIGKILL(-9)}`.
    code = re.search(r"\((-?\d+)\)\}", str(error))
    return Death(describe_ending(int(code[1])) if code else "died")


@contextmanager
def _children_allowed() -> Iterator[None]:
    """Gymnasium's and SB3's workers are daemons, which multiprocessing forbids to have children.

    Its reason is that those would be orphaned, and ours end with their parent.
    """
    process = multiprocessing.current_process()
    with _shelf.lock:
        was_daemon, process.daemon = process.daemon, False
        try:
            yield
        finally:
            process.daemon = was_daemon


def _settle_in(parent: int) -> None:
    signal.signal(signal.SIGINT, lambda number, frame: None)  # Ctrl-C is the caller's to handle.
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_INTERVAL)
    os._exit(1)
