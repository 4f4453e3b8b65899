"""The C and the general path give the same results, whatever the calls and the envs' values.

Each test also shows that it has reached the part of the C that it is for.
"""

import collections
import ctypes
import os
import random
import warnings
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest

import stepwell
from stepwell._engines.compiled.block import Simulator
from stepwell._engines.compiled.job import HAS_FAILURES, OP, Job
from stepwell._engines.compiled.threads import _Job
from stepwell._envs import pool as pool_module
from stepwell._envs.internals import internals
from stepwell._native import is_built
from stepwell._pool.hot_path import HotPath
from stepwell._pool.ledger import State
from stepwell._pool.replay.recovery import Recovery
from stepwell._sources.base import SimulatorSource
from stepwell._system import monotonic
from stepwell._transport.messages import Description, Op, step_op
from tests.native.values import SPACES, Shapeshifter, disguised, outcome, plain, stay_awake
from tests.support import inside
from tests.support.envs import Counter

pytestmark = pytest.mark.skipif(not is_built("stepwell._pool._hot_path"), reason="no extension")

COUNT = 4
FILLED_AT = 3  # The cell of a slot that says when it was last used.
SHARED = 5  # The fields of a journal's entry, after its ticket, that are not actions.
STEPS = [Op.STEP_WITH_AUTORESET, Op.STEP, Op.STEP_OR_RESET]
ODD_IDS = [0, 1, -1, COUNT, True, 2**70, np.int64(2)]


class Side:
    """A pool on one of the two paths. It counts the calls that come to the general one."""

    def __init__(self, stack, env, count, *, native, **options):
        self.general_calls = collections.Counter()
        with (
            mock.patch.dict(os.environ, STEPWELL_PURE_PYTHON=str(int(not native))),
            mock.patch.multiple(HotPath, post=self._counted("post"), take=self._counted("take")),
        ):
            self.pool = pool = stack.enter_context(stepwell.Pool(env, count, seed=0, **options))
        assert pool.stats().native == native
        # The C has forms of its own for all of a pool's rows in their order.
        orders = None, [2, 0, 1, 3]
        self.views = [internals(pool).fixed_view(op, ids) for ids in orders for op in STEPS]

    def _counted(self, name):
        method = getattr(HotPath, name)
        return lambda *args: self.general_calls.update([name]) or method(*args)

    def play(self, name, view, ids, picks):
        view, count = self.views[view], COUNT if ids is None else len(ids)
        if name == "recv":
            return view.recv(1 + picks[0] % COUNT)
        if name == "recv all":
            return view.recv()
        if name == "reset":
            return view.reset(ids, seed=[picks[0] * 2 ** (picks[1] % 64)] * count)
        if name == "mixed":
            actions = disguised(view.action_space, COUNT - 1, picks)
            resetting = np.arange(COUNT) == picks[0] % COUNT
            mixing = internals(self.views[3 * (picks[1] % 2)])
            return mixing.send_or_reset(np.arange(COUNT), actions, resetting, [picks[1]])
        return getattr(view, name)(disguised(view.action_space, max(count, 1), picks), ids)

    def settle(self):
        """Let the workers finish, so that the next call does not race them."""
        while inside.ledger(self.pool).unanswered(slice(None)).any():
            inside.attend(self.pool)

    def books(self):
        stats, ledger = self.pool.stats(), inside.ledger(self.pool)
        kept = [stats.steps, stats.episodes, stats.restarts, ledger.states, ledger.returns]
        waiting = np.flatnonzero(ledger.states <= int(State.ENDED)).tolist()
        kept += [ledger.lengths, *(inside.dispatch(self.pool).last_row(row)[1] for row in waiting)]
        if last_good := inside.dispatch(self.pool).last_good:
            kept += last_good.arrays
        return kept


class Both:
    def __init__(self, native, general):
        self.native, self.general = native, general

    def agree(self, function):
        ours, theirs = (outcome(partial(function, side)) for side in (self.native, self.general))
        assert ours == theirs
        return ours

    def play(self, calls):
        for call in calls:
            result = self.agree(lambda side, call=call: side.play(*call))
            self.agree(Side.settle)
            if type(result) is tuple and result[0] is stepwell.EnvError:
                self.agree(lambda side: side.pool.reset())
            self.agree(Side.books)


