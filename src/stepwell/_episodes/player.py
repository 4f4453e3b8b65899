"""Plays the episodes that it is given, on pools and seats, in the caller or in a worker."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from stepwell._batch import Batch, rows_at
from stepwell._episodes.plan import Start
from stepwell._episodes.policy import Policy, actions_of
from stepwell._episodes.repeats import Repeats
from stepwell._episodes.worlds import Part, Setback, Worlds
from stepwell._errors import EnvError
from stepwell._random_policy import RandomPolicy
from stepwell._values.spaces import Array, count_nonzero

T = TypeVar("T")

UNSEEN = -1  # As a length: the row has not even had its first observation.
_NO_IDS = np.zeros(0, np.int64)
_STRAYED = Setback("the env did not repeat its last try", blamed=False, error=None)


class Ending(NamedTuple):
    """The end of one try at an episode."""

    world: int
    start: Start
    seed: int | None
    parts: list[Part]
    setback: Setback | None


class Recorder(ABC, Generic[T]):
    """Keeps what a collector returns. `steps` counts the steps so far of each row's episode."""

    keeps_extras = False

    @abstractmethod
    def observe(self, batch: Batch, steps: Array) -> Array:
        """Take in a batch, and return a mask of the rows whose episode is over.

        An env that is done though its episode is not over is reset, with no seed, and plays on.
        """

    @abstractmethod
    def note_answer(self, ids: Array, steps: Array, answer: Any) -> None:
        """Take in what the policy returned, whose actions the envs have accepted."""

    @abstractmethod
    def finish(self, ending: Ending, part: Part) -> T:
        """Hand over the first `part.length` steps of a row, and forget all of them."""


