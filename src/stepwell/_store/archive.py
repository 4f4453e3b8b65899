"""One episode's file: a zip of JSON and `.npy` members, which `numpy.load` opens."""

import contextlib
import io
import json
import re
import zipfile
import zlib
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib.format import read_array, write_array

from stepwell._store import values
from stepwell._store.episode import Decision, Episode, EpisodeWithoutMoves
from stepwell._store.folder import (
    FORMAT,
    NEWEST_FORMAT,
    check_format,
    episode_path,
    open_when_free,
    reading,
)
from stepwell._store.frames import apply_changes, find_changes
from stepwell._store.values import Encoder, Json
from stepwell._values.spaces import Array

_HEADER = "header.json"
_PER_STEP = ("obs", "actions", "rewards", "extras")
_FIELDS = (*_PER_STEP, "infos")
_FROM_HEADER = ("seed", "terminated", "truncated", "agent", "group", "error")
_LARGEST_INLINE = 4096  # Bytes. A member for each small array of each step would be slow.
_LONGEST_DTYPE = 9000
_LONGEST_NPY_HEADER = 1 << 20  # Older stores have members with such long dtypes.
_SAMPLE = 1 << 15  # Bytes that are deflated to learn whether the rest is worth it.
_UNIX = 3
_ADVICE = "The other episodes are not affected. Delete it and resume to play this one again."


class Summary(NamedTuple):
    """What the header says of an `Episode`."""

    agent: Hashable | None
    seed: int | None
    length: int
    total_reward: float | list[float]
    terminated: bool
    truncated: bool
    group: int
    error: str | None


def write_episodes(file: BinaryIO, index: int, episodes: Sequence[Episode]) -> None:
    """Write episode `index`: one `Episode`, or one per agent. Equal data gives equal bytes."""
    with zipfile.ZipFile(file, "w") as archive:
        entries, number = [], FORMAT
        for position, episode in enumerate(episodes):
            prefix = "" if len(episodes) == 1 else f"{position}/"
            encoder = _MemberEncoder(archive, prefix, len(episode))
            fields = {name: getattr(episode, name) for name in _FIELDS}
            fields["infos"] = list(episode.infos)
            if episode.task is not None:
                fields["task"] = episode.task
            if episode.failed_decision is not None:
                fields["failed_decision"] = vars(episode.failed_decision)
            data = {name: encoder.encode(value, name) for name, value in fields.items()}
            _add(archive, f"{prefix}data.json", values.dumps(data).encode())
            summary = {
                name: encoder.encode(value, name)
                for name, value in _summary(episode)._asdict().items()
                if (name, value) not in _left_out(index).items()
            }
            entries.append({**summary, "data": f"{prefix}data.json"})
            number = NEWEST_FORMAT if encoder.has_long_integer else number
        header = {"format": number, "index": index, "episodes": entries}
        _add(archive, _HEADER, values.dumps(header).encode())


def _left_out(index: int) -> dict[str, Any]:
    """A header does not list the entries that have these values."""
    return {"group": index, "error": None}


def _summary(episode: Episode) -> Summary:
    seed = None if episode.seed is None else int(episode.seed)
    ending = bool(episode.terminated), bool(episode.truncated)
    with np.errstate(invalid="ignore", over="ignore"):
        total = np.asarray(episode.total_reward).tolist()
    return Summary(
        episode.agent, seed, len(episode), total, *ending, int(episode.group), episode.error
    )


