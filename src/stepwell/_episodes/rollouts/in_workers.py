"""The caller's side of `rollouts(in_workers=True)`: it hands out the parts, and recovers.

A part that is lost is played again: under "replay" from snapshots of its start, and under "restart"
from new episodes.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from stepwell._batch import Batch
from stepwell._envs.base import Envs
from stepwell._envs.internals import internals
from stepwell._episodes.local_envs import LocalOutline
from stepwell._episodes.policy import Policy
from stepwell._episodes.policy_copy import Original
from stepwell._episodes.rollouts.in_caller import random_policy
from stepwell._episodes.rollouts.joining import join
from stepwell._episodes.rollouts.rollout import Rollout
from stepwell._episodes.rollouts.tasks import Tasks
from stepwell._episodes.rollouts.worker_side import Done, Job, PartFailed, Progress, play_part
from stepwell._errors import EnvError
from stepwell._pool.calls import PendingCall, open_result
from stepwell._pool.faults import Fault
from stepwell._pool.loan import Loan, Share
from stepwell._seeding import derive_seed
from stepwell._values.pickling import Sealed, seal
from stepwell._values.spaces import Array, Layout

_MOST_TRIES = 4  # Of one worker's part of one rollout.


@dataclass
class _Part:
    share: Share
    snapshots: list[bytes] = field(default_factory=list)  # Of its start, under "replay".
    tries: int = 0
    has_raised: bool = False


class InWorkers:
    """Has each worker play its part of a rollout, and joins the parts."""

    def __init__(
        self,
        envs: Envs,
        policy: Policy | None,
        action_seeds: Sequence[int],
        steps: int,
        tasks: Tasks,
        seed: int | None,
    ) -> None:
        self._envs, self._internals = envs, internals(envs)
        self._policy, self._action_seeds = policy, np.array(action_seeds)
        self._steps, self._tasks = steps, tasks
        seed = self._internals.origin.next_policy_seed() if seed is None else seed
        self._seeds = (derive_seed(seed, f"rollout {number}") for number in itertools.count())
        self._loan = Loan(self._internals.base.driver, self._internals.base.scope)
        self._layout = Layout(envs.observation_space)
        self._progress: dict[Share, Sealed[Progress]] = {}

    def go_on_from(self, batch: Batch, were_reset: Array) -> None:
        for share in self._loan.shares:
            self._set_rows(share, batch)

    def _set_rows(self, share: Share, batch: Batch) -> None:
        ids = share.rows.ids
        rows = batch[batch.ids.searchsorted(ids)]
        if share in self._progress:
            progress = self._progress[share].open()._replace(batch=rows)
        else:
            outline, policy = LocalOutline.of(self._internals, share), None
            if self._policy is None:
                policy = random_policy(outline, self._action_seeds[ids].tolist())
            progress = Progress(outline, rows, policy, np.zeros(len(ids), np.int64))
        # It is pickled for threads too, so that a second try finds it unchanged.
        self._progress[share] = seal(progress, "an observation or an info", remote=True)

    def play(self) -> Rollout:
        loan, original = self._loan, None
        if self._policy is not None:
            seed = next(self._seeds)
            original = Original(self._policy, seed, self._envs.num_envs, remote=loan.remote)
        parts = {share: _Part(share) for share in loan.shares}
        if loan.replays:
            snapshots = self._envs.snapshot()
            for share, part in parts.items():
                part.snapshots = [snapshots[env] for env in share.rows.ids.tolist()]
        calls = {share: self._post(part, original) for share, part in parts.items()}
        done: dict[Share, Done] = {}
        while calls:
            loan.wait_for_any(calls)
            for share in [share for share, call in calls.items() if call.is_over()]:
                if (result := self._read(parts[share], calls.pop(share))) is None:
                    calls[share] = self._post(parts[share], original)
                else:
                    done[share] = result
        if original:
            for result in done.values():
                original.take_over(result.changes)
        ids = [share.rows.ids for share in parts]
        return join([done[share].rollout for share in parts], self._layout, ids)

    def _post(self, part: _Part, original: Original | None) -> PendingCall:
        loan, share, ids = self._loan, part.share, part.share.rows.ids
        tasks = seal(self._tasks.share(ids, self._steps), "a task", remote=loan.remote)
        # Under "replay" an exception gets one more try, and only then costs an episode.
        restarts = loan.restarts and (part.has_raised or not loan.replays)
        parcel = original.parcel(ids) if original else None
        job = Job(self._progress[share], tasks, parcel, self._steps, restarts, loan.has_journal)
        part.tries += 1
        loan.lend(share.rows, running=True, replayed=loan.replays and part.tries == 1)
        return loan.post(share, partial(play_part, job))

    def _read(self, part: _Part, call: PendingCall) -> Done | None:
        """Take in a worker's answer. None means that its envs are ready for another try."""
        loan, share, ids = self._loan, part.share, part.share.rows.ids
        if call.faults:
            self._on_loss(part, next(iter(call.faults.values())))
            return None
        (sealed,) = call.results.values()
        result: Done | PartFailed = open_result(sealed, ids.item(0), "the policy")
        if isinstance(result, PartFailed):
            self._on_failure(part, result)
            return None
        if lost := loan.take_back(share, result.standing):
            self._on_loss(part, lost)
            return None
        self._progress[share] = result.progress
        self._tasks.catch_up(ids, result.tasks)
        loan.count(share, *result.counts)
        for env, fault in result.restarted:
            loan.fail([ids.item(env)], _in_pool(fault, share, env))
        loan.warn_of_nan(share, result.rollout.rewards.sum(0))
        return result

    def _on_failure(self, part: _Part, failed: PartFailed) -> None:
        share, loan = part.share, self._loan
        faults = {
            share.rows.ids.item(env): _in_pool(fault, share, env)
            for env, fault in sorted(failed.faults.items())
        }
        if part.has_raised or not loan.replays or part.tries == _MOST_TRIES:
            raise self._give_up(faults)
        part.has_raised = True
        self._note(faults)
        self._envs.restore(part.snapshots, share.rows.ids)

    def _on_loss(self, part: _Part, fault: Fault) -> None:
        loan, rows = self._loan, part.share.rows
        if not loan.restarts or part.tries == _MOST_TRIES:
            raise self._give_up(dict.fromkeys(rows.ids.tolist(), fault))
        loan.fail(rows.ids.tolist(), fault)
        lost = rows.ids
        if loan.replays:
            self._envs.restore(part.snapshots, rows.ids)
            if part.tries == 1:
                return
            if fault.culprit in rows.numbers.tolist():  # The same steps would end the same way.
                lost = rows.ids[rows.numbers == fault.culprit]
        self._envs.reset(lost, options=self._tasks.begin(lost))
        self._set_rows(part.share, self._internals.standing()[0])

    def _give_up(self, faults: dict[int, Fault]) -> EnvError:
        error = self._loan.error_of(faults)
        self._note(faults)
        return error

    def _note(self, faults: dict[int, Fault]) -> None:
        victims: dict[Fault, list[int]] = {}
        for env, fault in faults.items():
            victims.setdefault(fault, []).append(env)
        for fault, ids in victims.items():
            self._loan.fail(ids, fault)


def _in_pool(fault: Fault, share: Share, env: int) -> Fault:
    """Name the culprit by its row in the pool, where the worker gave its own number."""
    return dataclasses.replace(fault, culprit=share.rows.numbers.item(env))
