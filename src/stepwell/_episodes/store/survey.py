"""The totals of every episode in a store, from their headers."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from stepwell._episodes.evaluation import Evaluation
from stepwell._episodes.store.archive import read_summaries
from stepwell._episodes.store.folder import episode_path, list_episodes
from stepwell._errors import StoreError
from stepwell._transport.spaces import Array

_ROW = np.dtype(
    [
        ("index", np.int64),
        ("agent", np.int64),  # A position in `Survey.agents`.
        ("length", np.int64),
        ("total_reward", np.float64),
        ("terminated", bool),
        ("truncated", bool),
    ]
)


@dataclass(frozen=True)
class Survey:
    rows: Array  # One for each readable `Episode`.
    agents: list[Hashable | None]
    size: int  # Of the readable files, in bytes.
    failures: list[StoreError]

    @classmethod
    def of(cls, folder: Path, files: Iterable[Array]) -> Self:
        """`files` are rows of `list_episodes`. Each is checked for damage."""
        agents: dict[Hashable | None, int] = {}
        failures, size = [], 0

        def rows() -> Iterable[tuple[object, ...]]:
            nonlocal size
            for index, count in (file.tolist() for file in files):
                try:
                    summaries = read_summaries(folder, index, count)
                except StoreError as error:
                    failures.append(StoreError(str(error)))  # Without the frames that it holds.
                    continue
                size += episode_path(folder, index, count).stat().st_size
                for agent, _seed, *totals in summaries:
                    yield index, agents.setdefault(agent, len(agents)), *totals

        table = np.fromiter(rows(), _ROW)
        return cls(table, list(agents), size, failures)

    @classmethod
    def of_undamaged(cls, folder: Path) -> Self:
        """The whole store. Raises if one of its files is damaged."""
        survey = cls.of(folder, list_episodes(folder))
        if survey.failures:
            raise survey.failures[0]
        return survey

    @property
    def evaluation(self) -> Evaluation:
        return Evaluation(self.rows["total_reward"], self.rows["length"])

    def by_agent(self) -> dict[Hashable | None, Array]:
        return {agent: self.rows[self.rows["agent"] == n] for n, agent in enumerate(self.agents)}
