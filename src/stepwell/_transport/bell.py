"""Wakes a thread that is waiting on descriptors."""

import os
import threading


class Bell:
    def __init__(self) -> None:
        self.descriptor, self._write_descriptor = os.pipe()
        os.set_blocking(self.descriptor, False)
        os.set_blocking(self._write_descriptor, False)
        # A thread that outlives its pool must not write to a number that is another file's by now.
        self._lock = threading.RLock()
        self._closed = False

    def ring(self) -> None:
        with self._lock:
            try:
                if not self._closed:
                    os.write(self._write_descriptor, b"!")
            except BlockingIOError:  # It is ringing already.
                pass

    def silence(self) -> bool:
        """Return whether it had rung."""
        try:
            return bool(os.read(self.descriptor, 4096))
        except BlockingIOError:
            return False

    def close(self) -> None:
        with self._lock:
            self._closed = True
            os.close(self.descriptor)
            os.close(self._write_descriptor)
