"""Kills, full disks, second writers, and what may and may not be resumed."""

import errno
import itertools
import json
import os
import shutil
import signal
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import stepwell
from stepwell import EpisodeStore, StoreError, UsageError, kernels
from tests.support.envs import Counter, Walk
from tests.support.marks import needs_fork, needs_rlimit, needs_symlinks
from tests.support.processes import run_script, started_script, wait_until
from tests.support.stores import Scripted, assert_same, contents, file_of, play
from tests.support.system import WINDOWS, stop


def test_a_kill_after_any_call_that_changes_a_file(tmp_path):
    """A kill leaves what another program sees at that instant, so each instant is copied."""
    changes = {"mkdir", "open", "flock", "locking", "unlink", "seek", "flush", "fsync", "replace"}
    calls = itertools.count()

    def copy(frame, event, function):
        if event == "c_return" and function.__name__ in changes and unbroken.exists():
            shutil.copytree(unbroken, tmp_path / "killed" / str(next(calls)))

    unbroken, seen = tmp_path / "unbroken", set()
    sys.setprofile(copy)
    try:
        play(unbroken, episodes=2, seed=5)
    finally:
        sys.setprofile(None)
    for folder in (tmp_path / "killed").iterdir():
        if (folder / "store.json").exists():
            store = EpisodeStore(folder)
            assert_same(store, EpisodeStore(unbroken)[: len(store)])
            seen.add((len(store), (folder / "episodes" / ".unfinished").exists()))
        play(folder, episodes=2, seed=5, resume=True)
        assert contents(folder) == contents(unbroken)
    assert seen == {(0, False), (0, True), (1, False), (1, True), (2, False)}


def test_a_killed_run_with_workers_resumes_with_its_drawn_seed(tmp_path):
    source = """
        import stepwell
        with stepwell.Pool("CartPole-v1", 8, workers=2) as pool:
            stepwell.collect(pool, episodes=10**9, store="store")
    """
    folder = tmp_path / "store"
    with started_script(tmp_path, source) as process:
        wait_until(file_of(folder, 20).exists)
        stop(process.pid)
        with pytest.raises(UsageError, match="another writer"):
            play(folder, "CartPole-v1", resume=True)
    count = EpisodeStore(folder)[-1].index + 3
    seed = json.loads((folder / "store.json").read_text())["seed"]
    resumed = play(folder, "CartPole-v1", count, resume=True)
    assert_same(resumed, play(None, "CartPole-v1", count, seed=seed))


@needs_fork
def test_a_child_that_outlives_the_writer_does_not_keep_the_lock(tmp_path):
    source = """
        import os, signal
        from tests.support.processes import wait_until
        from tests.support.stores import play

        def policy(batch):
            started, writer = os.pipe()
            if os.fork():
                os.read(started, 1)
                os.kill(os.getpid(), signal.SIGTERM)
            os.write(writer, b".")
            wait_until(lambda: os.getppid() != parent)
            try:
                print(len(play("store", resume=True)), flush=True)
            finally:
                os._exit(0)

        parent = os.getpid()
        play("store", policy=policy)
    """
    result = run_script(tmp_path, source, env={"OPENBLAS_NUM_THREADS": "1"})
    assert (result.returncode, result.stdout) == (-signal.SIGTERM, "4\n")


@needs_rlimit
def test_a_disk_that_takes_no_more(tmp_path):
    rng, sizes = np.random.default_rng(0), iter([1] * 8 + [10_000] * 100)
    env = partial(Scripted, inform=lambda t: {"noise": rng.bytes(next(sizes))})
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with stepwell.Pool(env, 1, backend="inline") as pool:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        try:
            with pytest.raises(StoreError, match=r"cannot write .*00000002\.npz.*resume") as caught:
                stepwell.collect(pool, episodes=4, store=tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert isinstance(caught.value, OSError)
        assert caught.value.errno == errno.EFBIG
        assert sorted(os.listdir(tmp_path / "episodes")) == ["00000000.npz", "00000001.npz"]
        store = stepwell.collect(pool, episodes=4, store=tmp_path, resume=True)
    assert [episode.index for episode in store] == [0, 1, 2, 3]


def test_only_what_is_missing_is_played(tmp_path):
    expected = list(play(tmp_path, episodes=5, seed=3))
    file_of(tmp_path, 1).unlink()
    file_of(tmp_path, 3).unlink()
    assert [episode.index for episode in EpisodeStore(tmp_path)] == [0, 2, 4]
    with stepwell.Pool(Walk, 3, backend="inline") as pool:
        for episodes, stored, played in [(2, 4, 1), (5, 5, 2), (5, 5, 2)]:
            store = stepwell.collect(pool, episodes=episodes, store=tmp_path, resume=True)
            assert (len(store), pool.stats().episodes.sum()) == (stored, played)
    assert_same(store, expected)


def test_a_second_writer_is_refused_and_a_reader_is_not(tmp_path):
    seen = set()

    def policy(batch):
        with pytest.raises(UsageError, match="another writer"):
            play(tmp_path, resume=True)
        seen.add(len(list(EpisodeStore(tmp_path))))
        return [0]

    play(tmp_path, partial(Counter, 1), 3, policy=policy, num_envs=1)
    assert seen == {0, 1, 2}


def test_the_seed_is_stored_before_the_first_episode(tmp_path):
    def policy(batch):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        play(tmp_path, policy=policy)
    seed = json.loads((tmp_path / "store.json").read_text())["seed"]
    assert_same(play(tmp_path, resume=True), play(None, seed=seed))


def lake(**kwargs):
    return lambda: gymnasium.make("FrozenLake-v1", **kwargs)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({}, {"resume": False}, "already holds 2 episodes"),
        ({"seed": 1}, {"seed": 2}, "seed was 1 and is now 2"),
        ({}, {"max_episode_steps": 3}, "max_episode_steps was None and is now 3"),
        ({"env": "FrozenLake-v1"}, {"env": "CartPole-v1"}, "env.id was 'FrozenLake-v1'"),
        ({}, {"pool": {"env_kwargs": {"length": 2}}}, "length was not given and is now 2"),
        ({"env": partial(Walk, 2)}, {"env": partial(Walk, 3)}, "was 2 and is now 3"),
        ({"env": lake()}, {"env": lake(is_slippery=False)}, "env.kwargs.is_slippery"),
        ({}, {"env": type("Stroll", (Walk,), {})}, "env.class was 'Walk' and is now 'Stroll'"),
        ({}, {"pool": {"action_space": spaces.Discrete(3)}}, "action_space.n was 2 and is now 3"),
        ({"env": [Walk] * 2}, {"env": [Walk] * 3}, "a list of 2 and is now a list of 3"),
        ({"env": [Walk] * 2}, {"env": [Walk, partial(Walk, 2)]}, r"env\[1\]"),
    ],
)
def test_another_collection_is_refused_and_changes_nothing(tmp_path, first, second, words):
    play(tmp_path, episodes=2, **first)
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=words):
        play(tmp_path, **{"resume": True, **second})
    assert contents(tmp_path) == before
    assert len(play(tmp_path, resume=True, **first)) == 4


