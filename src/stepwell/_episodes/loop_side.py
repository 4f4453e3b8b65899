"""The part of `astream` that runs on the caller's event loop, for a player in another thread."""

import asyncio
import inspect
import math
import threading
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from stepwell._aio.env import copied
from stepwell._batch import Batch
from stepwell._envs.base import Envs
from stepwell._episodes.extras import copy_extras
from stepwell._episodes.tasks import NOT_YET, Task, TaskStream
from stepwell._errors import UsageError
from stepwell._store.episode import Decision, Episode
from stepwell._system import monotonic

AsyncPolicy: TypeAlias = Callable[[Batch], Awaitable[Any]]

NO_ANSWER = object()
_LOOK_SECONDS = 0.05  # A thread that waits for a task looks this often whether to give up.


class NotAsync(UsageError):
    """The policy is a plain function. This ends the run, also under `on_failure="record"`."""


@dataclass(eq=False, slots=True)
class Question:
    """One call of the policy."""

    row: int
    batch: Batch  # Of that row alone. It is the policy's to change.
    asked_at: float
    task: asyncio.Task[Any] | None = None
    has_begun: bool = False
    answer: Any = NO_ANSWER


class LoopSide:
    """Runs the policy's calls, reads async tasks, and holds the episodes until they are taken.

    `wake` has the player's wait ask `has_news` again.
    """

    def __init__(
        self, policy: AsyncPolicy | None, wake: Callable[[], None], *, most_waiting: int
    ) -> None:
        self.policy = policy
        self.answers: deque[Question] = deque()  # Those that are answered, or whose task failed.
        self.tasks: set[asyncio.Task[Any]] = set()
        self.may_begin_more = False  # The loop sets it, and the player clears it.
        self._wake, self._loop = wake, asyncio.get_running_loop()
        self._episodes: deque[Episode] = deque()
        self._most_waiting, self._arrived = most_waiting, asyncio.Event()
        self._is_cancelled = self._reads_task = False
        self._envs: Envs | None = None  # The player's own view.
        self._paused = 0.0, math.inf  # For how long so far, and since when again.

    # For the player's thread

    def attach(self, envs: Envs) -> None:
        self._envs = envs
        self.check_is_awaited()

    def check_is_awaited(self) -> None:
        if self._is_cancelled or self._loop.is_closed():
            raise CancelledError

    def has_news(self) -> bool:
        return bool(self.answers) or self.may_begin_more or self._loop.is_closed()

    def time(self) -> float:
        """Read a clock that stands while the stream's consumer keeps the policy from running."""
        seconds, since = self._paused
        return min(monotonic(), since) - seconds

    def has_room(self) -> bool:
        return len(self._episodes) < self._most_waiting

    def holds_up_episodes(self) -> bool:
        """Return whether a free env may be waiting for this side."""
        return self._reads_task or not self.has_room() or self.may_begin_more

    def ask(self, questions: list[Question]) -> None:
        self._loop.call_soon_threadsafe(self._start, questions)

    def withdraw(self, question: Question) -> None:
        self._loop.call_soon_threadsafe(lambda: question.task and question.task.cancel())

    def deliver(self, episodes: list[Episode]) -> None:
        self._episodes += episodes
        if len(self._episodes) <= len(episodes):  # Otherwise the loop has yet to take older ones.
            self._loop.call_soon_threadsafe(self._arrived.set)

    def stream_of(self, tasks: AsyncIterable[Task], *, cycles: bool) -> TaskStream:
        """Return a stream that has the loop read each task only when an env is free for it."""
        source, is_read, end = aiter(tasks), threading.Event(), object()
        readings: list[asyncio.Task[Any]] = []

        async def read() -> Any:
            return await anext(source, end)

        def start_reading() -> None:
            if not self._is_cancelled:
                self.tasks.add(reading := self._loop.create_task(read()))
                reading.add_done_callback(on_read)

        def on_read(reading: asyncio.Task[Any]) -> None:
            self._forget(reading)
            readings.append(reading)
            is_read.set()
            self._announce_room()

        def poll() -> Iterator[Any]:
            while True:
                is_read.clear()
                self._reads_task = True
                self._loop.call_soon_threadsafe(start_reading)
                while not is_read.is_set():
                    yield NOT_YET
                self._reads_task = False
                if (task := readings.pop().result()) is end:
                    return
                yield task

        def wait() -> None:
            is_read.wait(_LOOK_SECONDS)
            self.check_is_awaited()

        return TaskStream(poll(), cycles=cycles, wait=wait)

    def stop_player(self) -> None:
        """End the player's wait with `Closed`. Call this after `cancel`, and outside the loop."""
        if self._envs is not None:
            self._envs.close()

    # For the loop

    async def next_episode(self, playing: asyncio.Future[Any]) -> Episode | None:
        """Return None once the player's thread has ended, and all its episodes are taken."""
        while not self._episodes and not playing.done():
            self._arrived.clear()
            playing.add_done_callback(self._on_end)
            await self._arrived.wait()
            playing.remove_done_callback(self._on_end)
        if not self._episodes:
            return None
        episode = self._episodes.popleft()
        if len(self._episodes) + 1 >= self._most_waiting:
            self._announce_room()
        return episode

    def pause_time(self) -> None:
        """Stop `time` until the loop's next turn, which a training step may put off for long."""
        if self._paused[1] == math.inf:
            self._paused = self._paused[0], monotonic()
            self._loop.call_soon(self._resume_time)

    def _resume_time(self) -> None:
        self._paused = monotonic() - self.time(), math.inf

    def cancel(self) -> None:
        self._is_cancelled = True
        for task in self.tasks:
            task.cancel()

    def _on_end(self, playing: asyncio.Future[Any]) -> None:
        self._arrived.set()

    def _announce_room(self) -> None:
        self.may_begin_more = True
        self._wake()

    def _start(self, questions: list[Question]) -> None:
        for question in () if self._is_cancelled else questions:
            question.task = task = self._loop.create_task(self._ask_policy(question))
            self.tasks.add(task)
        self._loop.call_soon(self._watch_unbegun, questions)

    def _watch_unbegun(self, questions: list[Question]) -> None:
        """Watch the tasks that have not begun: if cancelled now, they could not report that."""
        for question in questions:
            if question.task and not question.has_begun:
                question.task.add_done_callback(partial(self._on_failure, question))

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self.tasks.remove(task)
        if not task.cancelled():
            task.exception()  # Only the first is raised, and asyncio would log all the others.

    async def _ask_policy(self, question: Question) -> None:
        """Await the policy. Only a failure gets a done callback, which costs a tenth of a step."""
        question.has_begun, task = True, question.task
        assert self.policy is not None
        assert task is not None
        try:
            if not inspect.isawaitable(answer := self.policy(question.batch)):
                raise NotAsync(
                    f"the policy of acollect() or astream() must be `async def`, but it returned "
                    f"{answer!r:.80}. For a plain function, use collect()."
                )
            # The answer is used a little later, and another call may fill the same arrays by then.
            if isinstance(answer := await answer, Decision):
                question.answer = Decision(copied(answer.actions), copy_extras(answer.extras))
            else:
                question.answer = copied(answer)
        except BaseException:
            task.add_done_callback(partial(self._on_failure, question))
            raise
        self.tasks.remove(task)
        self._hand_over(question)

    def _on_failure(self, question: Question, task: asyncio.Task[Any]) -> None:
        self._forget(task)
        self._hand_over(question)

    def _hand_over(self, question: Question) -> None:
        self.answers.append(question)
        if len(self.answers) == 1:
            self._loop.call_soon(self._wake)
