"""A policy in the workers draws its own random numbers, and sees the caller's modules."""

import importlib
import itertools
import random
import sys
from functools import partial

import numpy as np
import pytest

from stepwell import Decision, Pool, UsageError, WorkerDied, collect, evaluate, rollouts
from tests.episodes.tasks import Errand, steady
from tests.journal.envs import BehindHandle
from tests.support.envs import send_by_value
from tests.support.system import KILLED

send_by_value(__name__)

AGENT = """
import numpy as np
from stepwell import Decision
from tests.episodes.tasks import Errand

LEVEL = 1
GENERATOR = np.random.default_rng(0)
WEIGHTS = np.zeros(10**6)

class Levelled(Errand):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, LEVEL, *rest

def policy(batch):
    return Decision([LEVEL] * len(batch), {"drawn": GENERATOR.random(len(batch))})

def weighing(batch):
    return [int(WEIGHTS[0])] * len(batch)
"""


@pytest.fixture
def agent(tmp_path, monkeypatch):
    (tmp_path / "some_agent.py").write_text(AGENT)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("some_agent")
    del sys.modules["some_agent"]


def drawing():
    own, old, plain = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    draws = [np.random.random, random.random, own.random, old.random, plain.random]

    def policy(batch):
        drawn = [[draw() for draw in draws] for _ in range(len(batch))]
        return Decision([0] * len(batch), {"drawn": drawn})

    return policy


def draws_of(pool, policy):
    options = {"tasks": [{"length": 2}], "episodes": 8, "group_size": 8, "seed": 0}
    kept = [*collect(pool, policy, in_workers=True, **options)]
    kept += collect(pool, policy, in_workers=True, **options)
    kept += itertools.islice(rollouts(pool, policy, steps=2, seed=0, in_workers=True), 2)
    return np.concatenate([each.extras["drawn"].ravel() for each in kept])


@pytest.mark.parametrize("options", [{"isolate_rng": False}, {"backend": "thread"}])
def test_no_random_number_is_drawn_twice(options):
    with Pool(Errand, 2, workers=2, **options) as pool:
        drawn = draws_of(pool, drawing())
    assert len(set(drawn)) == len(drawn) == 200


def test_the_draws_follow_from_the_pools_seed():
    def draws(seed):
        with Pool(Errand, 1, seed=seed) as pool:
            return draws_of(pool, drawing()).tolist()

    assert draws(1) == draws(1)


def test_a_policy_sees_its_module_as_it_stands_at_the_call(agent):
    with Pool(agent.Levelled, 2, workers=2) as pool:
        drawn = draws_of(pool, agent.policy)
        assert len(set(drawn)) == len(drawn)
        stream = rollouts(pool, agent.policy, steps=2, in_workers=True)
        for agent.LEVEL in (2, 3, 1):
            rollout = next(stream)
            assert (rollout.actions == agent.LEVEL).all()
            assert (rollout.rewards == 1).all()  # The envs keep the settings of the pool's making.
        agent.LEVEL = 4
        assert collect(pool, agent.policy, episodes=1, in_workers=True)[0].actions[0] == 4

        evaluate(pool, agent.weighing, episodes=1, in_workers=True)
        agent.WEIGHTS[0] = 1  # It is too large to be carried.
        with pytest.raises(UsageError, match=r"reads some_agent\.WEIGHTS, which has other values"):
            evaluate(pool, agent.weighing, episodes=1, in_workers=True)


def test_the_journal_can_play_a_reset_after_the_workers_have_played():
    with Pool(BehindHandle, 1, backend="inline", journal=True, seed=0) as pool:
        pool.reset()
        evaluate(pool, episodes=2, in_workers=True)
        pool.reset()
        pool.step([0])
        saved = pool.snapshot()
        expected = pool.step([1]).obs
        pool.restore(saved)
        assert np.array_equal(pool.step([1]).obs, expected)


def test_a_generator_that_the_first_call_makes_is_seeded():
    class Lazy:
        generator = None

        def __call__(self, batch):
            self.generator = self.generator or np.random.default_rng(0)
            drawn = {"drawn": self.generator.random(len(batch)), "episode": batch.episode_ids}
            answer = Decision(steady(batch), drawn | {"step": batch.obs[:, 0].copy()})
            batch.obs[:] = -1
            return answer

    with Pool(Errand, 2, workers=2, backend="thread") as pool:
        play = partial(collect, pool, Lazy(), tasks=[{"length": 3}], group_size=4, in_workers=True)
        episodes = [*play(), *play()]
    assert len({number for each in episodes for number in each.extras["drawn"]}) == 24
    assert all(each.extras["step"].tolist() == [0, 1, 2] for each in episodes)
    assert all(each.extras["episode"].tolist() == [each.index] * 3 for each in episodes)


@pytest.mark.parametrize("name", ["mean", "seen", "generator"])
def test_a_change_that_an_evaluation_would_drop_is_an_error(name):
    class Changing:
        def __init__(self):
            self.mean, self.seen = np.zeros(2), []

        def __call__(self, batch):
            if 40 in batch.episode_ids:  # Only the last episode does it.
                changed = {"mean": self.mean + 1, "seen": [1], "generator": random.Random(0)}
                setattr(self, name, changed[name])
            return steady(batch)

    pool = Pool(Errand, 3, backend="inline")
    with pool, pytest.raises(UsageError, match=f"changed policy.{name}"):
        evaluate(pool, Changing(), tasks=[{"length": 2}], episodes=41, in_workers=True)


@pytest.mark.parametrize("make", [dict, lambda: [0] * 3, lambda: np.zeros(3)])
def test_an_evaluation_lets_a_policy_keep_a_state_for_each_env(make):
    class Recurrent:
        state = None

        def __call__(self, batch):
            self.state = make() if self.state is None else self.state
            for env, first in zip(batch.ids, batch.first, strict=True):
                self.state[env] = 0 if first else self.state[env] + 1
            return [int(self.state[env]) % 2 for env in batch.ids]

    with Pool(Errand, 3, workers=2, backend="thread") as pool:
        episodes = collect(pool, Recurrent(), tasks=[{"length": 3}] * 7, in_workers=True)
    assert [each.actions.tolist() for each in episodes] == [[0, 1, 0]] * 7


@pytest.mark.filterwarnings(f"ignore:worker 0 .*{KILLED}")
def test_a_fatal_step_is_made_up_for_only_by_the_same_actions(tmp_path):
    def tasks(name):
        return [{"length": 4}, {"length": 3, "fault": "die", "at": 2, "once": tmp_path / name}]

    with Pool(Errand, 2, workers=1, on_error="restart") as pool:
        play = partial(evaluate, pool, seed=0, in_workers=True)
        assert play(steady, tasks=tasks("steady")).lengths.tolist() == [4, 3]
        evaluation = play(drawing(), tasks=tasks("recorded"), on_failure="record")
        assert (evaluation.lengths.tolist(), list(evaluation.errors)) == ([4, 0], [1])
        assert "draws random numbers" in evaluation.errors[1]
        with pytest.raises(WorkerDied, match=r"(?s)draws random numbers.*playing episode 1"):
            play(lambda batch: np.random.randint(2, size=len(batch)), tasks=tasks("raised"))
