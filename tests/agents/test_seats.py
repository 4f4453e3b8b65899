"""Refusals, votes, and seats that leave or never come."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import gymnasium
import pytest
from gymnasium import spaces

import stepwell
from stepwell import Closed, MultiAgentPool, SeatError, StallWarning, UsageError
from stepwell._agents import waiting
from tests.agents.games import Comings, Pair, in_threads, zeros
from tests.support import inside
from tests.support.envs import Counter
from tests.support.processes import run_script

ROLES = {"left": ["a"], "right": ["b"]}


@contextmanager
def playing(worlds=2, **options):
    """A pool and its two seats, whose agents are all due."""
    with MultiAgentPool(Pair, worlds, roles=ROLES, **{"backend": "thread", **options}) as pool:
        left, right = pool.seat("left"), pool.seat("right")
        left.async_reset()
        right.reset()
        left.recv()
        yield pool, left, right


@contextmanager
def waiting_in_a_thread(pool, call):
    """The future of a call that has begun to wait."""
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(call)
        while not inside.has_waiting_seat(pool) and not future.done():
            threading.Event().wait(0.001)
        yield future


@pytest.fixture
def bystander():
    """A thread that could drive a seat, for all that the pool knows."""
    release = threading.Event()
    thread = threading.Thread(target=release.wait)
    thread.start()
    yield
    release.set()
    thread.join()


class Mixed(Pair):
    def action_space(self, agent):
        return spaces.Discrete(2 if agent == "a" else 3)


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        (Comings, {"roles": {"x": ["a"]}}, r"miss the agents \['b', 'c'\]"),
        (Pair, {"roles": {"x": ["a", "b"], "y": ["b"]}}, r"\['b'\] more than once"),
        (Pair, {"roles": {"x": ["a", "b", "z"]}}, r"name the agents \['z'\]"),
        (Pair, {"roles": {"x": "ab"}}, "needs a list"),
        (Pair, {"roles": ["a", "b"]}, "must be a dict"),
        (Mixed, {"roles": {"x": ["a", "b"]}}, r"'x' mixes action spaces: agent 'a'.*agent 'b'"),
        (Pair, {"action_space": {"z": spaces.Discrete(2)}}, r"given for \['z'\]"),
        (Pair, {"action_space": spaces.Discrete(2)}, "spaces by role"),
        (Pair, {"seat_timeout": 0}, "seat_timeout"),
        (Pair, {"autoreset": "disabled"}, "autoreset must be True or False"),
        (Pair(), {}, "must be a factory"),
        ([Pair, Comings], {}, "equal shapes"),
        (Counter, {}, "one agent, use Pool"),
        (dict, {}, "not a multi-agent env"),
    ],
)
def test_bad_arguments_are_refused_by_name(env, options, words):
    with pytest.raises(UsageError, match=words):
        MultiAgentPool(env, 2, backend="inline", **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"ids": []}, "at least one env"), ({"autoreset": "disabled"}, "must be True or False")],
)
def test_a_seat_refuses_the_views_that_a_pool_does(options, words):
    with MultiAgentPool(Pair, 1, backend="inline") as pool, pytest.raises(UsageError, match=words):
        pool.seat("a").view(**options)


def test_default_roles_follow_the_spaces_and_given_spaces_replace_them():
    given = {"b": spaces.Discrete(9)}
    with MultiAgentPool(Mixed, 1, backend="inline", action_space=given) as pool:
        assert pool.roles == {"a": ["a"], "b": ["b"]}
        assert [pool.seat(role).action_space.n for role in "ab"] == [2, 9]
        with pytest.raises(UsageError, match="is taken"):
            pool.seat("a")
        with pytest.raises(UsageError, match="no role 'z'"):
            pool.seat("z")
        with pytest.raises(UsageError, match="cannot be pickled"):
            pickle.dumps(pool)


def test_a_pool_of_single_agents_points_to_the_other_kind():
    with pytest.raises(stepwell.Error, match="Use a MultiAgentPool"):
        stepwell.Pool(Pair, 1, backend="inline")


def test_a_gymnasium_id(monkeypatch):
    class Registered(gymnasium.Env):
        observation_space = action_space = spaces.Discrete(3)

        def reset(self, *, seed=None, options=None):
            return {"x": 1, "y": 2}, {}

    spec = gymnasium.envs.registration.EnvSpec("Registered-v0", Registered)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with MultiAgentPool(spec.id, 1, backend="inline") as pool:
        assert pool.seat("x").reset().obs.tolist() == [1, 2]


def test_a_second_action_names_the_agent_and_changes_nothing():
    with playing() as (_, left, right):
        left.send([1], [1])
        with pytest.raises(UsageError, match=r"agent 'a' of world 1 \(id 1\): busy"):
            left.send([3, 3])
        left.send([2], [0])
        right.step([0, 0])
        assert [log[1:] for log in left.get_attr("log")] == [[{"a": 2, "b": 0}], [{"a": 1, "b": 0}]]


def test_a_wait_for_its_own_action_is_refused_and_sends_nothing():
    with MultiAgentPool(Pair, 1, backend="inline") as pool:
        seat = pool.seat("a")
        with pytest.raises(UsageError, match="not reset yet"):
            seat.send([0, 0])
        seat.reset()
        with pytest.raises(UsageError, match="still wanted for agent 'b'"):
            seat.step([1], [0])
        assert seat.step([2, 2]).obs.tolist() == [[1, 4]] * 2


def test_the_only_thread_is_not_left_waiting(tmp_path):
    """This needs a process of its own, since libraries in earlier tests leave threads behind."""
    source = """
        import pytest, stepwell
        from tests.agents.games import Pair

        roles = {"left": ["a"], "right": ["b"]}
        with stepwell.MultiAgentPool(Pair, 2, roles=roles, backend="thread") as pool:
            left = pool.seat("left")
            with pytest.raises(stepwell.SeatError, match="no other thread"):
                stepwell.evaluate(left, episodes=2, progress=True)
            right = pool.seat("right")
            left.async_reset()
            right.reset()
            left.recv()
            with pytest.raises(stepwell.SeatError, match="no other thread") as caught:
                left.step([1, 1])
            assert caught.value.role == "right"
            assert len(left.recv(timeout=600)) == 0
            assert right.step([1], [1]).obs.tolist() == left.recv().obs.tolist() == [[1, 2]]
    """
    result = run_script(tmp_path, source)
    assert result.returncode == 0, result.stderr


@pytest.mark.usefixtures("bystander")
def test_a_missing_seat_is_named_and_then_times_out(monkeypatch):
    monkeypatch.setattr(waiting, "_STALL_AFTER", 0.01)
    with MultiAgentPool(Pair, 1, roles=ROLES, seat_timeout=0.1, backend="inline") as pool:
        warned = pytest.warns(
            StallWarning, match=r"reset in world 0 of the seat 'right' \(not taken"
        )
        with warned, pytest.raises(SeatError, match="seat_timeout") as caught:
            pool.seat("left").reset()
    assert caught.value.role == "right"


@pytest.mark.parametrize("autoreset", [True, False])
def test_a_vote_cuts_the_episode_once_nobody_can_go_on(autoreset):
    with playing(1, autoreset=autoreset) as (_, left, right):
        left.send([1])
        left.async_reset()
        assert right.step([1]).obs.tolist() == [[1, 2]]  # The action that was sent stands.
        cut = right.step([3])
        assert (cut.interrupted[0], cut.truncated[0], cut.rewards[0]) == (True, True, 0)
        assert (cut.step_obs.tolist(), cut.episode_returns[0]) == ([[1, 2]], 1)
        assert cut.first[0] == autoreset
        if not autoreset:
            right.reset()
        fresh = left.recv()
        assert (fresh.first[0], fresh.done[0], fresh.obs.tolist()) == (True, False, [[0, 0]])
        assert left.get_attr("log") == [["reset", {"a": 1, "b": 1}, "reset"]]


def test_a_learner_that_raises_is_named_to_the_others():
    with playing() as (pool, left, right):
        with waiting_in_a_thread(pool, lambda: left.step([0, 0])) as future:
            with pytest.raises(ZeroDivisionError), right:
                raise ZeroDivisionError("in the update")
            with pytest.raises(SeatError, match=r"'right'.*ZeroDivisionError") as caught:
                future.result()
        assert caught.value.role == "right"
        with pytest.raises(Closed, match="given up"):
            right.send([0, 0])
        pool.seat("right").send([1, 1])
        assert left.recv().obs.tolist() == [[1, 1]] * 2


def test_a_fallback_plays_in_the_waiting_thread_until_the_seat_is_taken_again():
    calls = []

    def fallback(batch):
        calls.append((threading.get_ident(), batch.ids.tolist(), batch.obs[0, 0]))
        return stepwell.Decision(zeros(batch) + 2, {})

    with playing() as (pool, left, right):
        pool.set_fallback("right", fallback)
        right.send([1, 1])
        right.close()
        assert [left.step([0, 0]).obs[0, 1] for _ in range(6)] == [1, 3, 5, 7, 0, 2]
        assert calls == [(threading.get_ident(), [0, 1], t) for t in (1, 2, 3, 4, 0)]
        assert left.reset().first.all()
        right = pool.seat("right")
        assert right.recv().first.all()
        left.send([0, 0])
        assert len(left.recv(timeout=0.05)) == 0


def test_a_fallback_that_fails_loses_nothing():
    with playing() as (pool, left, right):
        right.close()
        pool.set_fallback("right", lambda batch: [9, 9])
        with pytest.raises(UsageError, match=r"(?s)out of range.*fallback of the role 'right'"):
            left.step([1, 1])
        pool.set_fallback("right", zeros)
        assert left.recv().obs.tolist() == [[1, 1]] * 2


@pytest.mark.parametrize("closing", ["pool", "seat"])
def test_closing_wakes_a_waiter(closing):
    with (
        playing() as (pool, left, _),
        waiting_in_a_thread(pool, lambda: left.step([0, 0])) as future,
    ):
        with pytest.raises(UsageError, match="waiting on this seat already"):
            left.recv()
        (pool if closing == "pool" else left).close()
        assert isinstance(future.exception(), Closed)
    left.close()


def test_a_reset_from_another_thread_ends_a_wait():
    with (
        playing() as (pool, left, _),
        waiting_in_a_thread(pool, lambda: left.step([0, 0])) as future,
    ):
        left.async_reset()
        assert "another thread reset" in str(future.exception())


def test_a_reset_that_waits_takes_over_from_another_threads_wait():
    with (
        playing(1) as (pool, left, right),
        waiting_in_a_thread(pool, lambda: left.step([0])) as old,
        ThreadPoolExecutor(1) as thread,
    ):
        new = thread.submit(left.reset)
        assert "another thread reset" in str(old.exception())
        right.async_reset()
        assert new.result().first.all()


def test_a_pool_lives_as_long_as_one_of_its_seats():
    seat = MultiAgentPool(Pair, 1, backend="thread").seat("a")
    assert len(seat.reset()) == 2
    scope = seat._internals.base.scope
    del seat
    with pytest.raises(Closed):
        scope.check_open()


def test_pools_share_no_state():
    def run(seat, action):
        return [seat.step([action]).obs[0, 1] for _ in range(4)]

    with playing(1) as (_, a, b), playing(1) as (_, c, d):
        seen = in_threads(
            *(lambda s=s, n=n: run(s, n) for s, n in zip((a, b, c, d), (0, 1, 2, 3), strict=True))
        )
    assert seen == [[1, 2, 3, 4]] * 2 + [[5, 10, 15, 20]] * 2
