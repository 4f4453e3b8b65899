"""The infos of a batch, decoded when they are read."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from stepwell._errors import EnvError
from stepwell._values.copies import own_copy
from stepwell._values.pickling import Unloadable
from stepwell._values.records import decode_info, decode_info_columns, decode_info_rows
from stepwell._values.spaces import Array, count_nonzero

Info = dict[str, Any]


class Blobs:
    """Byte strings copied out of shared memory, one per row. `ids` are the rows' envs."""

    __slots__ = ("data", "ids", "sizes", "spilled")

    def __init__(self, ids: Array, sizes: Array, data: Array, spilled: dict[int, bytes]) -> None:
        self.ids, self.sizes, self.data, self.spilled = ids, sizes, data, spilled

    def __getitem__(self, row: int) -> bytes:
        if row in self.spilled:
            return self.spilled[row]
        return self.data[row, : self.sizes[row]].tobytes()

    def __reduce__(self) -> Any:
        """Pickle the bytes that all rows begin with only once. They are most of a record."""
        first = self.data[:1]
        differs = (self.data != first).any(0)
        shared = int(differs.argmax()) if count_nonzero(differs) else len(differs)
        parts = first[:, :shared], self.data[:, shared:]
        return _unpickle_blobs, (self.ids, self.sizes, *parts, self.spilled)


def _unpickle_blobs(
    ids: Array, sizes: Array, shared: Array, rest: Array, spilled: dict[int, bytes]
) -> Blobs:
    heads = np.broadcast_to(shared, (len(rest), shared.shape[1]))
    return Blobs(ids, sizes, np.concatenate((heads, rest), 1), spilled)


def _widened(data: Array, width: int) -> Array:
    if data.shape[1] == width:
        return data
    return np.concatenate((data, np.zeros((len(data), width - data.shape[1]), np.uint8)), 1)


class Infos(Sequence[Info]):
    """One dict per row. Reading a row twice gives the same dict."""

    __slots__ = ("_blobs", "_count", "_decoded")

    def __init__(self, count: int, blobs: Blobs | None = None) -> None:
        self._count = count
        self._blobs = blobs
        self._decoded: dict[int, Info] = {}

    @classmethod
    def of(cls, dicts: Sequence[Info]) -> "Infos":
        infos = cls(len(dicts))
        infos._decoded.update(enumerate(dicts))
        return infos

    @classmethod
    def end_to_end(cls, parts: Sequence["Infos"], ids: Array) -> "Infos":
        """Join the infos of several batches of the envs `ids`, and decode none of them."""
        count, starts = len(ids), range(0, len(parts) * len(ids), len(ids))
        joined = cls(len(parts) * count)
        for start, part in zip(starts, parts, strict=True):
            for row, info in part._decoded.items():
                joined._decoded[start + row] = info
        if widths := [part._blobs.data.shape[1] for part in parts if part._blobs]:
            empty = Blobs(ids, np.zeros(count, np.int32), np.zeros((count, 0), np.uint8), {})
            every, width = [part._blobs or empty for part in parts], max(widths)
            sizes = np.concatenate([each.sizes for each in every])
            data = np.concatenate([_widened(each.data, width) for each in every])
            spilled = {
                start + row: blob
                for start, each in zip(starts, every, strict=True)
                for row, blob in each.spilled.items()
            }
            joined._blobs = Blobs(np.tile(ids, len(parts)), sizes, data, spilled)
        return joined

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, row: int) -> Info: ...
    @overload
    def __getitem__(self, row: slice) -> list[Info]: ...
    def __getitem__(self, row: int | slice) -> Info | list[Info]:
        position = range(self._count)[row]
        if isinstance(position, range):
            return [self[each] for each in position]
        if self._blobs is None:
            return self._decoded.setdefault(position, {})
        if position not in self._decoded:
            self._decoded[position] = self._decode(self._blobs, position)
        return self._decoded[position]

    @staticmethod
    def _decode(blobs: Blobs, position: int) -> Info:
        try:
            return decode_info(blobs[position])
        except Unloadable as error:
            env = blobs.ids[position]
            raise EnvError(f"env {env} returned {error} It needs no reset.") from error.__cause__

    def __iter__(self) -> Iterator[Info]:
        if (encoded := self._all_encoded()) is not None and (rows := decode_info_rows(encoded)):
            self._decoded.update(enumerate(rows))
            return iter(rows)
        return map(self.__getitem__, range(self._count))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    @property
    def all_empty(self) -> bool:
        return self._blobs is None and not any(self._decoded.values())

    def copy(self) -> "Infos":
        """Return infos that no edit of these can change. Rows that were not read cost nothing."""
        infos = Infos(self._count, self._blobs)
        if self._decoded:
            infos._decoded = {row: own_copy(info) for row, info in self._decoded.items()}
        return infos

    def select(self, positions: Array) -> "Infos":
        if self.all_empty:
            return Infos(len(positions))
        blobs = self._blobs
        if blobs is None or blobs.spilled or self._decoded:
            return Infos.of([self[position] for position in positions.tolist()])
        ids, sizes, data = blobs.ids[positions], blobs.sizes[positions], blobs.data[positions]
        return Infos(len(positions), Blobs(ids, sizes, data, {}))

    def replace(self, positions: Array, others: "Infos") -> "Infos":
        """These infos, with `others` at `positions`."""
        if self.all_empty and others.all_empty:
            return Infos(self._count)
        merged = Infos(self._count, self._blobs)
        merged._decoded = self._decoded | dict(zip(positions.tolist(), others, strict=True))
        return merged

    def columns(self) -> dict[str, Array] | None:
        """One array per key with no work per row, if all rows hold the same numeric fields."""
        if self.all_empty or not self._count:
            return {}
        encoded = self._all_encoded()
        return None if encoded is None else decode_info_columns(encoded)

    def _all_encoded(self) -> Array | None:
        """The rows of bytes, if each holds its row's info and none has been read."""
        blobs = self._blobs
        if blobs is None or blobs.spilled or self._decoded or not self._count:
            return None
        return blobs.data if count_nonzero(blobs.sizes) == self._count else None
