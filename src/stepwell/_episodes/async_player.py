"""The player behind `astream`. It runs in a thread, and its policy on the caller's event loop."""

import asyncio
import math
import traceback
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from stepwell._batch import Batch, rows_at
from stepwell._episodes.episode_clocks import EpisodeClocks
from stepwell._episodes.loop_side import NO_ANSWER, LoopSide, NotAsync, Question
from stepwell._episodes.plan import Start
from stepwell._episodes.player import Ending, Player, T
from stepwell._episodes.worlds import DrivenWorlds, Part, Setback
from stepwell._errors import EnvError, EnvTimeout, Error, StallWarning, warn
from stepwell._pool.stalls import StallTimer
from stepwell._system import monotonic
from stepwell._transport.status import Limit
from stepwell._values.spaces import Array, Layout, has_rows

_LOOKS_PER_STALL = 4


class AsyncPlayer(Player[T]):
    """A player in which no row waits for the policy's answers to the others, or for their steps."""

    def __init__(
        self,
        side: LoopSide,
        timeout: float | None,
        records_failures: bool,
        worlds: DrivenWorlds,
        *arguments: Any,
    ) -> None:
        super().__init__(worlds, *arguments)
        self._side, self._records_failures = side, records_failures
        self._receive_unless, self._base = worlds.receive_unless, worlds.internals.base
        self._asked: dict[int, Question] = {}  # By row and the oldest first, until it is acted on.
        self._has_one_leaf = not Layout(worlds.outline.action_space).nested
        self._is_seat, self._has_given_up = worlds.outline.agents is not None, False
        self._next_look = 0.0  # For a policy that stalls.
        self._stalled: tuple[Question | None, StallTimer] = None, StallTimer()
        self._clocks = EpisodeClocks(timeout or math.inf)
        self._call_limit = Limit("episode_timeout", timeout) if timeout else None
        self._kills_by_start: dict[int, int] = {}  # By world: of its worker, when its clock began.
        self._seat = worlds.internals.seat
        side.attach(worlds.envs)
        if self._call_limit and self._base.driver.remote:
            self._base.driver.workers.limit(self._base.scope.all, self._call_limit)

    def proceed(self, starts: Mapping[int, Start]) -> None:
        """Also start the episodes' clocks, unless a reset waits for other seats or a new env."""
        if self._call_limit and not self._is_seat:
            is_broken, rows = self._base.driver.states.is_broken, self._base.scope.all.numbers
            self._run_clocks(world for world in starts if not is_broken(rows.item(world)))
        super().proceed(starts)

    def receive(self) -> list[Ending]:
        self._side.check_is_awaited()
        endings = self._act_on_answers() or super().receive()
        self._side.may_begin_more = False
        if self._call_limit:
            endings += self._end_overdue()
        for ending in endings:
            self._clocks.stop(ending.world)
            for row in self._worlds.rows_of(ending.world):
                self._withdraw(row)
        if monotonic() >= self._next_look:
            self._warn_if_stalled()
        return endings

    def close(self) -> None:
        if self._call_limit:
            self._base.driver.workers.limit(self._base.scope.all, None)

    def _decide(self, batch: Batch, ids: Array, steps: Array, starts: Mapping[int, Start]) -> None:
        if self._side.policy is None:
            super()._decide(batch, ids, steps, starts)
            return
        self._worlds.send(None, ids[:0], starts)
        now, rows = monotonic(), zip(ids.tolist(), _single_rows(batch), strict=True)
        questions = [Question(row, single, now) for row, single in rows]
        self._asked |= {question.row: question for question in questions}
        self._side.ask(questions)

    def _act_on_answers(self) -> list[Ending]:
        """Send the policy's answers, and return the episodes in which it has failed."""
        answers, plain, failed = self._side.answers, {}, {}
        while answers:
            question = answers.popleft()
            if self._asked.get(row := question.row) is not question:
                continue
            if (answer := question.answer) is NO_ANSWER:
                assert question.task is not None
                failed[self._worlds.world_of[row]] = self._setback_of(question.task)
                continue
            del self._asked[row]
            has_one_row = len(answer) == 1 if type(answer) is list else has_rows(answer, 1)
            if self._has_one_leaf and has_one_row:
                plain[row] = next(iter(answer))
            else:
                self._act(answer, np.array([row]), self._steps[[row]], {})
        if plain:  # These are cheap to put together, and then cost as much as one.
            ids = np.array(list(plain))
            self._act(list(plain.values()), ids, self._steps[ids], {})
        return [self._give_up(world, setback) for world, setback in failed.items()]

    def _setback_of(self, task: asyncio.Task[Any]) -> Setback:
        """Raise what the policy raised, unless that is to fail its episode alone."""
        if not task.cancelled():
            error = task.exception()
            assert error is not None
        elif task.cancelling():  # It was cancelled from outside, as when the loop shuts down.
            raise CancelledError
        else:
            error = Error(
                "the policy raised CancelledError, though its call was not cancelled. It may have "
                "awaited a task or a future that was."
            )
        is_recorded = isinstance(error, Exception) and not isinstance(error, NotAsync)
        if not (is_recorded and self._records_failures):
            raise error
        told = "".join(traceback.format_exception(error)).rstrip()
        text = f"the policy failed: {type(error).__name__}: {error}\n\n{told}"
        return Setback(text, True, EnvError(text))

    def _next_batch(self) -> Batch:
        # Only a seat's plain wait finds out that every seat waits for another.
        is_plain = self.playing and not self._asked and not self._call_limit
        if is_plain and not self._side.holds_up_episodes():
            batch = super()._next_batch()
        else:
            batch = self._receive_unless(self._needs_attention)
        if self._has_given_up:  # Rows may still come for those episodes.
            is_played = [self._worlds.world_of[row] in self.playing for row in batch.ids.tolist()]
            batch = batch if all(is_played) else batch[np.array(is_played)]
        if self._is_seat:  # Another seat may end an episode while this one thinks.
            for row in batch.ids.tolist():
                self._withdraw(row)
        if self._call_limit:
            rows = batch.ids[~batch.interrupted].tolist()
            self._run_clocks({self._worlds.world_of[row] for row in rows})
        return batch

    def _needs_attention(self) -> bool:
        if self._side.has_news() or monotonic() >= self._next_look:
            return True
        return bool(self._call_limit) and self._side.time() >= self._clocks.next_deadline()

    def _withdraw(self, row: int) -> None:
        if question := self._asked.pop(row, None):
            self._side.withdraw(question)

    def _give_up(self, world: int, setback: Setback) -> Ending:
        """End an episode that its env would go on with."""
        rows, self._has_given_up = self._worlds.rows_of(world), True
        if self._seat:
            self._seat.give_up(world)
        self._worlds.cut(np.array(rows), np.ones(len(rows), bool))
        ending = self._break_off(world, setback)
        if self._due is not None:
            batch, steps = self._due
            kept = ~np.isin(batch.ids, rows)
            self._due = (batch[kept], steps[kept]) if kept.any() else None
        return ending

    def _awaits_action(self, row: int) -> bool:
        return row in self._asked or (self._due is not None and row in self._due[0].ids)

    def _broken_part(self, row: int) -> Part:
        part = super()._broken_part(row)
        if self._awaits_action(row):
            return part._replace(length=part.length + 1, interrupted=False)
        return part

    # Time

    def _run_clocks(self, worlds: Iterable[int]) -> None:
        """Start these worlds' clocks. One starts again if another env has hung in its worker."""
        for world in worlds:
            kills = self._base.driver.workers.kills.item(self._base.scope.all.numbers.item(world))
            if self._kills_by_start.get(world) != kills:
                self._clocks.stop(world)
            self._kills_by_start[world] = kills
            self._clocks.start(world, self._side.time())

    def _end_overdue(self) -> list[Ending]:
        """End the episodes whose time has run out.

        A step in a worker process is waited for, to tell an env that hangs from its neighbours.
        That wait ends, since the worker is killed if one call takes as long as an episode may.
        """
        self._clocks.advance(self._side.time())
        endings = []
        for world in sorted(self._clocks.overdue & self.playing.keys()):
            in_env = not any(map(self._awaits_action, self._worlds.rows_of(world)))
            if in_env and not self._is_seat:
                if self._base.driver.remote:
                    continue
                warn(
                    f"episode {self.playing[world].number} ran past {self._call_limit} while it "
                    f"waited for env {world}. A thread cannot be killed, so if that env hangs, it "
                    "holds up whatever is next asked of its worker. Use backend='process'."
                )
            text = f"the episode timed out ({self._call_limit})"
            error = EnvTimeout(text, self._worlds.rows_of(world))
            endings.append(self._give_up(world, Setback(text, True, error)))
        return endings

    def _break_off(self, world: int, setback: Setback) -> Ending:
        """Make the setback final if the episode has used up its time."""
        if setback.blamed and setback.error is None and world in self._clocks.overdue:
            error = EnvTimeout(setback.text, self._worlds.rows_of(world))
            setback = setback._replace(error=error)
        return super()._break_off(world, setback)

    def _warn_if_stalled(self) -> None:
        now, stall_after = monotonic(), self._base.driver.stall_after
        self._next_look = now + stall_after / _LOOKS_PER_STALL
        if (oldest := next(iter(self._asked.values()), None)) is None:
            return
        if self._stalled[0] is not oldest:
            self._stalled = oldest, StallTimer()
        if self._stalled[1].is_due(seconds := now - oldest.asked_at, stall_after):
            warn(
                f"still waiting for the policy in episode {self._indices[oldest.row]} after "
                f"{seconds:.3g} s. To end such an episode, pass episode_timeout=.",
                StallWarning,
            )


def _single_rows(batch: Batch) -> Iterator[Batch]:
    assert batch.episode_ids is not None
    for place in np.arange(len(batch))[:, None]:
        single = rows_at(batch, place)
        single.episode_ids = batch.episode_ids[place]
        yield single
