"""The one writer of a store: takes its lock, starts or resumes it, and adds episodes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stepwell._errors import StoreError, UsageError
from stepwell._store.archive import read_episode, read_summaries, write_episodes
from stepwell._store.episode import Episode
from stepwell._store.folder import (
    EPISODES,
    LOCK,
    MANIFEST,
    WriteError,
    episode_path,
    list_episodes,
    open_when_free,
    writing,
)
from stepwell._store.manifest import Manifest, describe_tasks
from stepwell._store.values import Unstorable
from stepwell._system import filesystem, monotonic
from stepwell._values.spaces import Array

# The rename alone survives a kill. A sync survives a power cut too, but can take far longer than
# a short episode took to play, so syncing gets a share of the time.
_SYNC_SHARE = 0.1


class Missing(Sequence[int]):
    """The indices below `episodes` that are not among the `stored` ones, which are sorted."""

    def __init__(self, episodes: int, stored: Array) -> None:
        stored = stored[stored < episodes]
        self._positions = range(episodes - len(stored))
        self._gaps_below = stored - np.arange(len(stored))

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return [self[each] for each in self._positions[position]]
        position = self._positions[position]
        return position + int(self._gaps_below.searchsorted(position, "right"))


class Writer:
    """`files` are the rows of `list_episodes` from when this writer began."""

    def __init__(self, folder: Path, manifest: Manifest, files: Array, checks_seeds: bool) -> None:
        self.manifest, self.seed, self.holds_episodes = manifest, manifest.seed, bool(len(files))
        self._folder, self._files, self._checks_seeds = folder, files, checks_seeds
        self._next_sync = monotonic() - 1 / _SYNC_SHARE  # A second's credit to begin with.

    def missing(self, episodes: int) -> Missing:
        """The indices below `episodes` that were not stored when this writer began."""
        if self.manifest.seed_of(episodes - 1) is None:
            raise UsageError(
                f"cannot resume {self._folder}: it was begun with a list of seeds, which is too "
                f"short for {episodes:,} episodes. Ask for fewer, or use another folder."
            )
        return Missing(episodes, self._files[:, 0])

    def check_tasks(self, task_of: Callable[[int], Mapping[str, Any] | None]) -> None:
        """Refuse to go on unless each stored group was played with the task that it has now."""
        size = self.manifest.group_size
        by_group = {index // size: (index, count) for index, count in self._files.tolist() if count}
        for group, (index, count) in by_group.items():
            if (task := task_of(group)) is None:
                return
            with _explained(self._folder), contextlib.suppress(StoreError):  # Reading it says so.
                played = read_episode(self._folder, index, count, 0).task
                if describe_tasks([task]) != describe_tasks([played or {}]):
                    raise UsageError(
                        f"cannot resume {self._folder}: the tasks differ in content or order, from "
                        f"tasks[{group}] on. Resume it as it was begun, or use another folder."
                    )

    def write(self, index: int, episodes: Sequence[Episode]) -> None:
        """Store episode `index`: one `Episode`, or one for each of a seat's agents."""
        fitting = None, self.manifest.seed_of(index)
        if self._checks_seeds and any(episode.seed not in fitting for episode in episodes):
            raise UsageError(
                f"cannot resume {self._folder}: episode {index} was played with another seat's "
                "seed. Seats that resume together must lack the same episodes: delete from each "
                "store those that another lacks."
            )
        path = episode_path(self._folder, index, len(episodes))
        sync = monotonic() >= self._next_sync
        with _explained(path), writing(path, sync=sync) as file:
            write_episodes(file, index, episodes)
            started = monotonic()
        if sync:
            self._next_sync += (monotonic() - started) / _SYNC_SHARE


@contextlib.contextmanager
def open_writer(
    folder: Path, describe: Callable[[Manifest | None], Manifest], *, resume: bool
) -> Iterator[Writer]:
    """`describe` gets the manifest of the store that is resumed, if any, and gives the run's."""
    with _locked(folder):
        files = list_episodes(folder)
        if len(files) and not resume:
            raise UsageError(
                f"{folder} already holds {len(files):,} episode{'s' * (len(files) > 1)}. Pass "
                "resume=True (--resume) to play only what is missing, or use another folder."
            )
        # Read even if it is to be replaced: a file of this name may be somebody else's.
        stored = Manifest.read(folder) if len(files) or (folder / MANIFEST).exists() else None
        resumed, checks_seeds = stored if resume else None, False
        with _explained(folder / MANIFEST):
            manifest = describe(resumed)
        if resumed:
            _check_same(folder, resumed, manifest)
            # This is the one damage to a manifest that would go unseen. But on a seat, the
            # seed of another role may have won all along.
            checks_seeds = _follows_seed(folder, manifest, files)
            if not checks_seeds and manifest.agents is None:
                raise StoreError(
                    f"cannot resume {folder}: its first episode was not played with the seed in "
                    f"{MANIFEST}. One of them was changed, or is from another store."
                )
        with _explained(folder / MANIFEST):
            if not resumed:
                manifest.write(folder)
            (folder / EPISODES).mkdir(exist_ok=True)
        yield Writer(folder, manifest, files, checks_seeds)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, but a store is a folder. Use another path.")
    with contextlib.ExitStack() as stack:
        with _explained(folder):
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(open_when_free(folder / LOCK, "ab"))
            try:
                stack.enter_context(filesystem.locked(lock))
            except BlockingIOError:
                raise UsageError(
                    f"another writer is collecting into {folder}, and a store takes one at a "
                    "time. Wait for it to end, or use another folder."
                ) from None
        yield


def _check_same(folder: Path, stored: Manifest, given: Manifest) -> None:
    if differences := stored.differences(given):
        raise UsageError(
            f"cannot resume {folder}: {'; '.join(differences[:4])}. "
            "Resume it as it was begun, or use another folder."
        )


def _follows_seed(folder: Path, manifest: Manifest, files: Array) -> bool:
    """Whether the first readable episode, if any, was played with the manifest's seed."""
    for index, count in files[:10].tolist():
        with contextlib.suppress(StoreError):  # Reading it will say so.
            for summary in read_summaries(folder, index, count):
                seed = manifest.seed_of(index)
                return seed is not None and summary.seed in (None, seed)
    return True


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except Unstorable as error:
        raise UsageError(
            f"cannot store {path}: {error}. A store holds arrays, tensors, numbers, text, bytes, "
            "dates, enums and None, in dicts, lists, tuples, sets, dataclasses and pydantic "
            "models. Convert or drop it: in a wrapper if it is the env's, or else in the tasks or "
            "the policy."
        ) from None
    except OSError as error:
        advice = (
            "The episodes stored so far are whole. Mend the cause, then go on with resume=True "
            "(--resume)."
        )
        raise WriteError.of(path, error, advice) from error
