"""Random legal and illegal calls on real workers, against a plain model."""

from functools import partial

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    rule,
    run_state_machine_as_test,
)

import stepwell
from tests.support.envs import Counter, send_by_value

send_by_value(__name__)

COUNT, LENGTH, POISON = 4, 3, 1
IDS = st.lists(st.integers(0, COUNT - 1), unique=True, min_size=1)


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
