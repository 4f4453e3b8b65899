"""Rollouts whose policy runs in the caller."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from stepwell._batch import Batch, after_resets
from stepwell._envs.base import Envs
from stepwell._envs.internals import Outline, internals
from stepwell._episodes.policy import Policy
from stepwell._episodes.rollouts.recording import Recorder, Step
from stepwell._episodes.rollouts.rollout import Rollout
from stepwell._episodes.rollouts.tasks import FromIterator, FromSequence, Tasks
from stepwell._episodes.tasks import Task
from stepwell._episodes.worlds import own_view
from stepwell._pool.loan import Loan
from stepwell._random_policy import RandomPolicy
from stepwell._system.signals import pass_on_if_from_handler
from stepwell._transport.board import TASK_BYTES
from stepwell._values.pickling import dump_by_value
from stepwell._values.spaces import Array, count_nonzero

_STEPS_PER_TASK = 16  # Sending a task ahead pays only if a rollout has so many steps for it.


def start(envs: Envs, tasks: Tasks, seed: int | None, *, reset: bool) -> tuple[Batch, Array]:
    """Return the rows to act on, and the envs that were reset for that."""
    if reset:
        ids = np.arange(envs.num_envs)
        return envs.reset(seed=seed, options=tasks.begin(ids)), ids
    batch, stuck = internals(envs).standing()
    if len(stuck):
        envs.reset(stuck, seed=seed, options=tasks.begin(stuck))
        batch, _ = internals(envs).standing()
    # A world that was restored may be at another seat's turn.
    return batch or envs.recv(), stuck


def random_policy(envs: Outline, seeds: Sequence[int]) -> RandomPolicy:
    policy = RandomPolicy(envs)
    for env, seed in enumerate(seeds):
        policy.start(env, seed)
    return policy


class InCaller:
    """Plays rollouts with the public calls of a pool, a view or a seat."""

    def __init__(
        self, envs: Envs, policy: Policy | None, seeds: Sequence[int], steps: int, tasks: Tasks
    ) -> None:
        """Without a policy, each env acts at random from its entry of `seeds`."""
        self._envs, self._steps, self._tasks = envs, steps, tasks
        self._policy = random_policy(internals(envs), seeds) if policy is None else policy
        self._recorder = Recorder(internals(envs), steps)
        if tasks.running is not None:
            self._by_hand = own_view(envs, autoreset=False)
            self._loan = Loan(internals(envs).base.driver, internals(envs).base.scope)
            self._lacking: set[int] = set()  # The envs whose next task is not on the board.

    def go_on_from(self, batch: Batch, were_reset: Array) -> None:
        self._batch, self._recorder.awaited[were_reset] = batch, False

    def play(self) -> Rollout:
        with internals(self._envs).rolling(), self._stepping() as step:
            rollout, self._batch = self._recorder.play(self._policy, step, self._tasks, self._batch)
        return rollout

    @contextmanager
    def _stepping(self) -> Iterator[Step]:
        """Choose how an episode that ends is followed by the next. The results are the same."""
        tasks, count = self._tasks, self._envs.num_envs
        if tasks.running is None:
            yield self._envs.step
        elif isinstance(tasks, FromIterator) and self._steps >= _STEPS_PER_TASK:
            tasks.read_ahead(range(count))
            with self._loan.following_next_tasks() as follows:
                if follows:
                    self._put_next_tasks(tasks, range(count))
                yield self._step_with_next_tasks if follows else self._step_and_reset
        elif (
            isinstance(tasks, FromSequence) and tasks.count * _STEPS_PER_TASK <= self._steps * count
        ):
            options = [tasks.copy_of(place) for place in range(tasks.count)]
            places = tasks.upcoming % tasks.count
            with self._loan.following_tasks(options, places, tasks.stride) as follows:
                yield self._step_with_given_tasks if follows else self._step_and_reset
        else:
            if isinstance(tasks, FromIterator):
                tasks.read_ahead(range(count))
            yield self._step_and_reset

    def _step_and_reset(self, actions: Any, ids: None) -> Batch:
        batch = self._by_hand.step(actions)
        if count_nonzero(batch.done):
            ended = batch.done.nonzero()[0]
            resets = self._by_hand.reset(ended, options=self._tasks.begin(ended))
            return after_resets(batch, resets)
        return batch

    def _step_with_given_tasks(self, actions: Any, ids: None) -> Batch:
        assert isinstance(self._tasks, FromSequence)
        batch = self._envs.step(actions)
        self._tasks.advance(batch.done.nonzero()[0])
        return batch

    def _step_with_next_tasks(self, actions: Any, ids: None) -> Batch:
        tasks = self._tasks
        assert isinstance(tasks, FromIterator)
        by_hand = bool(self._lacking)
        batch = self._step_and_reset(actions, None) if by_hand else self._envs.step(actions)
        if ended := batch.done.nonzero()[0].tolist():
            if not by_hand:
                tasks.advance(ended)
            self._put_next_tasks(tasks, ended)
        return batch

    def _put_next_tasks(self, tasks: FromIterator, envs: Sequence[int]) -> None:
        """Put these envs' next tasks on the board, where their autoresets find them."""
        pickles = {}
        for env in envs:
            if env in tasks.ahead and (pickled := _pickle(tasks.ahead[env], self._loan.remote)):
                pickles[env] = pickled
                self._lacking.discard(env)
            else:
                self._lacking.add(env)
        self._loan.put_next_tasks(pickles)


def _pickle(task: Task, remote: bool) -> bytes | None:
    """Return None for a task that cannot go on the board."""
    try:
        pickled = pickle.dumps(task)
        # The slower pickler differs only where a class or a function is named.
        if remote and pickle.STACK_GLOBAL in pickled:
            pickled = dump_by_value(task)
    except Exception as error:
        pass_on_if_from_handler(error)
        return None
    return pickled if len(pickled) <= TASK_BYTES else None
