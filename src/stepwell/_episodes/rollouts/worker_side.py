"""One worker's part of a rollout under `in_workers=True`."""

from typing import Any, NamedTuple

import numpy as np

from stepwell._batch import Batch, after_resets, columns_of, infos_of, layout_of, with_rows
from stepwell._episodes.local_envs import LocalEnvs, LocalOutline
from stepwell._episodes.policy_copy import Changes, Copy, Parcel
from stepwell._episodes.rollouts.joining import pack
from stepwell._episodes.rollouts.recording import Recorder
from stepwell._episodes.rollouts.rollout import Rollout
from stepwell._episodes.rollouts.tasks import Tasks
from stepwell._errors import UsageError
from stepwell._pool.faults import Fault, may_restart
from stepwell._pool.loan import Standing
from stepwell._random_policy import RandomPolicy
from stepwell._state.snapshot import Uncopyable
from stepwell._transport.results import results_of
from stepwell._transport.status import Doing
from stepwell._values.copies import with_own_objects
from stepwell._values.infos import Infos
from stepwell._values.pickling import Sealed, dump_result
from stepwell._values.spaces import Array, count_nonzero
from stepwell._worker.runner import LocalRunner


class Progress(NamedTuple):
    """What a worker's envs go on from. The caller keeps it between rollouts."""

    outline: LocalOutline
    batch: Batch
    random_policy: RandomPolicy | None
    failures: Array  # How often each env has failed since its last good step.


class Job(NamedTuple):
    """What the caller asks of one worker."""

    progress: Sealed[Progress]
    tasks: Sealed[Tasks]
    policy: Parcel | None
    steps: int
    restarts: bool  # Whether an env that fails is restarted, or ends the job.
    saves: bool  # Whether the caller needs the envs' states, for its journal.


class Done(NamedTuple):
    """A worker's answer, if it has played all steps."""

    rollout: Rollout  # As `pack` makes it.
    progress: Sealed[Progress]
    tasks: Tasks
    standing: Standing
    counts: list[Array]
    changes: Changes
    restarted: list[tuple[int, Fault]]


class PartFailed(NamedTuple):
    faults: dict[int, Fault]


class _GivenUp(Exception):
    """An env has failed and is not restarted, which ends the job."""


def play_part(job: Job, runner: LocalRunner, ticket: int) -> Done | PartFailed:
    """Play this worker's part of one rollout."""
    (outline, batch, random_policy, failures), tasks = job.progress.open(), job.tasks.open()
    envs = LocalEnvs(runner, outline, ticket)
    envs.go_on_from(batch)
    batch.ids = envs.all.ids.copy()
    copy = job.policy and Copy(job.policy, is_renewed=True)
    policy = copy or random_policy
    assert policy is not None
    steps = _Steps(envs, tasks, failures, job.restarts)
    steps.note(batch)
    try:
        rollout, batch = Recorder(outline, job.steps).play(policy, steps.step, tasks, batch)
    except _GivenUp:
        return PartFailed(envs.failed)
    changes = copy.changes() if copy else []
    states = [_save(runner, row) for row in outline.own] if job.saves else []
    rows = runner.writer.board.now.export(envs.all.numbers)
    outline.runner = None
    return Done(
        pack(rollout, runner.writer.board.observation_layout, outline.ids),
        Sealed.of_pickle(dump_result(Progress(outline, batch, random_policy, failures))),
        tasks,
        Standing(rows, envs.returns, envs.lengths, states),
        envs.take_counts(),
        changes,
        steps.restarted,
    )


def _save(runner: LocalRunner, row: int) -> bytes:
    runner.writer.begin(Doing.SAVING, row)
    try:
        return runner.engine.save(row)
    except Uncopyable as error:
        raise UsageError(
            "on a pool with a journal, rollouts(in_workers=True) needs envs that can be copied, "
            f"and these cannot: {str(error).rstrip('.')}. Leave in_workers out, or use "
            'on_error="restart".'
        ) from None


class _Steps:
    """Steps all envs, and resets those that end or fail with their next tasks."""

    def __init__(self, envs: LocalEnvs, tasks: Tasks, failures: Array, restarts: bool) -> None:
        self.restarted: list[tuple[int, Fault]] = []
        self._envs, self._tasks, self._failures, self._restarts = envs, tasks, failures, restarts

    def note(self, batch: Batch) -> Batch:
        """Keep the last good observations, before the policy can change them."""
        if self._restarts:
            self._last_good = with_own_objects([column.copy() for column in columns_of(batch)])
        return batch

    def step(self, actions: Any, ids: None) -> Batch:
        envs = self._envs
        envs.send(actions, envs.all.ids)
        batch = envs.recv()
        if self._restarts:
            self._failures[batch.ids] = 0
        if envs.failed:
            batch = self._with_interrupted(batch, self._take_failed())
        if count_nonzero(batch.done):
            ended = batch.done.nonzero()[0]
            options = self._tasks.begin(ended)
            envs.async_reset(ended, None, options)
            while envs.failed:
                again = self._take_failed()
                places = ended.searchsorted(again).tolist()
                envs.async_reset(again, None, options and [options[at] for at in places])
            resets = envs.recv()
            if envs.failed:  # An observation cannot be unpickled.
                raise _GivenUp
            batch = after_resets(batch, resets)
        return self.note(batch)

    def _take_failed(self) -> Array:
        failed = self._envs.failed
        ids = np.array(sorted(failed))
        self._failures[ids] += 1
        if not (self._restarts and may_restart(self._failures.max())):
            raise _GivenUp
        self.restarted += failed.items()
        failed.clear()
        return ids

    def _with_interrupted(self, batch: Batch, failed: Array) -> Batch:
        """Add a row for each env that failed in its step."""
        envs, good = self._envs, batch.ids
        cut = np.ones(len(failed), np.bool_)
        totals = envs.returns[failed], envs.lengths[failed]
        results = results_of(np.zeros_like(totals[0]), cut, cut, *totals, interrupted=cut)
        ours = (
            batch.rewards, batch.terminated, batch.truncated, batch.done, batch.first,
            batch.interrupted, batch.episode_returns, batch.episode_lengths,
        )  # fmt: skip
        order = np.concatenate((good, failed)).argsort()
        fields: Any = [np.concatenate(pair)[order] for pair in zip(ours, results, strict=True)]
        columns = with_rows(self._last_good, good, columns_of(batch))
        infos = Infos(len(order)).replace(good, infos_of(batch))
        return Batch(envs.all.ids.copy(), layout_of(batch), columns, infos, None, *fields)
