"""Messages over a pair of pipes."""

import os
import pickle
import struct
from collections import deque
from typing import Any, get_args

from stepwell._transport.messages import Reply, Request

_LENGTH = struct.Struct("=Q")
_HEAD, _RING = _LENGTH.size, _LENGTH.pack(0)
_READ_BYTES = 65536

# A class costs microseconds to pickle by name, so a message travels as a number and its fields.
_KINDS: tuple[type[Any], ...] = (*get_args(Request), *get_args(Reply))


class Channel:
    """One end. On non-blocking pipes no method waits, and what does not fit stays in `backlog`."""

    def __init__(
        self, read_descriptor: int, write_descriptor: int, kinds: tuple[type[Any], ...] = _KINDS
    ) -> None:
        self._kinds, self._numbers = kinds, {kind: number for number, kind in enumerate(kinds)}
        self.read_descriptor, self.write_descriptor = read_descriptor, write_descriptor
        self.backlog: deque[bytes | memoryview] = deque()
        self._unread = bytearray()

    def send(self, message: Any) -> bool:
        """Return whether nothing is left in `backlog`, as `flush` does."""
        body = pickle.dumps((self._numbers[type(message)], *message), pickle.HIGHEST_PROTOCOL)
        self.backlog.append(_LENGTH.pack(len(body)) + body)
        return self.flush()

    def ring(self) -> None:
        """Wake the other end, with no message."""
        os.write(self.write_descriptor, _RING)

    def flush(self) -> bool:
        backlog = self.backlog
        try:
            while backlog:
                written = os.write(self.write_descriptor, backlog[0])
                if written == len(backlog[0]):
                    backlog.popleft()
                else:
                    backlog[0] = memoryview(backlog[0])[written:]
        except BlockingIOError:
            pass
        except BrokenPipeError:  # The other end is gone, which reading will tell.
            backlog.clear()
        return not backlog

    def receive(self) -> list[Any] | None:
        """Read once and return the messages that this completes, or None if nothing was there."""
        try:
            data = os.read(self.read_descriptor, _READ_BYTES)
        except BlockingIOError:
            return None
        if not data:
            raise EOFError
        unread = self._unread
        if not unread:  # Most reads bring one ring or one whole message.
            if data == _RING:
                return []
            if data[:_HEAD] == _LENGTH.pack(max(len(data) - _HEAD, 0)):
                return [self._decode(data[_HEAD:])]
        unread += data
        messages = []
        while len(unread) >= _HEAD:
            end = _HEAD + _LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                break
            if end > _HEAD:
                messages.append(self._decode(unread[_HEAD:end]))
            del unread[:end]
        return messages

    def _decode(self, body: bytes | bytearray) -> Any:
        fields = pickle.loads(body)
        return tuple.__new__(self._kinds[fields[0]], fields[1:])

    def close(self) -> None:
        os.close(self.read_descriptor)
        os.close(self.write_descriptor)
