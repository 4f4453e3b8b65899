"""Messages over a pair of pipes.

A message is its size in eight bytes, and then a pickle. A negative size announces a packed `Work`.
"""

import pickle
import struct
from collections import deque
from typing import Any, get_args

from stepwell._system import pipes
from stepwell._transport.messages import Reply, Request, Work

READ_BYTES = 65536
_SIZE = struct.Struct("=q")

# A class costs microseconds to pickle by name, so a message travels as a number and its fields.
_KINDS: tuple[type[Any], ...] = (*get_args(Request), *get_args(Reply))
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}


class Channel:
    """One end of the pipes. If they do not block, what does not fit waits in `backlog`."""

    def __init__(self, read_descriptor: int, write_descriptor: int) -> None:
        self.read_descriptor, self.write_descriptor = read_descriptor, write_descriptor
        self.backlog: deque[bytes | memoryview] = deque()
        self.unread = bytearray()  # The start of a message.

    def send(self, message: Any) -> bool:
        """Queue a message and write what fits. Return whether nothing is left to write."""
        if type(message) is Work and (packed := message.pack()) is not None:
            self.backlog.append(_SIZE.pack(-len(packed)) + packed)
        else:
            body = pickle.dumps((_NUMBERS[type(message)], *message), pickle.HIGHEST_PROTOCOL)
            self.backlog.append(_SIZE.pack(len(body)) + body)
        return self.flush()

    def flush(self) -> bool:
        backlog = self.backlog
        try:
            while backlog:
                written = pipes.write(self.write_descriptor, backlog[0])
                if written == len(backlog[0]):
                    backlog.popleft()
                else:
                    backlog[0] = memoryview(backlog[0])[written:]
        except BlockingIOError:
            pass
        except ConnectionError:  # The other end is gone, which reading will tell.
            backlog.clear()
        return not backlog

    def receive(self) -> list[Any] | None:
        """Read once and return the messages that this completes, or None if nothing was there."""
        try:
            return self.decode(pipes.read(self.read_descriptor, READ_BYTES))
        except BlockingIOError:
            return None

    def decode(self, data: bytes) -> list[Any]:
        """Return the messages that one read's `data` completes."""
        if not data:
            raise EOFError
        unread, messages = self.unread, []
        unread += data
        while len(unread) >= _SIZE.size:
            (size,) = _SIZE.unpack_from(unread)
            end = _SIZE.size + abs(size)
            if len(unread) < end:
                break
            body = unread[_SIZE.size : end]
            del unread[:end]
            messages.append(Work.unpack(body) if size < 0 else self._unpickle(body))
        return messages

    def _unpickle(self, body: bytearray) -> Any:
        number, *fields = pickle.loads(body)
        return _KINDS[number]._make(fields)
