"""What the env paid is what the seats got, whoever comes and goes and whatever learners do."""

from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import stepwell
from stepwell import MultiAgentPool
from stepwell._agents import waiting
from stepwell._envs.internals import internals
from stepwell.compat.gymnasium import VectorEnv
from tests.agents.games import in_threads, zeros

UNIT = 1024


class Step(NamedTuple):
    due: str = ""
    leaving: str = ""
    pay: dict = {}  # noqa: RUF012


class Scripted:
    """A dict env that plays its scripts in turn. The first step of each is its reset.

    With `tagged`, a reward of k in episode e is k * (1 + UNIT * e), so a sum tells its episode.
    """

    observation_space, action_space = spaces.Box(0, 10**6, (), np.int64), spaces.Discrete(2)

    def __init__(self, *scripts, agents="ab", tagged=False):
        self.possible_agents, self.scripts, self.tagged = list(agents), scripts, tagged
        self.episode, self.whole, self.paid = -1, set(), Counter()

    def reset(self, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        self.script = self.scripts[self.episode % len(self.scripts)]
        self.due = set(self.script[0].due)
        return dict.fromkeys(self.due, self.episode), {}

    def step(self, actions):
        assert actions.keys() == self.due
        self.t += 1
        (due, leaving, pay), over = self.script[self.t], self.t == len(self.script) - 1
        self.due = set(due) - set(leaving)
        self.paid.update({(agent, self.episode): k for agent, k in pay.items()})
        self.whole |= {self.episode} if over else set()
        rewards = {a: k * (1 + UNIT * self.episode * self.tagged) for a, k in pay.items()}
        ended = dict.fromkeys(leaving, True) | {"__all__": over}
        return dict.fromkeys(() if over else self.due, self.episode), rewards, ended, {}, {}


ROLES = {"ab": ["a", "b"], "c": ["c"], "d": ["d"]}
ROLE = st.sampled_from(list(ROLES))
SOME = st.text("abcd", max_size=3)
STEP = st.builds(
    Step, SOME, st.text("abcd", max_size=2), st.dictionaries(st.sampled_from("abcd"), st.just(1))
)
SCRIPT = st.builds(
    lambda first, rest: [Step(first), *rest],
    st.text("abcd", min_size=1, max_size=3),
    st.lists(STEP, min_size=1, max_size=6),
)


class Learners(RuleBasedStateMachine):
    """Each learner either trains, with autoreset, or evaluates, as a collector does."""

    pool = None

    @initialize(scripts=st.lists(SCRIPT, min_size=1, max_size=3), evaluating=st.sets(ROLE))
    def sit_down(self, scripts, evaluating):
        everyone = [Step("abcd"), Step()]
        self.env = Scripted(*scripts, everyone, agents="abcd", tagged=True)
        self.pool = MultiAgentPool(lambda: self.env, 1, roles=ROLES, backend="inline")
        self.seats = {role: self.pool.seat(role) for role in ROLES}
        self.views, self.idle, self.since = {}, {}, {}
        self.got, self.returns = Counter(), Counter()
        for role in ROLES:
            self.begin(role, role in evaluating)

    @rule(role=ROLE, evaluates=st.booleans())
    def begin(self, role, evaluates):
        """Its own reset is the one thing that may cost a learner rewards."""
        self.check(role, up_to=-1)
        self.views[role] = view = self.seats[role].view(autoreset=not evaluates)
        if evaluates:
            internals(view).begin_collecting()
        self.idle[role], self.since[role] = [], self.env.episode + 1
        view.async_reset()

    @rule(role=ROLE)
    def receive(self, role):
        view = self.views[role]
        batch = view.recv(timeout=0)
        for row, number in enumerate(batch.ids.tolist()):
            agent = view.agents[number][1]
            self.note(self.got, agent, batch.rewards[row])
            if batch.done[row]:
                self.note(self.returns, agent, batch.episode_returns[row])
            if view.autoreset or not batch.done[row]:
                self.idle[role].append(number)
        if not view.autoreset and internals(view).finished_worlds():
            is_whole = self.env.episode in self.env.whole
            assert is_whole == (internals(view).spoiled(0) is None), "a cut episode would count"
            self.check(role, up_to=self.env.episode)
            self.begin(role, evaluates=True)

    def note(self, tally, agent, reward):
        if reward:
            episodes, count = divmod(int(reward), UNIT)
            assert episodes % count == 0, "a row mixes episodes"
            tally[agent, episodes // count] += count

    @rule(role=ROLE)
    def send(self, role):
        ids, self.idle[role] = self.idle[role], []
        self.views[role].send([0] * len(ids), ids)

    @rule(rounds=st.integers(1, 8))
    def play_on(self, rounds):
        for role in list(ROLES) * rounds:
            self.receive(role)
            self.send(role)

    def check(self, role, up_to):
        for agent in ROLES[role]:
            for episode in range(self.since.get(role, 0), up_to + 1):
                key = agent, episode
                assert self.got[key] == self.returns[key] == self.env.paid[key], key

    def teardown(self):
        if self.pool is None:
            return
        with self.pool:
            latest = self.env.episode
            for _ in range(200):  # All are due in the last script, and then hear what is held.
                self.play_on(1)
                if self.env.episode > latest + len(self.env.scripts) + 1:
                    break
            else:
                pytest.fail("the world has stopped")
            for role in ROLES:
                self.check(role, up_to=latest)
            assert self.got <= self.env.paid


TestLearners = Learners.TestCase
TestLearners.settings = settings(max_examples=30, stateful_step_count=15)

APART = {"a": ["a"], "b": ["b"]}
# In every second episode, a folds at once and b wins 5 with no move.
FOLD = [Step("a"), Step(pay={"a": -5, "b": 5})]
PLAY = [Step("a"), Step("b"), Step(pay={"a": 1, "b": -1})]


def against_fallback(*scripts, role="b", **options):
    pool = MultiAgentPool(lambda: Scripted(*scripts), 1, roles=APART, backend="inline", **options)
    pool.set_fallback("a" if role == "b" else "b", zeros)
    return pool, pool.seat(role)


def test_an_agent_that_earns_without_a_move_has_an_episode(tmp_path):
    pool, seat = against_fallback(FOLD, PLAY)
    with pool:
        evaluation = stepwell.evaluate(seat, episodes=4)
        store = stepwell.collect(seat, episodes=2, store=tmp_path)
        env, seen = seat.env(0), []
        for _ in range(2):
            env.reset()
            seen.append(env.step(0)[1:3])
    assert (evaluation.returns.tolist(), evaluation.lengths.tolist()) == ([5, -1] * 2, [0, 1] * 2)
    assert [(len(e), e.total_reward, e.terminated) for e in store] == [(0, 5, True), (1, -1, True)]
    assert seen == [(5, True), (-1, True)]


def test_what_is_earned_without_a_move_reaches_rollouts():
    pool, seat = against_fallback(FOLD, FOLD, PLAY)
    with pool:
        rollout = next(stepwell.rollouts(seat, zeros, steps=6))
    assert rollout.rewards.T.tolist() == rollout.episode_returns.T.tolist() == [[5, 5, -1] * 2]
    assert rollout.valid.T.tolist() == [[False, False, True] * 2]
    assert rollout.obs.T.tolist() == [[2, 2, 2, 5, 5, 5]]  # It acts only on what it can act on.


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_what_is_earned_without_a_move_reaches_the_adapters(mode):
    pool, seat = against_fallback(FOLD, PLAY)
    with pool:
        envs = VectorEnv(seat, autoreset_mode=mode)
        envs.reset()
        steps = [envs.step(np.zeros(1, int)) for _ in range(8)]
    assert [rewards[0] for _, rewards, ended, _, _ in steps if ended[0]][:4] == [5, -1] * 2


LATE_PAY = [Step("ab"), Step("b", "a"), Step("b"), Step(pay={"a": 10, "b": 10})]
JOINS_LATE = [Step("a"), Step("a"), Step("", "a"), Step(), Step("b"), Step(pay={"b": 20})]
COMES_BACK = [Step("ab"), Step("b", "a", {"a": 1}), Step("ab"), Step(pay={"a": 2})]


@pytest.mark.parametrize(
    ("script", "role", "total", "length"),
    [(LATE_PAY, "a", 10, 1), (JOINS_LATE, "b", 20, 1), (COMES_BACK, "a", 3, 2)],
)
def test_agents_that_leave_join_late_and_come_back(script, role, total, length):
    pool, seat = against_fallback(script, role=role)
    with pool:
        (episode,) = stepwell.collect(seat, episodes=1)
        rollout = next(stepwell.rollouts(seat, zeros, steps=length))
    assert (episode.total_reward, len(episode), episode.terminated) == (total, length, True)
    assert (rollout.rewards.sum(), rollout.episode_returns[-1, 0]) == (total, total)


@pytest.mark.parametrize("script", [LATE_PAY, COMES_BACK])
def test_what_comes_after_a_last_row_that_was_given_at_once_is_an_error(script):
    with MultiAgentPool(lambda: Scripted(script), 1, autoreset=False, backend="inline") as pool:
        seat = pool.seat("a")
        seat.reset()
        assert seat.step([0, 0]).done.tolist() == [True, False]
        if script is LATE_PAY:
            seat.step([0], [1])
        with pytest.raises(stepwell.Error, match=r"agent 'a' of world 0.*autoreset=True"):
            seat.step([0], [1])


def test_a_parallel_env_brings_an_agent_back():
    class Parallel(Scripted):
        def observation_space(self, agent):
            return Scripted.observation_space

        def action_space(self, agent):
            return Scripted.action_space

        @property
        def agents(self):
            return sorted(self.due)

    with MultiAgentPool(lambda: Parallel(COMES_BACK), 1, backend="inline") as pool:
        episodes = stepwell.collect(pool.seat("a"), episodes=1)
    assert [(len(e), e.total_reward) for e in episodes] == [(2, 3), (3, 0)]


@pytest.mark.parametrize("roles", [None, APART])
def test_a_step_limit_pays_the_move_that_was_in_flight(roles):
    turns = [Step("a"), *[Step("b", pay={"a": 1}), Step("a", pay={"b": 1})] * 5]
    with MultiAgentPool(lambda: Scripted(turns), 1, roles=roles, backend="inline") as pool:
        seats = [pool.seat(role) for role in pool.roles]
        results = in_threads(
            *(lambda s=s: stepwell.evaluate(s, episodes=1, max_episode_steps=2) for s in seats)
        )
    assert [total for each in results for total in each.returns] == [2, 2]


@pytest.mark.parametrize("roles", [None, APART])
@pytest.mark.parametrize(
    ("last_due", "pay", "b_got"),
    [("ab", {"b": 7}, [(0, 7)]), ("a", {"b": 7}, [(0, 7)]), ("ab", {}, [])],
)
def test_a_step_limit_pays_an_agent_that_has_not_moved(roles, last_due, pay, b_got):
    script = [Step("a"), Step(last_due, pay={"a": 1} | pay), Step()]
    with MultiAgentPool(lambda: Scripted(script), 1, roles=roles, backend="inline") as pool:
        seats = [pool.seat(role) for role in pool.roles]

        def by_all(play):
            return in_threads(*(partial(play, s, episodes=1, max_episode_steps=1) for s in seats))

        episodes = [each for own in by_all(stepwell.collect) for each in own]
        scores = by_all(stepwell.evaluate)
    assert [(len(each), each.total_reward) for each in episodes] == [(1, 1), *b_got]
    assert [x for each in scores for x in each.returns] == [each.total_reward for each in episodes]


def test_an_action_that_another_seats_step_limit_kept_from_running_is_no_step():
    script = [Step("ab"), Step("a", pay={"b": 3}), Step("ab"), Step()]
    with MultiAgentPool(lambda: Scripted(script), 1, roles=APART, backend="inline") as pool:
        collect = partial(stepwell.collect, episodes=1, max_episode_steps=2)
        _, (b,) = in_threads(*(partial(collect, pool.seat(role)) for role in APART))
    assert (b.rewards.tolist(), len(b.actions), len(b.obs), b.truncated) == ([3], 1, 2, True)


def test_a_long_episode_of_fallbacks_alone_is_an_error_that_loses_nothing(monkeypatch):
    monkeypatch.setattr(waiting, "MOST_FALLBACK_MOVES", 5)
    script = [Step("ab"), Step("b", "a", {"a": 1}), *[Step("b")] * 6, Step(pay={"a": 10})]
    pool, seat = against_fallback(script, role="a")
    with pool:
        seat.reset()
        with pytest.raises(stepwell.Error, match="fallbacks have made 5 moves in world 0"):
            seat.step([0])
        assert seat.recv().rewards.tolist() == [11]