class _MemberEncoder(Encoder):
    """Gives a member of its own to each array that is large or has a row per step."""

    def __init__(self, archive: zipfile.ZipFile, prefix: str, length: int) -> None:
        super().__init__()
        self._archive, self._prefix, self._length = archive, prefix, length
        self._names: set[str] = set()

    def array(self, array: Array) -> Json:
        per_step = self.path[0] in _PER_STEP and array.shape[:1] in (
            (self._length,),
            (self._length + 1,),
        )
        # `numpy.load` refuses a member whose dtype takes many words, as that of records may.
        is_wordy = array.dtype.names is not None and len(ascii(array.dtype.descr)) > _LONGEST_DTYPE
        if is_wordy or (not per_step and array.nbytes <= _LARGEST_INLINE):
            return super().array(array)
        if (changes := find_changes(array)) is None:
            return {"$member": self._add_array(array, self.path)}
        bits = self._add_array(changes[0], [*self.path, "changed"])
        words = self._add_array(changes[1], [*self.path, "words"])
        return {"$frames": [array.dtype.str, list(array.shape), bits, words]}

    def _add_array(self, array: Array, path: Sequence[Any]) -> str:
        name = ".".join(re.sub(r"[^A-Za-z0-9_]", "_", str(key)) for key in path)[:100]
        if name in self._names or name.endswith(".npy"):  # NumPy would take that for its suffix.
            name += f"-{len(self._names)}"
        self._names.add(name)
        content = io.BytesIO()
        write_array(content, array, allow_pickle=False)
        _add(self._archive, f"{self._prefix}{name}.npy", content.getvalue())
        return self._prefix + name


def _add(archive: zipfile.ZipFile, name: str, content: bytes) -> None:
    method = zipfile.ZIP_DEFLATED if _deflates_well(content) else zipfile.ZIP_STORED
    member = zipfile.ZipInfo(name)  # A `ZipInfo` made here is dated 1980 rather than now.
    member.create_system = _UNIX  # The bytes are the same on every system.
    archive.writestr(member, content, method, compresslevel=1)


def _deflates_well(content: bytes) -> bool:
    """Deflate is slow to start, and slowest on what it cannot shrink, such as floats."""
    if len(content) <= 2 * _SAMPLE:
        return len(content) > 1024
    middle = len(content) // 2
    sample = content[middle : middle + _SAMPLE]
    return len(zlib.compress(sample, 1)) < 0.9 * len(sample)


def read_episode(folder: Path, index: int, count: int, position: int) -> Episode:
    with _opened(folder, index, count) as (archive, entries):
        entry = entries[position]
        data = _read_json(archive, entry["data"])
        fields = {name: data[name] for name in _FIELDS}
        fields |= {name: entry[name] for name in _FROM_HEADER}
        fields |= {"index": index, "task": data.get("task")}
        if failed := data.get("failed_decision"):
            fields["failed_decision"] = Decision(**failed)
        if not entry["length"] and np.any(earned := entry["total_reward"]):
            return EpisodeWithoutMoves(**fields, earned=np.array(earned))
        return Episode(**fields)


def read_summaries(folder: Path, index: int, count: int) -> list[Summary]:
    """The header's entries, once every member has passed its checksum."""
    with _opened(folder, index, count) as (archive, entries):
        if member := archive.testzip():
            raise ValueError(f"{member} fails its checksum")
        return [Summary(*(entry[name] for name in Summary._fields)) for entry in entries]


@contextlib.contextmanager
def _opened(
    folder: Path, index: int, count: int
) -> Iterator[tuple[zipfile.ZipFile, list[dict[str, Any]]]]:
    path = episode_path(folder, index, count)
    with (
        reading(path, _ADVICE),
        open_when_free(path, "rb") as file,
        zipfile.ZipFile(file) as archive,
    ):
        # Undecoded first, because a newer format may have tags that this one lacks.
        check_format(path, json.loads(archive.read(_HEADER))["format"])
        header = _read_json(archive, _HEADER)
        if (header["index"], len(header["episodes"])) != (index, count):
            found = episode_path(folder, header["index"], len(header["episodes"]))
            raise ValueError(f"it has the content of {found.name}")
        yield archive, [_left_out(index) | entry for entry in header["episodes"]]


def _read_json(archive: zipfile.ZipFile, name: str) -> Any:
    def member(name: str) -> Array:
        # Read to its end before it is parsed: only then is the checksum compared.
        content = io.BytesIO(archive.read(f"{name}.npy"))
        array: Array = read_array(content, allow_pickle=False, max_header_size=_LONGEST_NPY_HEADER)
        return array

    def frames(body: list[Any]) -> Array:
        dtype, shape, bits, words = body
        return apply_changes(dtype, shape, member(bits), member(words))

    return values.loads(archive.read(name), {"$member": member, "$frames": frames})
