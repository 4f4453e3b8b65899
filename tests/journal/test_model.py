"""Random requests, checkpoints and faults on the journal's rules, against envs that never fail.

The workers are real, but run in this thread, and only when a rule says so.
"""

import contextlib
import mmap
from collections import deque
from functools import partial

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from stepwell._pool.calls import PendingCall, call_method
from stepwell._pool.dispatch import Dispatch
from stepwell._pool.faults import Loss
from stepwell._pool.ledger import Ledger, State
from stepwell._pool.oldest import oldest_rows
from stepwell._pool.replay.recovery import Recovery
from stepwell._pool.rows import Blocks, Scope
from stepwell._pool.snapshots import Codec
from stepwell._sources import resolve
from stepwell._sources.base import Recipe
from stepwell._transport.board import Board
from stepwell._transport.messages import Assignment, Call, Description, Op
from stepwell._transport.row_writer import Abandoned, RowWriter
from stepwell._transport.status import Doing, WorkerStatus
from stepwell._values.pickling import Sealed
from stepwell._values.spaces import Layout
from stepwell._worker.worker import Worker
from tests.journal.envs import BehindHandle, Drift

COUNT, OWNER = 3, -1
SCOPE = Scope(np.arange(COUNT))
IDS = st.lists(st.integers(0, COUNT - 1), unique=True, min_size=1)
KINDS = [Drift, BehindHandle, Drift]


class Fuse:
    """Lets so many steps pass, and then runs its fault."""

    steps, fault = None, None


def fused(kind):
    class Fused(kind):
        def step(self, action):
            result = super().step(action)
            if Fuse.steps is not None:
                Fuse.steps -= 1
                if Fuse.steps < 0:
                    Fuse.steps = None
                    Fuse.fault()
            return result

    return partial(Fused, length=3)


SOURCE = resolve([*map(fused, KINDS)], Recipe())


