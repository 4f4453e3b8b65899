"""Keeps compiled code on disk. A file that cannot be read or written costs only a compilation."""

import hashlib
import secrets
from contextlib import suppress
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def read(path: Path) -> bytes | None:
    """Return the data if its checksum holds. Numba has none, and would run damaged code."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, data = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return data if hashlib.sha256(data).digest() == checksum else None


def write(path: Path, data: bytes) -> None:
    draft = path.with_suffix(f".{secrets.token_hex(8)}")
    with suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(hashlib.sha256(data).digest() + data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
