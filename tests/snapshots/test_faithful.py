"""Envs as people write them, which a plain pickle gives another future with no error."""

import functools
import mmap
import os
import tempfile
import weakref
from functools import partial
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest

import stepwell
from stepwell._state.snapshot import Snapshot
from tests.snapshots.envs import Pushed
from tests.snapshots.futures import INLINE, assert_same_future, inline, play
from tests.support.envs import pid
from tests.support.system import LINUX, WINDOWS, kill


class Mode:
    pass


IDLE, BUSY, UNSET, LEFT, CALM = Mode(), Mode(), object(), np.array([-1]), "no wind"
LEVELS, SETTINGS = [[1], [2]], {"gain": 1}
TABLE = np.arange(500_000.0)


class KnowsItsConstants(Pushed):
    DEFAULT = {"gain": 2}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.mode, self.goal, self.way, self.wind = IDLE, UNSET, LEFT, CALM
        self.options, self.gain = self.DEFAULT, lambda: SETTINGS["gain"]
        self.levels, self.level = LEVELS, LEVELS[1]

    def push(self):
        self.mode = BUSY if self.mode is IDLE else IDLE
        pairs = [(self.goal, UNSET), (self.way, LEFT), (self.wind, CALM), (self.mode, IDLE)]
        pairs += [(self.options, self.DEFAULT), (self.level, self.levels[1])]
        return sum(one is other for one, other in pairs) + self.gain()


class CachesItsGoal(Pushed):
    def reset(self, *, seed=None, options=None):
        self.episode = getattr(self, "episode", 0) + 1
        return super().reset(seed=seed)

    @functools.cache  # noqa: B019
    def goal(self, episode):
        return self.np_random.random()

    def push(self):
        return self.goal(self.episode)


class CachesAFewGoals(CachesItsGoal):
    goal = functools.lru_cache(CachesItsGoal.goal.__wrapped__)


class CopiesOnArrival(Pushed):
    def __init__(self):
        super().__init__()
        self.queue = []
        self.add = self.queue.append

    def __setstate__(self, state):
        vars(self).update(state, queue=list(state["queue"]))

    def push(self):
        self.add(0)
        return len(self.queue)


class LeavesASlotEmpty(Pushed):
    __slots__ = ("bonus",)

    def push(self):
        if hasattr(self, "bonus"):
            del self.bonus
            return 1
        self.bonus = 0
        return 0


class ReadsItsOwnDict(Pushed):
    def __init__(self):
        super().__init__()
        self.blackboard = vars(self)

    def push(self):
        return self.blackboard["t"]


@pytest.mark.parametrize(
    "env", [KnowsItsConstants, CachesItsGoal, CopiesOnArrival, LeavesASlotEmpty, ReadsItsOwnDict]
)
def test_it_has_the_same_future(env):
    assert_same_future(env, 8, there=INLINE)


def test_a_variable_that_has_changed_since_comes_back_as_it_was(monkeypatch):
    with inline(KnowsItsConstants) as pool:
        pool.reset()
        saved = pool.snapshot()
        monkeypatch.setitem(KnowsItsConstants.DEFAULT, "gain", 3)
        monkeypatch.setitem(SETTINGS, "gain", 4)
        pool.restore(saved)
        assert pool.call(lambda env: (env.options, env.gain())) == [({"gain": 2}, 4)]
        assert KnowsItsConstants.DEFAULT == {"gain": 3}


def test_a_restore_leaves_nothing_in_a_cache_with_a_limit():
    with inline(CachesAFewGoals, seed=0) as pool:
        pool.reset()
        saved, expected = pool.snapshot(), [batch.rewards[0] for batch in play(pool, 3)]
        with pytest.raises(stepwell.UsageError, match=r"caches what its goal\(\) returned"):
            pool.snapshot()
        pool.restore(saved)
        assert [batch.rewards[0] for batch in play(pool, 3)] == expected


class Holds(Pushed):
    def __init__(self, make):
        super().__init__()
        self.part = make()

    def push(self):
        return 0

    def close(self):
        getattr(self.part, "cleanup", int)()


def finalized():
    weakref.finalize(mode := Mode(), int)
    return mode


def mapped(mode):
    np.zeros(4).tofile("level")
    return np.memmap("level", "f8", mode)[1:]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (tempfile.TemporaryDirectory, "has a finalizer"),
        (finalized, "has a finalizer"),
        (partial(mapped, "r+"), "shared with a file"),
        (lambda: {Mode(), Mode()}, "follows their addresses"),
    ],
)
def test_what_no_copy_stands_for_is_refused(make, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with inline(partial(Holds, make)) as pool:
        pool.reset()
        with pytest.raises(stepwell.UsageError, match=rf"Holds\.part cannot be copied .*{words}"):
            pool.snapshot()


def test_a_small_view_of_a_large_table_is_a_small_snapshot():
    class Trader(Pushed):
        def __init__(self):
            super().__init__()
            self.prices, self.column = TABLE[900:1000], TABLE[::10_000]

        def push(self):
            return self.prices[self.t] + self.column.sum()

    assert len(assert_same_future(Trader, there=INLINE)[0]) < 20_000


class Diary:
    def __init__(self):
        self.file, self.episodes = open(os.devnull, "w"), 0  # noqa: SIM115


class KeepsADiary(Pushed):
    def __init__(self, memory):
        super().__init__()
        self.diary, self.memory = Diary(), SharedMemory(memory)
        self.level = np.ndarray(1, "i8", self.memory.buf)

    def reset(self, *, seed=None, options=None):
        self.diary.episodes += 1
        return super().reset(seed=seed)

    def push(self):
        return self.diary.file.write("step")

    def close(self):
        self.diary.file.close()


@pytest.mark.usefixtures("eager_checkpoints")
def test_a_replay_keeps_shared_memory_attached_and_a_count_beside_a_file():
    memory = SharedMemory(create=True, size=8)
    env = partial(KeepsADiary, memory.name)
    try:
        with stepwell.Pool(env, 1, backend="process", on_error="replay") as pool:
            pool.reset()
            episodes = 1 + sum(batch.done[0] for batch in play(pool, 60))
            # Only Linux shows whose the memory is. Elsewhere a replay begins at the first reset.
            assert ("state" in Snapshot.from_bytes(pool.snapshot()[0]).parts) == LINUX
            kill(pool.call(pid)[0])
            with pytest.warns(match="Replaying"):
                episodes += pool.step([0]).done[0]
            memory.buf[0] = 5
            assert pool.call(lambda env: (env.level[0], env.diary.episodes)) == [(5, episodes)]
    finally:
        memory.close()
        memory.unlink()


@pytest.mark.usefixtures("eager_checkpoints")
@pytest.mark.parametrize("has_file", [True, False])
def test_a_checkpoint_leaves_out_a_mapping_only_if_it_has_a_file(has_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make = partial(mapped, "r+") if has_file else partial(mmap.mmap, -1, 16)
    with inline(partial(Holds, make), journal=True) as pool:
        pool.reset()
        play(pool, 60)
        is_checkpointed = "state" in Snapshot.from_bytes(pool.snapshot()[0]).parts
    assert is_checkpointed == (has_file and (LINUX or WINDOWS))


def test_an_iterator_around_a_generator_is_replayed(eager_checkpoints):
    class Enumerates(Pushed):
        def reset(self, *, seed=None, options=None):
            self.rows = enumerate(n * n for n in range(1000))
            return super().reset(seed=seed)

        def push(self):
            return sum(next(self.rows))

    assert_same_future(Enumerates, 40, there=INLINE, journal=True)