class Player(Generic[T]):
    """A round is `proceed`, then `results` of each ending of the last round, then `receive`.

    In that order the envs are at work while finished episodes are put together.
    """

    def __init__(
        self,
        worlds: Worlds,
        policy: Policy | None,
        recorder: Recorder[T],
        limit: int | None,
        min_batch: int | None,
    ) -> None:
        self._worlds, self._recorder = worlds, recorder
        self._limit, self._min_batch = limit, min_batch
        self._policy = RandomPolicy(worlds.outline) if policy is None else policy
        self.playing: dict[int, Start] = {}  # By world.
        self._ended: defaultdict[int, list[Part]] = defaultdict(list)  # By world.
        self._steps = np.zeros(worlds.outline.num_envs, np.int64)  # The actions sent, by row.
        self._indices = self._steps.copy()  # The episode of each row.
        self._all_ids = np.arange(worlds.outline.num_envs)
        self._ones = np.ones_like(self._steps)  # Cheaper to add than a Python 1.
        self._rounds_to_limit = math.inf if limit is None else 0  # Until a row can reach it.
        self._due: tuple[Batch, Array] | None = None  # Rows to act on, and their step counts.
        self._repeats: Repeats | None = None
        if worlds.outline.origin.restarts:
            self._repeats = Repeats(worlds.outline, keeps_extras=recorder.keeps_extras)

    def proceed(self, starts: Mapping[int, Start]) -> None:
        """Act on the rows last received, and begin these episodes in their worlds."""
        for world, start in starts.items():
            self.playing[world] = start
            for row in self._worlds.rows_of(world):
                is_repeat = self._repeats is not None and self._is_repeat(row, start)
                self._steps[row], self._indices[row] = 0, start.number
                if isinstance(self._policy, RandomPolicy) and not is_repeat:
                    self._policy.start(row, start.action_seed)
        if self._repeats and self._repeats.scripts and self._due:
            self._due = self._repeat(self._repeats, *self._due)
        if self._due is None:
            self._worlds.send(None, _NO_IDS, starts)
            return
        (batch, steps), self._due = self._due, None
        is_whole = steps is self._steps
        # The batch is the policy's to change.
        ids = self._all_ids if is_whole else batch.ids.copy()
        batch.episode_ids = self._indices.copy() if is_whole else self._indices[ids]
        self._decide(batch, ids, steps, starts)

    def receive(self) -> list[Ending]:
        """Wait for rows, and return the episodes that they end."""
        worlds = self._worlds
        try:
            batch = self._next_batch()
        except EnvError as error:
            hit = self.playing.keys() & worlds.hit_by(error)
            if not hit:
                raise
            return [self._break_off(world, worlds.setback(world, error)) for world in sorted(hit)]
        if len(batch.ids):
            self._take_in(batch)
        return [self._end(each) for each in worlds.finished(self._ended) if each in self.playing]

    def results(self, ending: Ending) -> list[T]:
        """Return a result for each row that took part. Call this once for every ending."""
        if len(ending.parts) == 1 and ending.parts[0].length > 0:
            return [self._recorder.finish(ending, ending.parts[0])]
        results = [self._recorder.finish(ending, part) for part in ending.parts]
        # An agent that was cut off before its first move is left out, unless it has earned, or a
        # failure would then leave no trace.
        least = min(1, max(part.length for part in ending.parts)) if ending.setback else 1
        return [
            result
            for result, part in zip(results, ending.parts, strict=True)
            if part.length >= least or not part.interrupted or part.earned is not None
        ]

    def close(self) -> None:
        """Release what the player holds elsewhere. This one holds nothing."""

    def _is_repeat(self, row: int, start: Start) -> bool:
        assert self._repeats is not None
        if self._indices[row] != start.number:
            self._repeats.forget(row)
        return row in self._repeats.scripts

    def _repeat(self, repeats: Repeats, batch: Batch, steps: Array) -> tuple[Batch, Array] | None:
        """Send the actions that are repeated, and return the rows that are left for the policy."""
        left, steps = [], steps.copy()
        for place, row in enumerate(batch.ids.tolist()):
            if answer := repeats.answer_for(row, steps.item(place)):
                self._act(answer, batch.ids[[place]], steps[[place]], {})
            else:
                left.append(place)
        return (batch[left], steps[left]) if left else None

    def _decide(self, batch: Batch, ids: Array, steps: Array, starts: Mapping[int, Start]) -> None:
        self._act(self._policy(batch), ids, steps, starts)

    def _act(self, answer: Any, ids: Array, steps: Array, starts: Mapping[int, Start]) -> None:
        self._worlds.send(actions_of(answer), ids, starts)
        self._recorder.note_answer(ids, steps, answer)
        if self._repeats:
            self._repeats.note_answer(ids, steps, answer)
        if steps is self._steps:
            self._steps += self._ones
        else:
            self._steps[ids] = steps + 1

    def _next_batch(self) -> Batch:
        return self._worlds.receive(self._min_batch)

    def _take_in(self, batch: Batch) -> None:
        worlds, ids, truncated = self._worlds, batch.ids, batch.truncated
        steps = self._steps if len(ids) == len(self._steps) else self._steps[ids]
        over = self._recorder.observe(batch, steps)
        self._rounds_to_limit -= 1
        if self._rounds_to_limit <= 0 and count_nonzero(late := self._late(steps)):
            cut = worlds.cut(ids, late & ~over) & ~over
            truncated, over = truncated | late | cut, over | cut
        if self._repeats and (spent := self._repeats.observe(batch, steps, worlds.spoil)):
            over = over | worlds.cut(ids, np.isin(ids, ids[spent]) & ~over)
        stopped = over if over is batch.done else over | batch.done
        if not count_nonzero(stopped):
            self._due = batch, steps
            return
        for row in over.nonzero()[0].tolist():
            env, length = ids.item(row), steps.item(row)
            interrupted = batch.interrupted.item(row) or not (length or batch.done.item(row))
            flags = batch.terminated.item(row), truncated.item(row), interrupted
            part = Part(env, length, *flags, worlds.agent_of(env))
            self._ended[worlds.world_of[env]].append(part)
        if stopped is not over and count_nonzero(paused := stopped & ~over):
            worlds.play_on(ids[paused])
        if len(going := (~stopped).nonzero()[0]):
            self._due = rows_at(batch, going), steps[going]

    def _late(self, steps: Array) -> Array:
        """Return a mask of the rows that have reached `max_episode_steps`."""
        assert self._limit is not None
        self._rounds_to_limit = self._limit - self._steps.item(self._steps.argmax())
        late: Array = steps >= self._limit
        return late

    def _end(self, world: int) -> Ending:
        worlds, parts = self._worlds, self._ended[world]
        if worlds.is_to_be_replayed(world, bool(parts) and parts[-1].interrupted):
            return self._break_off(world, worlds.setback(world, None))
        if self._repeats:
            if self._repeats.has_strayed(worlds.rows_of(world)):
                return self._break_off(world, _STRAYED)
            for row in worlds.rows_of(world):
                self._repeats.forget(row)
        start = self.playing.pop(world)
        del self._ended[world]
        parts.sort()
        return Ending(world, start, worlds.seed_of(world, start), worlds.settle(parts), None)

    def _break_off(self, world: int, setback: Setback) -> Ending:
        worlds, start = self._worlds, self.playing.pop(world)
        whole = {part.env: part for part in self._ended.pop(world, ()) if not part.interrupted}
        parts = [whole.get(row) or self._broken_part(row) for row in worlds.rows_of(world)]
        for row in worlds.rows_of(world):
            if self._repeats and setback.by_fault:
                self._repeats.keep(row, self._steps.item(row))
            elif self._repeats:
                self._repeats.forget(row)
        return Ending(world, start, worlds.seed_of(world, start), parts, setback)

    def _broken_part(self, row: int) -> Part:
        """Return the part of a row that had not ended, without its last request, which failed."""
        return Part(row, self._steps.item(row) - 1, False, True, True, self._worlds.agent_of(row))