class Machine(RuleBasedStateMachine):
    """It stands in for the supervisor too."""

    blocks, critical = Blocks(COUNT, 1), contextlib.nullcontext()

    def __init__(self):
        super().__init__()
        self.envs = [kind(length=3) for kind in KINDS]
        self.expected, self.failed, self.interrupted = {}, set(), set()
        spaces = self.envs[0].observation_space, self.envs[0].action_space
        self.memory = mmap.mmap(-1, 2**16)
        self.board = Board(*map(Layout, spaces), (), COUNT, range(COUNT), lambda _: self.memory)
        marks = self.board.answered, self.board.answered_at
        self.ledger = Ledger(*marks, (), lambda: 0.0, restart=True)
        description = Sealed(Description(*spaces, None, {}), remote=False)
        self.dispatch = Dispatch(self, self.board, self.ledger, description, True)
        codec = Codec(self.board, [""] * COUNT)
        self.dispatch.recovery = Recovery(self.dispatch, codec, replays=True)
        self.links, self.requests, self.replies = [None], deque(), deque()
        self.calls, self.losses = [], 0

    def check_open(self):
        pass

    def setters(self, row):
        return {}

    def post(self, worker, request, listener):
        if self.links[0] is None:
            self.status = WorkerStatus()
            writer = RowWriter(self.status, self.replies.append, None)
            self.links[0] = Worker(writer, lambda _: self.memory, remote=False)
            maker = SOURCE.engine_maker(range(COUNT), Recipe(), [None] * COUNT, remote=False)
            self.links[0].handle(Assignment(maker, range(COUNT), COUNT, None, {}, (0, 1), ()))
            self.links[0].handle(listener.introduction())
        self.requests.append(request)

    # The caller. The model's envs do at once what they are asked.

    @initialize()
    def start(self):
        self.reset(list(range(COUNT)), 0, None)

    @rule(ids=IDS, seed=st.integers(0, 9), start=st.none() | st.just(2.0))
    def reset(self, ids, seed, start):
        options = start and {"start": start}
        for i in ids:
            if self.ledger.states[i] == State.BUSY and self.ledger.ops[i] != Op.RESET:
                self.failed.add((i, self.ledger.tickets[i]))  # It gets no second try.
            self.expected[i] = self.envs[i].reset(seed=seed, options=options)[0].item(), 0.0
        sealed = options and [Sealed(options, remote=False)] * len(ids)
        outcomes = self.ledger.post_resets(SCOPE.select(ids), [seed] * len(ids), sealed, OWNER)
        self.dispatch.carry_out(outcomes, False, {})

    @rule(action=st.integers(0, 1), op=st.sampled_from([Op.STEP, Op.STEP_WITH_AUTORESET]))
    def step(self, action, op):
        if not (ids := np.flatnonzero(self.ledger.states == State.IDLE).tolist()):
            return
        for i in ids:
            obs, reward, done, _, _ = self.envs[i].step(action)
            obs = self.envs[i].reset()[0] if done and op is not Op.STEP else obs
            self.expected[i] = obs.item(), reward
        self.dispatch.write_actions(rows := SCOPE.select(ids), [np.full(len(ids), action)])
        self.dispatch.carry_out(self.ledger.post_steps(rows, op, OWNER), False, {})

    @rule(i=st.integers(0, COUNT - 1))
    def call(self, i):
        self.envs[i].blow(0.25)
        self.calls.append(PendingCall())
        function = Sealed(partial(call_method, "blow", (0.25,), {}), remote=False)
        call = Call(next(self.ledger.numbers), [i], {i: function}, None, False)
        self.dispatch.post_queries(self.calls[-1], {0: call})

    @rule()
    def checkpoint(self):
        self.dispatch.recovery.keep_up()

    @rule()
    def take(self):
        rows, board = oldest_rows(self.ledger, SCOPE.all, OWNER, COUNT), self.board
        values = (each[rows.numbers] for each in (board.rewards, board.terminated, board.truncated))
        self.ledger.take(rows, results := self.ledger.results(rows, *values))
        self.dispatch.last_good.copy_observations_from(board.now, rows.index)
        assert not results.interrupted.any()
        for place, i in enumerate(rows.ids.tolist()):
            assert (board.now.arrays[0][i, 0], results.rewards[place]) == self.expected.pop(i)

    # The worker

    @rule(count=st.integers(1, 5))
    def serve(self, count):
        for _ in range(count):
            if self.requests:
                self.links[0].handle(self.requests.popleft())
            self.hear()

    def hear(self):
        while self.replies:
            self.dispatch.on_reply(0, self.replies.popleft())

    @rule(steps=st.none() | st.integers(0, 4))
    def die(self, steps):
        """Within a step or a replay, or else idle. Never so often that an env is given up."""
        if self.links[0] is None or self.losses == 4:
            return
        self.activity = self.status.read()._replace(doing=Doing.WAITING)
        if steps is not None and self.requests:
            Fuse.steps, Fuse.fault = steps, self.end_worker
            self.links[0].handle(self.requests.popleft())
            Fuse.steps = None
        self.hear()
        self.requests.clear()
        self.links[0], self.losses = None, self.losses + 1
        self.dispatch.on_loss(Loss(0, range(COUNT), self.activity, "died", "", None))

    def end_worker(self):
        activity = self.status.read()
        if (key := (activity.row, activity.ticket)) not in self.failed:
            self.failed.add(key)
            self.activity = activity
            raise Abandoned

    @rule(steps=st.integers(0, 2))
    def raise_in_a_step(self, steps):
        if self.requests and hasattr(self.requests[0], "op"):
            Fuse.steps, Fuse.fault = steps, self.throw
            self.serve(1)
            Fuse.steps = None

    def throw(self):
        activity = self.status.read()
        if (key := (activity.row, activity.ticket)) not in self.failed:
            self.failed.add(key)
            raise KeyError

    @rule()
    def settle(self):
        while self.requests:
            self.serve(1)
        self.take()
        self.losses = 0
        assert not self.expected
        assert all(call.is_over() and not call.faults for call in self.calls)

    def teardown(self):
        self.settle()


def test_every_row_is_that_of_a_run_with_no_fault(monkeypatch):
    monkeypatch.setattr("stepwell._pool.replay.rules.LONGEST_REPLAY", 0.0)
    monkeypatch.setattr("stepwell._pool.replay.rules._WORK_PER_CHECKPOINT", 0)
    monkeypatch.setattr("stepwell._pool.replay.journaling._LOOK_INTERVAL", 0.0)
    monkeypatch.setattr("stepwell._pool.replay.journal._MOST_ENTRIES", 2)
    run_state_machine_as_test(Machine, settings=settings(max_examples=15, stateful_step_count=60))
