"""A snapshot's bytes, which docs/snapshots.md specifies. Nothing here unpickles anything."""

import json
import math
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from stepwell._errors import UsageError

FORMAT = 1

_MAGIC = b"stepwell snapshot"
_ENVELOPE = struct.Struct(f"<{len(_MAGIC)}sIH")  # The checksum covers all that follows it.
_CHECKED_FROM = _ENVELOPE.size - 2
_LENGTH = struct.Struct("<I")


class Uncopyable(UsageError):
    """An env's state cannot be copied. The text names the part, and ends with no full stop."""

    def __init__(self, message: str, can_replay: bool = True) -> None:
        super().__init__(message)
        self.can_replay = can_replay


@dataclass(frozen=True)
class Snapshot:
    identity: str  # What `Engine.identity` said of the env.
    kind: Literal["copy", "recipe"]
    parts: Mapping[str, Any]  # As for `pack`.

    def to_bytes(self) -> bytes:
        content = pack({"identity": self.identity, "kind": self.kind, **self.parts})
        checksum = zlib.crc32(content, zlib.crc32(FORMAT.to_bytes(2, "little")))
        return _ENVELOPE.pack(_MAGIC, checksum, FORMAT) + content

    @classmethod
    def from_bytes(cls, blob: object, what: str = "the snapshot") -> "Snapshot":
        if not isinstance(blob, bytes | bytearray | memoryview):
            raise UsageError(f"{what} must be bytes that snapshot() returned, not {blob!r:.60}.")
        blob = bytes(blob)
        if not blob or not _MAGIC.startswith(blob[: len(_MAGIC)]):
            raise UsageError(f"{what} is not from snapshot(): it starts with {blob[:20]!r}.")
        whole = memoryview(blob)
        is_long_enough = len(blob) >= _ENVELOPE.size
        _, checksum, number = _ENVELOPE.unpack_from(blob) if is_long_enough else (None, None, 0)
        if checksum != zlib.crc32(whole[_CHECKED_FROM:]):
            raise UsageError(f"{what} is damaged: it was cut short or altered. Use an earlier one.")
        if number > FORMAT:
            raise UsageError(
                f"{what} has format {number}, and this release reads up to {FORMAT}. "
                "Upgrade stepwell."
            )
        parts = unpack(whole[_ENVELOPE.size :])
        return cls(parts.pop("identity"), parts.pop("kind"), parts)

    def check_is_of(self, identity: str, env_id: int) -> None:
        if identity != self.identity:
            raise UsageError(
                f"the snapshot is of another env: {self.identity}. Env {env_id} is {identity}. "
                "Make the pool with the same env, wrappers and options."
            )


def pack(parts: Mapping[str, Any]) -> bytes:
    """Each part is bytes, a NumPy array or scalar of numbers, or a value that JSON can hold."""
    values, listing, blobs = {}, [], []
    for name, part in parts.items():
        if isinstance(part, np.ndarray | np.generic):
            listing.append((name, part.dtype.str, part.shape))
            blobs.append(part.tobytes())
        elif isinstance(part, bytes):
            listing.append((name, "bytes", (len(part),)))
            blobs.append(part)
        else:
            values[name] = part
    header = json.dumps({"values": values, "blobs": listing}, separators=(",", ":")).encode()
    return b"".join([_LENGTH.pack(len(header)), header, *blobs])


def unpack(packed: bytes | memoryview) -> dict[str, Any]:
    """The arrays are read-only views of `packed`. A scalar comes back with no axes."""
    start = _LENGTH.size + _LENGTH.unpack_from(packed)[0]
    header = json.loads(str(packed[_LENGTH.size : start], "utf-8"))
    parts: dict[str, Any] = header["values"]
    for name, dtype, shape in header["blobs"]:
        if dtype == "bytes":
            parts[name] = bytes(packed[start : start + shape[0]])
            start += shape[0]
        else:
            parts[name] = np.frombuffer(packed, dtype, math.prod(shape), start).reshape(shape)
            start += parts[name].nbytes
    return parts
