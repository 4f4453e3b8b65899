"""When checkpoints are due, and when tries run out. No clock is read."""

from dataclasses import replace

import numpy as np

from stepwell._pool.faults import Loss
from stepwell._pool.replay.journal import Journal
from stepwell._pool.replay.rules import MOST_LOSSES_IN_A_ROW, CheckpointSchedule, Tries
from stepwell._pool.rows import Blocks
from stepwell._transport.status import Activity, Doing


def new_schedule(workers=1):
    """With one env per worker."""
    return CheckpointSchedule(
        Journal(workers, np.dtype([("ticket", "i8")])), Blocks(workers, workers)
    )


def due(schedule, *seconds, replaying=()):
    return list(schedule.due(np.array(seconds, float), replaying))


def gaps(timings):
    """The work between checkpoints that take so long each."""
    schedule, moments, clock = new_schedule(), [], iter(np.arange(0, 1000, 1 / 16))
    for seconds in timings:
        moments.append(next(now for now in clock if due(schedule, now)))
        schedule.on_saved(0, [0], seconds)
    return np.diff(moments).tolist()


def test_a_replay_does_not_put_off_the_next_checkpoint():
    schedule = new_schedule()
    assert due(schedule, 0.6) == []
    assert due(schedule, 1.2, replaying=[0]) == []
    assert due(schedule, 0.6) == []
    assert due(schedule, 0.75) == [0]


def test_a_checkpoint_that_was_lost_with_its_worker_is_due_again():
    schedule = new_schedule()
    assert due(schedule, 0.75) == [0]
    assert due(schedule, 0.75) == []
    schedule.on_loss(Loss(0, range(1), Activity(Doing.STEPPING, 0, 0.0, 1), "died", "", None))
    assert due(schedule, 0.75) == [0]


def test_only_lasting_slowness_spreads_checkpoints_out():
    assert gaps([0.001, 0.001, 0.001, 1.0, 1.0, 0.001, 0.001]) == [0.75] * 6
    assert gaps([1.0, 1.0, 1.0, 0.001, 0.001]) == [0.75, 0.75, 24.0, 0.75]


def test_workers_that_are_nearly_due_save_together():
    schedule = new_schedule(3)
    assert due(schedule, 0.7, 0.6, 0.1) == []
    assert due(schedule, 0.75, 0.7, 0.1) == [0, 1]


def test_a_worker_that_is_always_lost_just_after_its_replay_is_given_up():
    tries, given_up = Tries(ledger=None), []
    for ticket in range(1, 2 * MOST_LOSSES_IN_A_ROW + 1):
        tries.on_replayed(0, ticket)
        loss = Loss(0, range(2), Activity(Doing.WAITING, 0, 0.0, ticket), "", "", None)
        given_up.append(list(tries.to_give_up(loss)))
    assert given_up == [[]] * (2 * MOST_LOSSES_IN_A_ROW - 1) + [[0, 1]]
    assert not tries.to_give_up(replace(loss, activity=loss.activity._replace(ticket=ticket + 1)))