def test_the_same_env_from_another_factory_is_accepted(tmp_path):
    def arguments():
        return {"hook": lambda: 0, "handle": object(), "nan": np.nan, "array": np.ones(2)}

    def make(**kwargs):
        return Walk()

    play(tmp_path, lambda **kwargs: Walk(), 2, pool={"env_kwargs": arguments()})
    reordered = dict(reversed(arguments().items()))
    assert len(play(tmp_path, make, pool={"env_kwargs": reordered}, resume=True)) == 4


def test_a_kernel_is_known_by_its_step_and_params(tmp_path):
    def reset(state, obs, params, rng):
        obs[0] = 0

    def hop(state, action, obs, params, rng):
        obs[0] = 1
        return params.gain, True

    two = spaces.Discrete(2)
    kernel = partial(kernels.Env, reset, hop, state_size=0, compiled=False)
    kernel = partial(kernel, observation_space=two, action_space=two)
    play(tmp_path, kernel(params={"gain": 1.0}), 2)
    with pytest.raises(UsageError, match=r"gain was 1\.0 and is now 2\.0"):
        play(tmp_path, kernel(params={"gain": 2.0}), resume=True)
    assert len(play(tmp_path, kernel(params={"gain": 1.0}), resume=True)) == 4


def test_a_view_of_a_list_stores_its_own_envs(tmp_path):
    with stepwell.Pool([partial(Walk, n) for n in (1, 2, 3)], backend="inline") as pool:
        stepwell.collect(pool.view([2, 0]), episodes=1, store=tmp_path)
        with pytest.raises(UsageError, match="cannot resume"):
            stepwell.collect(pool.view([0, 1]), episodes=2, store=tmp_path, resume=True)
    store = play(tmp_path, [partial(Walk, 3), partial(Walk, 1)], resume=True)
    assert [len(episode) for episode in store] == [3, 1, 3, 1]


def test_a_pool_whose_worker_died_resumes(tmp_path):
    with stepwell.Pool(Walk, 1) as pool:
        play(tmp_path, episodes=1)
        with pytest.raises(stepwell.WorkerDied):
            pool.call(lambda env: os._exit(1))
        assert len(stepwell.collect(pool, episodes=2, store=tmp_path, resume=True)) == 2


def test_a_changed_seed_is_noticed(tmp_path):
    play(tmp_path, seed=10)
    path = tmp_path / "store.json"
    path.write_text(path.read_text().replace('"seed": 10', '"seed": 11'))
    with pytest.raises(StoreError, match="was not played with the seed"):
        play(tmp_path, episodes=5, resume=True)


def test_other_files_are_never_written_over(tmp_path):
    mine = tmp_path / "store.json"
    mine.write_text('{"shop": 1}')
    with pytest.raises(StoreError, match=r"store\.json"):
        play(tmp_path)
    with pytest.raises(UsageError, match="is a file"):
        play(mine)
    with pytest.raises(StoreError, match="cannot write" if WINDOWS else "Not a directory"):
        play(mine / "below")
    assert mine.read_text() == '{"shop": 1}'


@needs_symlinks
def test_a_link_among_the_episodes_is_not_written_through(tmp_path):
    (mine := tmp_path / "mine").write_text('{"shop": 1}')
    (tmp_path / "store" / "episodes").mkdir(parents=True)
    (tmp_path / "store" / "episodes" / ".unfinished").symlink_to(mine)
    play(tmp_path / "store")
    assert mine.read_text() == '{"shop": 1}'


def test_resume_needs_a_store():
    with pytest.raises(UsageError, match="needs store="):
        play(None, resume=True)


def test_an_episode_that_ends_as_the_policy_raises_is_stored(tmp_path):
    def policy(batch):
        if len(batch) == 1:
            raise KeyError("policy")
        return [0] * len(batch)

    envs = [partial(Counter, 2), Counter]
    with stepwell.Pool(envs, backend="inline") as pool, pytest.raises(KeyError, match="policy"):
        stepwell.collect(pool, policy, episodes=4, store=tmp_path)
    assert [(episode.index, len(episode)) for episode in EpisodeStore(tmp_path)] == [(0, 2)]
