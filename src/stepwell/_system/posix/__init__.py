"""Linux, and a portable path for macOS and other POSIX systems.

`STEPWELL_PORTABLE=1` selects the portable path on Linux, which is how that path is tested.
"""

import os
import sys

LINUX = sys.platform == "linux" and os.environ.get("STEPWELL_PORTABLE") != "1"


def read_kernel_file(path: str) -> bytes:
    """Return a file of /proc or /sys, or nothing if it is missing, as on the portable path."""
    if not LINUX:
        return b""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
