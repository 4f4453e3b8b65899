"""`EpisodeStore`: a folder of episodes as a lazy sequence."""

import copy
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, Self, overload

import numpy as np

from stepwell._errors import StoreError, UsageError, warn
from stepwell._store.archive import read_episode
from stepwell._store.episode import Episode
from stepwell._store.folder import (
    MANIFEST,
    NewerFormat,
    check_folder,
    exporting,
    list_episodes,
)
from stepwell._store.manifest import Manifest
from stepwell._store.to_jsonl import write_jsonl
from stepwell._store.to_minari import export
from stepwell._store.to_parquet import write_parquet
from stepwell._values.spaces import Array


class EpisodeStore(Sequence[Episode]):
    """The episodes that were in a folder when it was opened, in the order of their index.

    Each is read from disk when it is asked for, and not kept. A damaged one raises `StoreError`
    then, and leaves the others readable. A slice is another `EpisodeStore`. Reading runs no code
    from the store, and is safe while `collect` writes to it.

    Args:
        path: A folder that `collect(store=...)` or `stepwell run --out` has written.

    Attributes:
        path: That folder, as a `Path`.

    Raises:
        UsageError: There is no store at `path`.
        StoreError: The store has a newer format than this release reads.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = check_folder(path)
        if not self.path.is_dir():
            problem = "is not a folder" if self.path.exists() else "does not exist"
            raise UsageError(
                f"{self.path} {problem}. Pass the folder that episodes were stored in."
            )
        self._files = list_episodes(self.path)
        if not len(self._files) and not (self.path / MANIFEST).exists():
            raise UsageError(
                f"{self.path} is not an episode store: it has no {MANIFEST} and no episodes. "
                "Make one with collect(store=...) or stepwell run --out."
            )
        self._ends = np.cumsum(self._files[:, 1])  # A seat's file holds an `Episode` per agent.
        self._positions = range(int(self._files[:, 1].sum()))
        try:
            Manifest.read(self.path)
        except StoreError as error:
            if isinstance(error, NewerFormat) or not len(self._files):
                raise
            warn(str(error))

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, position: int) -> Episode: ...

    @overload
    def __getitem__(self, position: slice) -> Self: ...

    def __getitem__(self, position: int | slice) -> Episode | Self:
        if isinstance(position, slice):
            part: Self = copy.copy(self)
            part._positions = self._positions[position]
            return part
        if not -len(self) <= operator.index(position) < len(self):
            raise IndexError(f"{position} is out of range for a store of {len(self)} episodes")
        place = self._positions[position]
        file = np.searchsorted(self._ends, place, side="right")
        index, count = self._files[file].tolist()
        return read_episode(self.path, index, count, place - self._ends.item(file) + count)

    def __repr__(self) -> str:
        return f"<EpisodeStore of {len(self):,} episodes in {str(self.path)!r}>"

    def to_jsonl(self, path: str | os.PathLike[str]) -> None:
        """Write these episodes to the file `path`, each as a line of plain JSON.

        The file appears whole. If that fails, with `StoreError`, what was there is unchanged.
        """
        with exporting(path) as file:
            write_jsonl(self, file)

    def to_parquet(self, path: str | os.PathLike[str]) -> None:
        """Write these episodes to the file `path`, each as a row. It needs the extra `parquet`.

        The file appears whole. If that fails, with `StoreError`, what was there is unchanged.
        """
        with exporting(path) as file:
            write_parquet(self, Manifest.read(self.path), file)

    def to_minari(self, dataset_id: str, **metadata: Any) -> Any:
        """Write these episodes as a new local Minari dataset, losslessly, and return it.

        Args:
            dataset_id: Such as "cartpole/random-v0".
            metadata: For `minari.create_dataset_from_buffers`: `author`, `description`, `env`...

        Raises:
            UsageError: The extra `minari` is missing, the id is taken, or Minari lacks a space.
        """
        return export(self, Manifest.read(self.path), dataset_id, metadata)


# A row for each of a store's files: its episode's index, and how many `Episode`s it holds.
files_of: Callable[[EpisodeStore], Array] = operator.attrgetter("_files")
