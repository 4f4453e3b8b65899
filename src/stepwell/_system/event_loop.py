"""The kind of event loop that can run subprocesses. It stands apart, as asyncio is slow to load."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager

if sys.platform == "win32":
    from stepwell._system.windows.event_loop import SystemLoop
else:

    class SystemLoop(asyncio.SelectorEventLoop):
        @contextmanager
        def stopped_by(self, descriptor: int) -> Iterator[None]:
            """Within this block, the loop stops once the descriptor is readable."""
            self.add_reader(descriptor, self.stop)
            try:
                yield
            finally:
                self.remove_reader(descriptor)


__all__ = ["SystemLoop"]
