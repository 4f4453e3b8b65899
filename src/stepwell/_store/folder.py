"""The files of a store: their names, their format number, and how one comes to be whole."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self

import numpy as np

from stepwell._errors import StoreError, UsageError
from stepwell._system import filesystem
from stepwell._values.spaces import Array

FORMAT = 2  # What is written.
NEWEST_FORMAT = 3  # Only for an episode that holds an integer too long for JSON.

MANIFEST = "store.json"
EPISODES = "episodes"
LOCK = ".lock"
_UNFINISHED = ".unfinished"  # One name will do for one writer, and the next one clears it away.
_LONGEST_NAME = 255

# Exactly the names that `episode_path` gives, so that no two files can claim one number.
_EPISODE_NAME = re.compile(r"(\d{8}|[1-9]\d{8,17})(?:-(0|[2-9]|[1-9]\d{1,5}))?\.npz", re.ASCII)


class NewerFormat(StoreError):
    """A file is from a later version of stepwell."""


class WriteError(StoreError, OSError):
    """The system refused a write. `errno` says why."""

    @classmethod
    def of(cls, path: Path, cause: OSError, advice: str) -> Self:
        error = cls(f"cannot write {path}: {cause.strerror or cause}. {advice}")
        error.errno = cause.errno
        return error


def check_folder(folder: Any) -> Path:
    return check_path(folder, "a store is given by the path of a folder")


def check_path(given: Any, rule: str) -> Path:
    """An absolute path, of which the system can tell whether it exists."""
    if not isinstance(given, str | os.PathLike) or given == "":
        raise UsageError(f"{rule}, not {given!r:.80}.")
    try:
        path = Path(given).expanduser().absolute()
        # The system stops at the first part that is missing, so each is tried where it would be.
        existing = next((each for each in (path, *path.parents) if each.exists()), None)
        if existing is None:
            raise ValueError(f"there is no drive {path.drive}")
        for part in path.relative_to(existing).parts:
            if len(part) > _LONGEST_NAME:  # Windows would only say that it is not there.
                raise ValueError("File name too long")
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                (existing / part).lstat()
    except RuntimeError:
        problem = "there is no such home folder. Write it without the ~"
    except (OSError, ValueError) as error:
        problem = str(getattr(error, "strerror", error))
    else:
        return path
    raise UsageError(f"cannot use the path {os.fspath(given)!r:.80}: {problem}.")


def episode_path(folder: Path, index: int, count: int) -> Path:
    """The count of `Episode`s, one per agent, is in the name so that opening reads no file."""
    return folder / EPISODES / (f"{index:08}.npz" if count == 1 else f"{index:08}-{count}.npz")


def list_episodes(folder: Path) -> Array:
    """A row (index, count) for each episode file, in order."""

    def numbers() -> Iterator[int]:
        with contextlib.suppress(FileNotFoundError), os.scandir(folder / EPISODES) as entries:
            for entry in entries:
                if (match := _EPISODE_NAME.fullmatch(entry.name)) and not entry.is_dir():
                    yield int(match[1])
                    yield int(match[2] or 1)

    try:
        files = np.fromiter(numbers(), np.int64).reshape(-1, 2)
    except OSError as error:
        raise StoreError(f"cannot list {folder / EPISODES}: {error.strerror}.") from error
    return files[np.argsort(files[:, 0])]


def open_when_free(path: Path, mode: Literal["rb", "wb", "ab"]) -> BinaryIO:
    return filesystem.when_free(lambda: path.open(mode), path)


@contextlib.contextmanager
def writing(path: Path, *, sync: bool, locked: bool = True) -> Iterator[BinaryIO]:
    """A file that appears at `path` whole, or not at all. Say if the folder is not `locked`."""
    unfinished = path.with_name(_UNFINISHED if locked else f"{_UNFINISHED}-{secrets.token_hex(4)}")
    try:
        # It is not written over: it could be a link to anywhere.
        filesystem.when_free(lambda: unfinished.unlink(missing_ok=True), unfinished)
        with open(unfinished, "xb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        filesystem.when_free(lambda: os.replace(unfinished, path), unfinished, path)
    except BaseException:
        with contextlib.suppress(OSError):
            unfinished.unlink()
        raise


@contextlib.contextmanager
def exporting(given: Any) -> Iterator[BinaryIO]:
    """As `writing`, for a path that the user gave."""
    path = Path(os.path.realpath(check_path(given, "an export needs the path of a file")))
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot export to {given}: it is not a regular file. Give a file's path.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing(path, sync=True, locked=False) as file:
            yield file
    except OSError as error:
        raise WriteError.of(path, error, "What was there before is unchanged.") from error


@contextlib.contextmanager
def reading(path: Path, advice: str) -> Iterator[None]:
    """Whatever goes wrong with a file's content, raise an error that names the file."""
    try:
        yield
    except StoreError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise StoreError(f"cannot read {path}: {error.strerror}.") from error
    except MemoryError as error:
        raise StoreError(f"cannot read {path}: it does not fit in memory.") from error
    except Exception as error:  # zipfile, zlib, json and NumPy each have errors of their own.
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise StoreError(f"{path} is damaged ({reason}). {advice}") from error


def check_format(path: Path, number: Any) -> None:
    if type(number) is not int or number < 1:
        raise ValueError(f"its format is {number!r:.40}")
    if number > NEWEST_FORMAT:
        raise NewerFormat(
            f"{path} is in format {number}, which is newer than this stepwell can read "
            f"(format {NEWEST_FORMAT}). Upgrade it with: pip install --upgrade stepwell"
        )
