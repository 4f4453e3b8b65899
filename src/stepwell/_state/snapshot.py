"""A snapshot's bytes, which docs/snapshots.md specifies. Nothing here unpickles anything."""

import json
import math
import struct
import sys
import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from stepwell._errors import UsageError
from stepwell._transport.history import Checkpoint

FORMAT = 2
BYTES = bytes | bytearray | memoryview
PYTHON = "{}.{}".format(*sys.version_info)
NO_SEED_FOR_JAX = (
    "the env holds a JAX key, to which a restore cannot give a new seed. Restore with no seed, and "
    "then give each env its own key with set_attr."
)

_MAGIC = b"stepwell snapshot"
_ENVELOPE = struct.Struct(f"<{len(_MAGIC)}sIH")  # The checksum covers all that follows it.
_CHECKED_FROM = _ENVELOPE.size - 2
_LENGTH = struct.Struct("<I")
_NUMBERS = np.ndarray | np.generic
_write_json = json.JSONEncoder(separators=(",", ":")).encode
_read_json = json.JSONDecoder().raw_decode


class Uncopyable(UsageError):
    """An env's state cannot be copied. The text names the part, and ends with no full stop."""

    def __init__(self, message: str, can_replay: bool = True) -> None:
        super().__init__(message)
        self.can_replay = can_replay
        self.before_reset: Checkpoint | None = None  # The latest from which a recipe can start.


class Snapshot(NamedTuple):
    identity: str  # What `Engine.identity` said of the env.
    kind: Literal["copy", "recipe"]
    parts: Mapping[str, Any]  # As for `pack`.

    def to_bytes(self) -> bytes:
        content = pack({"identity": self.identity, "kind": self.kind, **self.parts})
        checksum = zlib.crc32(content, zlib.crc32(FORMAT.to_bytes(2, "little")))
        return _ENVELOPE.pack(_MAGIC, checksum, FORMAT) + content

    @classmethod
    def from_bytes(cls, blob: object) -> "Snapshot":
        if not isinstance(blob, BYTES):
            raise UsageError(
                f"the snapshot must be bytes that snapshot() returned, not {blob!r:.60}."
            )
        blob = bytes(blob)
        if not blob or not _MAGIC.startswith(blob[: len(_MAGIC)]):
            raise UsageError(f"the snapshot is not from snapshot(): it starts with {blob[:20]!r}.")
        whole = memoryview(blob)
        is_long_enough = len(blob) >= _ENVELOPE.size
        _, checksum, number = _ENVELOPE.unpack_from(blob) if is_long_enough else (None, None, 0)
        if checksum != zlib.crc32(whole[_CHECKED_FROM:]):
            raise UsageError(
                "the snapshot is damaged: it was cut short or altered. Use an earlier one."
            )
        if number > FORMAT:
            raise UsageError(
                f"the snapshot has format {number}, and this release reads up to {FORMAT}. "
                "Upgrade stepwell."
            )
        parts = unpack(whole[_ENVELOPE.size :])
        return cls(parts.pop("identity"), parts.pop("kind"), parts)

    def check_is_of(self, identity: str, env_id: int) -> None:
        """Refuse a snapshot of another env.

        The first line of `identity` says which env this is. Any others are how earlier releases
        described it.
        """
        if self.identity not in (texts := identity.split("\n")):
            raise UsageError(
                f"the snapshot is of another env: {self.identity}. Env {env_id} is {texts[0]}. "
                "Make the pool with the same env, wrappers and options."
            )

    def check_can_be_seeded(self) -> None:
        if "state" in self.parts and unpack(self.parts["state"]).get("jax"):
            raise UsageError(NO_SEED_FOR_JAX)


def check_python(needed: str | None) -> None:
    """Refuse the bytecode of another version of Python, which would crash the interpreter."""
    if needed not in (None, PYTHON):
        raise UsageError(
            f"the snapshot holds a lambda or other code that only Python {needed} can run, "
            f"and this is {PYTHON}."
        )


def pack(parts: Mapping[str, Any]) -> bytes:
    """Join parts that are each bytes, a NumPy array or scalar, or a value that JSON can hold."""
    values, listing, blobs = {}, [], []
    for name, part in parts.items():
        if isinstance(part, _NUMBERS):
            listing.append((name, part.dtype.str, part.shape))
            blobs.append(part.tobytes())
        elif isinstance(part, bytes):
            listing.append((name, "bytes", (len(part),)))
            blobs.append(part)
        else:
            values[name] = part
    header = _write_json({"values": values, "blobs": listing}).encode()
    return b"".join([_LENGTH.pack(len(header)), header, *blobs])


def unpack(packed: bytes | memoryview) -> dict[str, Any]:
    """Return the parts. Arrays are read-only views of `packed`, and scalars have no axes."""
    start = _LENGTH.size + _LENGTH.unpack_from(packed)[0]
    header = str(packed[_LENGTH.size : start], "utf-8")
    values, end = _read_json(header, header.index("{", 1))  # They come first.
    parts: dict[str, Any] = values
    for name, dtype, shape, size in _listing(header[end:]):
        if dtype is None:
            parts[name] = bytes(packed[start : start + size])
        else:
            parts[name] = np.ndarray(shape, dtype, packed, start)
        start += size
    return parts


@lru_cache(maxsize=64)
def _listing(text: str) -> list[tuple[str, np.dtype[Any] | None, list[int], int]]:
    """Return each blob's name, dtype, shape and size. Those of one env seldom change."""
    listing = []
    for name, code, shape in _read_json(text, text.index("["))[0]:
        dtype = None if code == "bytes" else np.dtype(code)
        if dtype is not None and dtype.hasobject:
            raise ValueError(f"{name} is no array of numbers")
        size = math.prod(shape) * (1 if dtype is None else dtype.itemsize)
        listing.append((name, dtype, shape, size))
    return listing