@contextmanager
def both_paths(env, count=COUNT, **options):
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        both = Both(*(Side(stack, env, count, native=each, **options) for each in (True, False)))
        both.agree(lambda side: side.pool.reset())
        yield both


def random_calls(chance, count, *, recv="recv"):
    """Half of them have plain actions, so that the envs get somewhere."""
    for _ in range(count):
        some = chance.sample(range(COUNT), chance.randint(1, COUNT))
        typed = np.array(some, chance.choice(["i8", "i4", ">i8", "u1", "f8"]))
        odd = chance.choices(ODD_IDS, k=chance.randint(0, 3))
        ids = chance.choice([None, None, None, some, some, typed, odd])
        name = chance.choice(["step"] * 5 + ["send", "send", recv, recv, "reset", "mixed"])
        picks = [chance.randrange(1000) for _ in range(3)]
        yield name, chance.randrange(6), ids, picks if chance.random() < 0.5 else [picks[0], 0, 0]


def plain_steps(chance, count, view=0):
    """Of the whole pool, in both ways of use."""
    yield "reset", view, None, [chance.randrange(1000), 0, 0]
    for _ in range(count):
        yield "step", view, None, [chance.randrange(1000), 0, 0]
        yield "send", view, None, [chance.randrange(1000), 0, 0]
        yield "recv all", view, None, None


@pytest.mark.parametrize("on_error", ["raise", "restart"])
@pytest.mark.parametrize("space", SPACES)
def test_any_calls_and_values(space, on_error):
    chance = random.Random(space + on_error)
    for oddness in (0, 0.05, 0.4):
        factory = partial(Shapeshifter, SPACES[space], oddness)
        with both_paths(factory, workers=2, backend="inline", on_error=on_error) as both:
            both.play(random_calls(chance, 60))
            both.agree(lambda side: side.pool.reset() and side.pool.get_attr("actions"))


@pytest.mark.parametrize("space", SPACES)
def test_steps_of_the_whole_pool(space):
    chance = random.Random(space)
    factory = partial(Shapeshifter, SPACES[space], 0)
    with both_paths(factory, workers=2, backend="inline", on_error="restart") as both:
        both.native.general_calls.clear()
        both.play(plain_steps(chance, 10))
        assert not both.native.general_calls
        for view in (1, 2):
            both.play(plain_steps(chance, 5, view))
        assert both.native.pool.stats().episodes.all()


@pytest.mark.parametrize("space", SPACES)
def test_the_journal(space, monkeypatch):
    def entries(side):
        """The C gives one ticket to a call that mixes steps and resets, and Python two."""
        journal = inside.journal(side.pool)
        pages = [journal.pages[row, :count] for row, count in enumerate(journal.counts)]
        names = [name for name in journal.pages.dtype.names if name != "ticket"]
        is_step = [page["kind"] < int(Op.RESET) for page in pages]
        return [
            [page[name] for name in names[:SHARED]] + [page[name][steps] for name in names[SHARED:]]
            for page, steps in zip(pages, is_step, strict=True)
        ]

    monkeypatch.setattr(Recovery, "keep_up", lambda self: None)  # Checkpoints go by the clock.
    chance = random.Random(space)
    factory = partial(Shapeshifter, SPACES[space], 0)
    with both_paths(factory, workers=2, backend="inline", journal=True) as both:
        both.native.general_calls.clear()
        both.play(plain_steps(chance, 5))
        assert not both.native.general_calls
        both.play(random_calls(chance, 60))
        both.agree(entries)
        assert inside.journal(both.native.pool).counts.min() > 10


def test_worker_processes_by_their_pipes_and_their_slots():
    chance, filled_at = random.Random(0), set()
    factory = partial(Shapeshifter, SPACES["nested"], 0.02)
    with both_paths(factory, workers=2, initializer=stay_awake, on_error="restart") as both:
        calls = 0
        while calls < 100 or len(filled_at) < 30:  # A worker that was held up sleeps for a while.
            both.play(random_calls(chance, 1, recv="recv all"))
            filled_at |= {link.slot[FILLED_AT] for link in inside.links(both.native.pool)}
            calls += 1
        both.agree(lambda side: side.pool.reset() and side.pool.get_attr("actions"))


