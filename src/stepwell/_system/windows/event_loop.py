"""The event loop that can run subprocesses on Windows. It has no `add_reader`."""

import asyncio
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any

from stepwell._system.windows import pipes

assert sys.platform == "win32"


class SystemLoop(asyncio.ProactorEventLoop):
    _proactor: Any

    def __init__(self) -> None:
        with _wake_up_descriptor_kept():
            super().__init__()

    def close(self) -> None:
        with _wake_up_descriptor_kept():
            super().close()

    @contextmanager
    def stopped_by(self, descriptor: int) -> Iterator[None]:
        def stop(arrival: asyncio.Future[bytes]) -> None:
            if not arrival.cancelled():
                arrival.exception()  # Whoever reads the descriptor will meet that too.
                if is_watching:
                    self.stop()

        # A read of no bytes ends when there are some, and takes none.
        is_watching, arrival = True, self._proactor.recv(pipes.socket_of(descriptor), 0)
        arrival.add_done_callback(stop, context=Context())
        try:
            yield
        finally:
            is_watching = False
            arrival.cancel()


@contextmanager
def _wake_up_descriptor_kept() -> Iterator[None]:
    """The base class takes over `signal.set_wakeup_fd`, which belongs to the program's own loop."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    programs = signal.set_wakeup_fd(-1)
    try:
        yield
    finally:
        signal.set_wakeup_fd(programs)
