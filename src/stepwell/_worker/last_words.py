"""What a worker leaves as it dies: its stacks, or a traceback."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

MOST_THREADS = 8


@contextmanager
def exit_on_error(file: int) -> Iterator[None]:
    """Write the traceback to `file`, and end the process at once.

    An ordinary exit waits for the threads and children that the user's code has started, and the
    caller would wait with it.
    """
    try:
        yield
    except BaseException:
        try:
            os.write(file, traceback.format_exc().encode(errors="replace"))
        finally:
            os._exit(1)


def read(words: bytes) -> str:
    """Return the text, with the stacks of a few threads and of the main one, which is last."""
    text = words.decode(errors="replace")
    parts = text.partition("\nExtension modules:")[0].strip().split("\n\n")
    surplus = [part for part in parts[:-1] if part.startswith("Thread 0x")][MOST_THREADS:]
    return "\n\n".join(part for part in parts if part not in surplus)
