"""Random requests and faults on the ledger alone, against a plain model of envs and workers."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import stepwell
from stepwell._pool.faults import Loss
from stepwell._pool.ledger import Cut, Ledger, Send, State
from stepwell._pool.oldest import oldest_rows
from stepwell._pool.rows import Blocks, Rows
from stepwell._transport.messages import Failure, Op
from stepwell._transport.status import Activity, Doing

COUNT, LENGTH = 4, 2
BLOCKS = Blocks(COUNT, 2)
ALL = Rows(np.arange(COUNT), np.arange(COUNT), slice(None))
IDS = st.lists(st.integers(0, COUNT - 1), unique=True, min_size=1)
OWNERS, WORKERS = st.sampled_from([-1, -2]), st.integers(0, 1)


@dataclass
class Env:
    """`t` is the env's own count of steps, or None while it cannot be stepped."""

    t: int | None = None
    state: str = "NEW"
    length: int = 0  # As the caller has seen it.
    failures: int = 0
    # Its request in flight.
    owner: int | None = None
    op: Op | None = None
    seed: int | None = None
    stepped: bool = False
    cut: bool = False


class Machine(RuleBasedStateMachine):
    def __init__(self, restart):
        super().__init__()
        marks = np.zeros(COUNT, np.int64), np.zeros(COUNT)
        self.ledger, self.restart = Ledger(*marks, (), lambda: 0.0, restart=restart), restart
        self.envs = [Env() for _ in range(COUNT)]
        self.queues = [[], []]  # What each worker has yet to do, as (ticket, op, row).
        self.terminated = np.zeros(COUNT, bool)

    def carry_out(self, outcomes):
        for outcome in outcomes:
            if isinstance(outcome, Send):
                for row in np.sort(ALL.numbers[outcome.rows]).tolist():
                    self.queues[BLOCKS.worker_of[row]].append((outcome.ticket, outcome.op, row))
                    if outcome.op is Op.RESET:  # A second try has the seed of the first.
                        assert self.ledger.seeds[row] == self.envs[row].seed
            elif isinstance(outcome, Cut):
                assert self.restart
                self.envs[outcome.row].cut = True

    def ask(self, ids, owner, op, seed=None):
        for i in ids:
            vars(self.envs[i]).update(state="BUSY", owner=owner, op=op, seed=seed)
            self.envs[i].stepped = self.envs[i].cut = False
        return Rows(*[np.array(ids)] * 3)

    # The caller

    @rule(ids=IDS, owner=OWNERS, seed=st.none() | st.integers(0, 9))
    def reset(self, ids, owner, seed):
        rows = self.ask(ids, owner, Op.RESET, seed)
        self.carry_out(self.ledger.post_resets(rows, [seed] * len(ids), None, owner))

    @rule(ids=IDS, owner=OWNERS, op=st.sampled_from([Op.STEP, Op.STEP_WITH_AUTORESET]))
    def step(self, ids, owner, op):
        idle = [i for i in ids if self.envs[i].state == "IDLE"]
        if idle != ids:
            with pytest.raises(stepwell.UsageError):
                self.ledger.check_steppable(Rows(*[np.array(ids)] * 3))
        if idle:
            self.ledger.check_steppable(rows := self.ask(idle, owner, op))
            self.carry_out(self.ledger.post_steps(rows, op, owner))

    @rule(owner=OWNERS)
    def take(self, owner):
        for row in self.ledger.take_errors(owner):
            env = self.envs[row]
            assert env.owner == owner
            assert not self.restart or env.failures >= 3
            env.state, env.owner = "FAILED", None
        rows = oldest_rows(self.ledger, ALL, owner, COUNT)
        ends = self.terminated[rows.index].copy(), np.zeros(len(rows.ids), bool)
        results = self.ledger.results(rows, np.ones(len(rows.ids)), *ends)
        self.ledger.take(rows, results)
        for place, row in enumerate(rows.ids.tolist()):
            self.check_row(self.envs[row], owner, *(field[place] for field in results))

    def check_row(self, env, owner, reward, terminated, truncated, done, first, cut, total, length):
        assert env.owner == owner
        assert cut == truncated == env.cut == (env.op is not Op.RESET and not env.stepped)
        env.length = 0 if env.op is Op.RESET else env.length + env.stepped
        assert (reward, total, length) == (env.stepped, env.length, env.length)
        assert terminated == (env.stepped and env.length == LENGTH)
        assert first == (env.op is Op.RESET or (done and env.op is Op.STEP_WITH_AUTORESET))
        env.state, env.owner = "ENDED" if done and not first else "IDLE", None
        env.length, env.failures = env.length * (not first), env.failures * (not env.stepped)

    # The workers

    def run(self, worker, fault=None):
        """Do the next row, up to the `fault`. Return its ticket, its row and where it stopped."""
        ticket, op, row = self.queues[worker].pop(0)
        env, doing = self.envs[row], Doing.RESETTING if op is Op.RESET else Doing.STEPPING
        if op is not Op.RESET:
            assert env.t is not None, "a step has reached an env that needs a reset"
            if fault != "early":
                env.t += 1
                self.terminated[row] = env.t == LENGTH
                resets = env.t == LENGTH and op is Op.STEP_WITH_AUTORESET
                doing = Doing.AUTORESETTING if resets else doing
                env.stepped |= ticket == self.ledger.tickets[row] and (resets or not fault)
        if fault:
            env.t, env.failures = None, env.failures + 1
        elif doing is not Doing.STEPPING:
            env.t = 0
        return ticket, row, doing

    @rule(worker=WORKERS, count=st.integers(1, 4), by_message=st.booleans())
    def answer(self, worker, count, by_message):
        for _ in self.queues[worker][:count]:
            ticket, row, _ = self.run(worker)
            if by_message:
                self.ledger.on_answered(row, ticket)
            else:
                self.ledger.answered[row] = ticket

    @rule(worker=WORKERS, fault=st.sampled_from(["early", "late"]))
    def raise_in_an_env(self, worker, fault):
        if self.queues[worker]:
            ticket, row, doing = self.run(worker, fault)
            self.carry_out(self.ledger.on_failed([row], ticket, Failure(doing, "", "", None)))

    @rule(worker=WORKERS, fault=st.sampled_from([None, "early", "late"]))
    def die(self, worker, fault):
        rows, activity = BLOCKS.ranges[worker], Activity(Doing.WAITING, 0, 0.0, 1)
        if fault and self.queues[worker]:
            ticket, row, doing = self.run(worker, fault)
            activity = Activity(doing, row - rows.start, 0.0, ticket)
        self.queues[worker].clear()
        for row in rows:
            self.envs[row].t = None
        loss = Loss(worker, rows, activity, "died", "", None)
        self.carry_out(self.ledger.on_loss(loss, loss.fault()))

    @invariant()
    def each_request_is_answered_or_on_its_way(self):
        queued = {(ticket, row) for queue in self.queues for ticket, _, row in queue}
        for row, env in enumerate(self.envs):
            assert State(self.ledger.states[row]).name == env.state
            assert self.ledger.owners[row] == (env.owner or 0)
            is_on_its_way = (self.ledger.tickets[row], row) in queued
            assert self.ledger.unanswered(ALL.index)[row] == is_on_its_way


@pytest.mark.parametrize("restart", [False, True])
def test_every_request_gets_its_one_right_reply(restart):
    run_state_machine_as_test(
        lambda: Machine(restart), settings=settings(max_examples=50, stateful_step_count=60)
    )
