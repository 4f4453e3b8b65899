"""Repeats the actions of a try that a fault has cut, so that trying again selects nothing.

A policy that samples would choose other actions on a fresh try, and the episodes that its actions
break would vanish from its score. So the next try, on the same env, first takes the same actions
without asking the policy. If they break the env again, the episode fails. If they do not, the
policy goes on from where it was, unless the env has shown something else this time: the actions
were not chosen for that, so the episode is played afresh.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from stepwell._batch import Batch, columns_of
from stepwell._envs.internals import Outline
from stepwell._episodes.policy import AnswerColumns, actions_of
from stepwell._episodes.tape import Tape
from stepwell._store.episode import Decision
from stepwell._values.pickling import dump_result
from stepwell._values.spaces import Array


class _Script(NamedTuple):
    """One row's part in the last try, step by step."""

    checksums: Array  # Of its observations.
    answers: list[Array]


class Repeats:
    def __init__(self, envs: Outline, *, keeps_extras: bool) -> None:
        self.scripts: dict[int, _Script] = {}  # By row.
        self._strayed: set[int] = set()  # The rows whose observations are not their script's.
        self._answers, self._keeps_extras = AnswerColumns(envs), keeps_extras
        self._seen, self._done = Tape(envs.num_envs), Tape(envs.num_envs)

    def observe(self, batch: Batch, steps: Array, on_stray: Callable[[int], None]) -> list[int]:
        """Return the places of the rows that have strayed, and have no action left to repeat."""
        checksums = _checksums(columns_of(batch), len(steps))
        self._seen.write(batch.ids, steps, [checksums])
        spent = []
        for place, row in enumerate(batch.ids.tolist()) if self.scripts else ():
            if row not in self.scripts or batch.interrupted[place]:
                continue
            expected, step = self.scripts[row].checksums, steps[place]
            # What a last row shows has had no bearing on any action.
            if (
                step < len(expected)
                and expected[step] != checksums[place]
                and not batch.done[place]
            ):
                self._strayed.add(row)
                on_stray(row)
            if step >= len(expected) and row in self._strayed:
                spent.append(place)
        return spent

    def note_answer(self, ids: Array, steps: Array, answer: Any) -> None:
        kept = answer if self._keeps_extras else actions_of(answer)
        self._done.write(ids, steps, self._answers.split_accepted(kept, ids))

    def answer_for(self, row: int, step: int) -> Decision | None:
        """Return what the policy said at this step of the last try, as a batch of one row."""
        if row not in self.scripts or step >= len(self.scripts[row].checksums):
            return None
        columns = [column[step : step + 1] for column in self.scripts[row].answers]
        actions, extras = self._answers.unzip(columns)
        return Decision(self._answers.layout.batch(actions), extras)

    def has_strayed(self, rows: Sequence[int]) -> bool:
        return not self._strayed.isdisjoint(rows)

    def keep(self, row: int, steps: int) -> None:
        """End a try that a fault has cut, after the row was sent `steps` actions."""
        seen, done = self._seen.cut(row, steps), self._done.cut(row, steps)
        older = self.scripts.pop(row, None)
        if older is not None and steps < len(older.checksums):
            if row not in self._strayed:
                self.scripts[row] = older
        elif steps:
            self.scripts[row] = _Script(seen[0], done)
        self._strayed.discard(row)

    def forget(self, row: int) -> None:
        self.scripts.pop(row, None)
        self.keep(row, 0)


def _checksums(columns: list[Array], count: int) -> Array:
    sums = [0] * count
    for column in columns:
        rows: Any
        if column.dtype.kind == "O":
            rows = map(dump_result, column)
        else:
            rows = np.ascontiguousarray(column).reshape(count, -1)
        sums = list(map(crc32, rows, sums))
    return np.array(sums, np.uint32)
