"""The loop behind `collect` and `evaluate`: plays given episodes, and yields each as it ends."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np

from stepwell._batch import Batch
from stepwell._episodes.policy import Policy, actions_of
from stepwell._episodes.random_policy import RandomPolicy
from stepwell._episodes.schedule import Schedule
from stepwell._pool.envs import Envs
from stepwell._pool.view import View
from stepwell._seeding import spread_seed
from stepwell._transport.spaces import Array, count_nonzero

T = TypeVar("T")


class Ending(NamedTuple):
    env: int
    index: int  # type: ignore[assignment]
    seed: int | None
    length: int
    terminated: bool
    truncated: bool
    agent: Any = None


class Recorder(ABC, Generic[T]):
    """What is kept of the episodes. `steps` is how many each row's episode has had so far."""

    @abstractmethod
    def observe(self, batch: Batch, steps: Array) -> Array:
        """Take in a batch, and return a mask of the rows whose episode is over.

        An env that is done though its episode is not over is reset, with no seed, and plays on.
        """

    @abstractmethod
    def note_answer(self, ids: Array, steps: Array, answer: Any) -> None:
        """Take in what the policy returned."""

    @abstractmethod
    def discard(self, env: int) -> None:
        """Forget an episode that was interrupted."""

    @abstractmethod
    def finish(self, ending: Ending) -> T:
        """Hand over an episode, and forget it."""


class Player(Generic[T]):
    """Plays the episodes with these indices, all envs together in one round trip per step.

    The arguments have been checked, and `seed` is the one of the whole run.
    """

    def __init__(
        self,
        envs: Envs,
        policy: Policy | None,
        recorder: Recorder[T],
        indices: Iterable[int],
        *,
        seed: int,
        max_episode_steps: int | None,
    ) -> None:
        # No advice, because the run ends with an error.
        self._envs = cast(View, envs.view(autoreset=False)._advising(""))
        self._policy = RandomPolicy(self._envs) if policy is None else policy
        self._recorder, self._seed, self._limit = recorder, seed, max_episode_steps
        self._schedule = Schedule(indices, envs.num_envs, pinned=envs._origin.is_list)
        self._steps = np.zeros(envs.num_envs, np.int64)
        self._env_seeds: list[int | None] = [None] * envs.num_envs

    def play(self) -> Generator[tuple[int, T], None, None]:
        """However this is left, a reset is all that the envs need."""
        self._start(self._schedule.assign(range(self._envs.num_envs)))
        while self._schedule.playing:
            batch = self._envs.recv()
            steps = self._steps[batch.ids]
            over = self._recorder.observe(batch, steps)
            if self._limit is not None:
                over = over | (steps >= self._limit)
            stopped = over if over is batch.done else over | batch.done
            if not count_nonzero(stopped):
                self._act(batch, steps)
                continue
            endings = []
            try:
                for row in over.nonzero()[0].tolist():
                    if (ending := self._end(batch, row)) is not None:
                        endings.append(ending)
                self._go_on(batch, steps, over, stopped)
            finally:
                # Only now, so that the workers are busy meanwhile. An error loses none of them.
                for ending in endings:
                    yield ending.index, self._recorder.finish(ending)

    def _go_on(self, batch: Batch, steps: Array, over: Array, stopped: Array) -> None:
        """Step the envs that can be, and give those whose episode is over the next one."""
        ids, (going,) = batch.ids, (~stopped).nonzero()
        free = ids[over].tolist()
        assigned = self._schedule.assign(free)
        if len(going) and len(going) + len(assigned) == len(ids):  # One message can do it all.
            going_ids, answer = ids[going], self._policy(batch[going])
            self._envs._send_or_reset(ids, actions_of(answer), over, self._begin(assigned))
            self._note(going_ids, steps[going], answer)
            return
        if len(going):
            self._act(batch[going], steps[going])
        if stopped is not over and count_nonzero(paused := stopped & ~over):
            self._envs.async_reset(ids[paused])
        self._start(assigned)

    def _start(self, assigned: dict[int, int]) -> None:
        if assigned:
            self._envs.async_reset(list(assigned), seed=self._begin(assigned))

    def _begin(self, assigned: dict[int, int]) -> list[int] | None:
        """Return the seeds for these envs' resets."""
        takes_seeds = self._envs._origin.source.takes_seeds
        seeds = spread_seed(self._seed, assigned.values())
        for env, seed in zip(assigned, seeds, strict=True):
            self._steps[env] = 0
            self._env_seeds[env] = seed if takes_seeds else None
            if isinstance(self._policy, RandomPolicy):
                self._policy.start(env, seed)
        return seeds if takes_seeds else None

    def _act(self, batch: Batch, steps: Array) -> None:
        ids = batch.ids.copy()  # The batch is the policy's to change.
        answer = self._policy(batch)
        self._envs.send(actions_of(answer), ids)
        self._note(ids, steps, answer)

    def _note(self, ids: Array, steps: Array, answer: Any) -> None:
        self._recorder.note_answer(ids, steps, answer)
        self._steps[ids] = steps + 1

    def _end(self, batch: Batch, row: int) -> Ending | None:
        """None for an episode that is to be played again."""
        env = batch.ids.item(row)
        if batch.interrupted.item(row):
            self._recorder.discard(env)
            self._schedule.interrupt(env)
            return None
        index, length = self._schedule.finish(env), self._steps.item(env)
        terminated = batch.terminated.item(row)
        truncated = batch.truncated.item(row) or length == self._limit
        return Ending(env, index, self._env_seeds[env], length, terminated, truncated)
