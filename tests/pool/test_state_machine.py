"""Random legal and illegal calls against a plain model: on the ledger, and on real workers."""

from functools import partial

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)

import stepwell
from stepwell._pool.ledger import Ledger, State
from tests.support.envs import Counter

COUNT, LENGTH, POISON = 4, 3, 1
IDS = st.lists(st.integers(0, COUNT - 1), unique=True, min_size=1)
OWNERS = st.sampled_from([101, 102])


class LedgerMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.ledger = Ledger(np.zeros(COUNT, np.int64))
        self.states, self.owners = ["NEW"] * COUNT, [None] * COUNT
        self.queues = [[] for _ in range(COUNT)]  # The tickets that each env has yet to answer.

    def posted(self, ids, owner, ticket):
        for i in ids:
            self.states[i], self.owners[i] = "BUSY", owner
            self.queues[i].append(ticket)

    def ready(self, owner):
        return [i for i in range(COUNT) if self.owners[i] == owner and not self.queues[i]]

    @rule(ids=IDS, owner=OWNERS)
    def reset(self, ids, owner):
        self.posted(ids, owner, self.ledger.post_reset(np.array(ids), owner))

    @rule(ids=IDS, owner=OWNERS)
    def step(self, ids, owner):
        post = partial(self.ledger.post_step, np.array(ids), np.array(ids), owner)
        if all(self.states[i] == "IDLE" for i in ids):
            self.posted(ids, owner, post())
        else:
            with pytest.raises(stepwell.UsageError):
                post()

    @rule(ids=IDS, by_message=st.booleans())
    def worker_answers(self, ids, by_message):
        for i in ids:
            if self.queues[i] and by_message:
                self.ledger.answer(i, self.queues[i].pop(0))
            elif self.queues[i]:
                self.ledger.answered[i] = self.queues[i].pop(0)

    @rule(owner=OWNERS, outcome=st.sampled_from(["IDLE", "IDLE", "ENDED", "FAILED"]))
    def take(self, owner, outcome):
        rows = np.array(self.ready(owner), int)
        if outcome == "FAILED":
            self.ledger.take_errors(rows)
        else:
            self.ledger.take(rows, np.full(len(rows), outcome == "ENDED"))
        for i in rows:
            self.states[i], self.owners[i] = outcome, None

    @invariant()
    def agrees(self):
        assert [State(state).name for state in self.ledger.states] == self.states
        for owner in (101, 102):
            assert np.flatnonzero(self.ledger.ready(slice(None), owner)).tolist() == self.ready(
                owner
            )


def test_ledger():
    run_state_machine_as_test(LedgerMachine, settings=settings(max_examples=60))


class Poisonable(Counter):
    def step(self, action):
        if action == POISON:
            raise ValueError("poisoned")
        return super().step(action)


class PoolMachine(RuleBasedStateMachine):
    """Two views of the same envs, one with autoreset. `replies[i]` is (view, obs or None)."""

    def __init__(self, pool):
        super().__init__()
        self.views = [pool.view(autoreset=False), pool.view(autoreset=True)]
        pool.reset()
        self.t = dict.fromkeys(range(COUNT), 0)  # Of the envs that may be stepped.
        self.replies = {}

    def expect(self, view, call, ids, exactly=True):
        if failed := sorted(i for i in ids if self.replies[i][1] is None):
            with pytest.raises(stepwell.EnvError, match="poisoned") as raised:
                call()
            assert raised.value.ids
            assert set(raised.value.ids) <= set(failed)
            for i in raised.value.ids:
                del self.replies[i]
            return None
        batch = call()
        assert not exactly or batch.ids.tolist() == ids
        for i, obs, step_obs in zip(batch.ids.tolist(), batch.obs, batch.step_obs, strict=True):
            assert self.replies.pop(i) == (view, step_obs)
            assert obs == (step_obs % LENGTH if view else step_obs)
            if obs < LENGTH:
                self.t[i] = obs
        return batch

    @rule(view=st.integers(0, 1), ids=IDS, wait=st.booleans())
    def reset(self, view, ids, wait):
        for i in ids:
            self.t.pop(i, None)
            self.replies[i] = view, 0
        if wait:
            self.expect(view, lambda: self.views[view].reset(ids), ids)
        else:
            self.views[view].async_reset(ids)

    @rule(view=st.integers(0, 1), ids=IDS, wait=st.booleans(), poisoned=st.integers(0, 20))
    def step(self, view, ids, wait, poisoned):
        actions = [POISON * (i == poisoned) for i in ids]
        call = partial(self.views[view].step if wait else self.views[view].send, actions, ids)
        if not all(i in self.t for i in ids):
            with pytest.raises(stepwell.UsageError):
                call()
            return
        for i in ids:
            t = self.t.pop(i) + 1
            self.replies[i] = view, None if i == poisoned else t
        if wait:
            self.expect(view, call, ids)
        else:
            call()

    @rule(view=st.integers(0, 1), n=st.none() | st.integers(1, COUNT))
    def recv(self, view, n):
        mine = sorted(i for i, (owner, _) in self.replies.items() if owner == view)
        if not mine:
            with pytest.raises(stepwell.UsageError):
                self.views[view].recv(n)
        elif n is None or any(self.replies[i][1] is None for i in mine):
            self.expect(view, self.views[view].recv, mine)
        else:
            batch = self.expect(view, partial(self.views[view].recv, n), mine, exactly=False)
            assert len(batch) == min(n, len(mine))


@pytest.mark.filterwarnings("ignore:(?s).*A reset had replaced")
def test_pool(backend):
    with stepwell.Pool(partial(Poisonable, LENGTH), COUNT, workers=3, backend=backend) as pool:
        run_state_machine_as_test(lambda: PoolMachine(pool), settings=settings(max_examples=40))