def test_the_c_reads_the_same_clock_as_the_caller_and_finely():
    with stepwell.Pool(Counter, 1, workers=1) as pool:
        pool.reset()
        for _ in range(20):
            before = monotonic()
            pool.step([0])
            assert before < inside.ledger(pool).answered_at[0] <= monotonic()


class Walk(Simulator):
    """A compiled env, as far as the pool can tell. It fails on a step to 3."""

    resets_in_step = True
    save = load = reseed = None
    python_steps = 0

    def __init__(self, count):
        super().__init__()
        self.job, self._function = Job(count, 1, count), _Job(self._run_rows)
        self.job.function = ctypes.cast(self._function, ctypes.c_void_p).value

    def identity(self):
        return "walk"

    def describe(self):
        return Description(SPACES["floats"], SPACES["discrete"], None, {})

    def reset(self, rows, seeds, options):
        self.job.run(Op.RESET, rows)

    def step(self, rows, autoreset):
        Walk.python_steps += 1
        self.job.run(step_op(autoreset), rows)

    def _run_rows(self, context, thread, start, stop):
        board, op = self.board, self.job.cells[OP]
        (obs,), (final,) = board.now.arrays, board.final.arrays
        for row in self.job.rows[start:stop].tolist():
            if op != Op.RESET:
                obs[row] += board.actions[0][row]
                board.rewards[row], board.terminated[row] = obs[row].sum(), obs[row, 0, 0] < -1
                if obs[row, 0, 0] == 3:
                    self.failures[row], self.job.cells[HAS_FAILURES] = ValueError("too far"), True
            if op == Op.RESET or (op == Op.STEP_WITH_AUTORESET and board.terminated[row]):
                final[row], obs[row] = obs[row], 0


@pytest.mark.parametrize("step_seconds", [1e-8, None], ids=["in the caller", "in a thread"])
@pytest.mark.parametrize("on_error", ["raise", "restart"])
def test_the_server_of_compiled_envs(step_seconds, on_error, monkeypatch):
    source = SimulatorSource(Walk, default_backend="thread", step_seconds=step_seconds)
    monkeypatch.setattr(pool_module, "resolve", lambda env, recipe: source)
    chance = random.Random(on_error)
    with both_paths("walk", workers=1, on_error=on_error) as both:
        before, zeros = Walk.python_steps, np.zeros(COUNT, int)
        for _ in range(50):
            both.native.pool.step(zeros)
        assert Walk.python_steps - before < 50
        for _ in range(50):
            both.general.pool.step(zeros)
        both.play([*random_calls(chance, 100), *plain_steps(chance, 20)])
        assert both.native.pool.stats().restarts.any()


def test_the_oldest_of_many_rows_come_first():
    """A backlog forms where many more are ready than are taken."""
    chance, count = random.Random(0), 600

    def recv(n, side):
        ledger, scope = inside.ledger(side.pool), side.pool._scope
        ready = ledger.ready(slice(None), scope.owner).nonzero()[0]
        oldest = ready[ledger.answered_at[ready].argsort(kind="stable")[:n]]
        ids = side.pool.recv(n).ids
        assert ids.tolist() == sorted(oldest)
        side.pool.send(np.zeros(len(ids), int), ids)
        return ids, scope.all.backlog is not None

    with both_paths(Counter, count, backend="inline") as both:
        both.agree(lambda side: side.pool.send(np.zeros(count, int)))
        both.native.general_calls.clear()
        results = [both.agree(partial(recv, 16)) for _ in range(30)]
        assert all(has_backlog == plain(True) for _, has_backlog in results)
        assert both.native.general_calls == {"take": 1}  # That one made the backlog.
        for _ in range(100):
            some = chance.sample(range(count), chance.choice([1, 40]))
            both.agree(lambda side, some=some: side.pool.async_reset(some))
            both.agree(partial(recv, chance.choice([1, 2, 16, 16, 30, 200])))


def test_a_few_requests_are_found_anywhere_in_a_large_pool():
    """The C passes over runs of idle envs."""

    def exchange(ids, side):
        side.pool.send([0] * len(ids), ids)
        assert side.pool.recv().ids.tolist() == ids

    with both_paths(Counter, 512, backend="inline") as both:
        for ids in ([0], [127], [128], [255, 256], [383], [384], [511], [5, 300, 511]):
            both.agree(partial(exchange, ids))
