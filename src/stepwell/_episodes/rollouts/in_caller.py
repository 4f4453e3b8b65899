"""Rollouts whose policy runs in the caller."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from stepwell._batch import Batch, after_resets, with_other_resets
from stepwell._envs.base import Envs
from stepwell._envs.internals import Outline, internals
from stepwell._episodes.policy import Policy
from stepwell._episodes.rollouts.recording import Recorder, Step
from stepwell._episodes.rollouts.rollout import Rollout
from stepwell._episodes.rollouts.tasks import FromIterator, FromSequence, Tasks, options_of
from stepwell._episodes.worlds import own_view
from stepwell._errors import Closed, UsageError
from stepwell._pool.loan import Loan
from stepwell._random_policy import RandomPolicy
from stepwell._values.spaces import Array, count_nonzero

_STEPS_PER_TASK = 16  # With fewer in a rollout, it does not pay to send all tasks ahead.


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
    def __init__(
        self, envs: Envs, policy: Policy | None, seeds: Sequence[int], steps: int, tasks: Tasks
    ) -> None:
        """`seeds` are for random actions, where there is no policy."""
        self._envs, self._steps, self._tasks = envs, steps, tasks
        self._policy = random_policy(internals(envs), seeds) if policy is None else policy
        self._recorder = Recorder(internals(envs), steps)
        if tasks.running is not None:
            self._by_hand = own_view(envs, autoreset=False)
            self._loan = Loan(internals(envs).base.driver, internals(envs).base.scope)

    def go_on_from(self, batch: Batch, were_reset: Array) -> None:
        self._batch, self._recorder.awaited[were_reset] = batch, False

    def play(self) -> Rollout:
        with internals(self._envs).rolling(), self._stepping() as step:
            rollout, self._batch = self._recorder.play(self._policy, step, self._tasks, self._batch)
        return rollout

    @contextmanager
    def _stepping(self) -> Iterator[Step]:
        """Choose how an episode that ends is followed by the next. The results are the same."""
        tasks = self._tasks
        if tasks.running is None:
            yield self._envs.step
        elif isinstance(tasks, FromIterator):
            tasks.read_ahead(range(self._envs.num_envs))
            if self._steps < _STEPS_PER_TASK or len(tasks.ahead) < self._envs.num_envs:
                yield self._step_and_reset
                return
            give = partial(self._loan.give_next_tasks, tasks.ahead)
            with self._loan.tasks_given(give) as are_given:
                one_ahead = _OneTaskAhead(self._envs, self._loan, tasks)
                yield one_ahead.step if are_given else self._step_and_reset
        elif not isinstance(tasks, FromSequence) or (
            tasks.count * _STEPS_PER_TASK > self._steps * self._envs.num_envs
        ):
            yield self._step_and_reset
        else:
            options = [dict(options_of(tasks.tasks[at], at)) for at in range(tasks.count)]
            places = tasks.upcoming % tasks.count
            give = partial(self._loan.give_tasks, options, places, tasks.stride)
            with self._loan.tasks_given(give) as are_given:
                yield self._step_with_given_tasks if are_given else self._step_and_reset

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


class _OneTaskAhead:
    """Steps envs whose workers hold their next tasks, and sends further ones several at a time.

    An env that ends again before its task is sent is not really reset, so that is done here.
    """

    def __init__(self, envs: Envs, loan: Loan, tasks: FromIterator) -> None:
        self._envs, self._loan, self._tasks = envs, loan, tasks
        self._lacking: set[int] = set()  # The envs that have no task in their worker.
        self._most_lacking = envs.num_envs // 3

    def step(self, actions: Any, ids: None) -> Batch:
        batch = None
        try:
            batch = self._envs.step(actions)
            return self._begin_episodes(batch) if count_nonzero(batch.done) else batch
        except BaseException as error:
            if self._lacking and not (batch is None and isinstance(error, UsageError)):
                # These may only seem to have been reset, so they must not be stepped.
                scope = internals(self._envs).base.scope
                with suppress(Closed):
                    self._loan.lend(scope.select(np.array(sorted(self._lacking))))
            raise

    def _begin_episodes(self, batch: Batch) -> Batch:
        ended, lacking = batch.done.nonzero()[0], self._lacking
        options = dict(zip(ended.tolist(), self._tasks.begin(ended), strict=True))
        if late := sorted(lacking.intersection(options)):
            resets = self._envs.reset(late, options=[options[env] for env in late])
            batch = with_other_resets(batch, resets)
        lacking.update(options)
        if len(lacking) > self._most_lacking:
            ahead = self._tasks.ahead
            self._loan.give_next_tasks({env: ahead[env] for env in lacking if env in ahead})
            lacking.difference_update(ahead)
        return batch
