"""A copy of a Python env has the original's future, or else the env is refused by name."""

import io
import pickletools
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

import stepwell
from stepwell._state.copying.unpickling import StateUnpickler
from stepwell._state.snapshot import Snapshot, unpack
from tests.agents.games import Comings, Nim
from tests.snapshots import envs
from tests.snapshots.futures import INLINE, assert_same_future, inline, play, rows_of, world_of
from tests.support.envs import Walk
from tests.support.kernels import DRIFT
from tests.support.processes import run_script

LIMIT = partial(wrappers.TimeLimit, max_episode_steps=6)


@pytest.mark.parametrize(
    "env",
    [
        "Pendulum-v1",
        envs.Easy,
        envs.HoldsAnEasyOne,
        envs.Views,
        envs.LiveViews,
        envs.LeavesOutItsCaches,
        envs.Closure,
        envs.ManyGenerators,
        envs.Global,
        envs.Lazy,
        envs.Slotted,
        envs.RemakesItself,
        envs.NewTaskEachEpisode,
        envs.MindsItsFile,
        envs.OldStyle,
        envs.Awaits,
    ],
)
@pytest.mark.parametrize("wrapper", [None, wrappers.NormalizeObservation])
def test_a_copy_has_the_same_future(env, wrapper):
    saved = assert_same_future(
        env, there=INLINE, wrappers=[LIMIT, wrapper] if wrapper else [], ends=bool(wrapper)
    )
    blob = unpack(Snapshot.from_bytes(saved[0]).parts["state"])["pickle"]
    texts = [text for _, text, _ in pickletools.genops(io.BytesIO(blob)) if isinstance(text, str)]
    assert [text for text in texts if text.startswith("stepwell.")] == []


@pytest.mark.parametrize("before", [1, 2, 3, 4])
def test_a_world_of_several_agents(before):
    assert_same_future(world_of(Comings), before)
    assert_same_future(world_of(Nim), before, policy=lambda batch: (np.zeros((2, 2), int),))


def test_what_was_set_is_part_of_the_state():
    assert_same_future(Walk, prepare=lambda pool: pool.set_attr("length", [9, 3]))
    assert_same_future(
        DRIFT,
        env_kwargs={"compiled": False},
        prepare=lambda pool: pool.set_attr("stride", [0.5, 2.0]),
        policy=lambda batch: batch.episode_lengths % 2,
    )


def test_saving_changes_nothing():
    with inline(envs.Global, seed=0) as saving, inline(envs.Global, seed=0) as other:
        saving.reset(), other.reset()
        for seed in range(8):
            saving.snapshot()
            assert rows_of(*play(saving, 1, seed)) == rows_of(*play(other, 1, seed))


@pytest.mark.parametrize("env", [envs.ManyGenerators, envs.Global])
def test_a_seed_renews_every_generator(env):
    with inline(env, 3) as pool:
        pool.reset()
        pool.restore(pool.snapshot([0])[0], seed=[5, 5, 6])
        batch = pool.step([0, 0, 0])
    for same, twin, other in [batch.rewards, *zip(*(i.values() for i in batch.infos), strict=True)]:
        assert same == twin != other


@pytest.mark.parametrize(
    "saved",
    [
        b"cpathlib\nPosixPath\n(Vmaps/a\nVb.txt\ntR.",
        b"cpathlib\nWindowsPath\n(Vmaps\\u005ca\nVb.txt\ntR.",
    ],
)
def test_a_path_is_restored_on_either_system(saved):
    assert StateUnpickler(saved, SimpleNamespace(code={})).load() == Path("maps", "a", "b.txt")


def test_a_data_set_stays_in_its_file(tmp_path):
    np.save(tmp_path / "prices.npy", np.arange(100_000.0))

    class Trader(envs.Pushed):
        def __init__(self):
            super().__init__()
            self.prices = np.load(tmp_path / "prices.npy", mmap_mode="r")[10:]

        def push(self):
            return self.prices[self.t]

    assert len(assert_same_future(Trader)[0]) < 10_000


@pytest.mark.slow
def test_the_classes_of_a_script_keep_their_identity_in_a_new_run(tmp_path):
    script = """
        import enum, pathlib, sys
        import stepwell
        from tests.support.envs import Walk

        class Phase(enum.Enum):
            DAY, NIGHT = range(2)

        def wake():
            pass

        class Days(Walk):
            def step(self, action):
                was_day = getattr(self, "phase", None) is Phase.DAY and self.plan is wake
                self.plan = wake
                self.phase = Phase.NIGHT if was_day else Phase.DAY
                return super().step(100 * was_day)

        file = pathlib.Path("saved")
        with stepwell.Pool(Days, 1, backend=sys.argv[1]) as pool:
            if file.exists():
                pool.restore(file.read_bytes())
            else:
                pool.reset()
                pool.step([0])
                file.write_bytes(pool.snapshot()[0])
            print(pool.step([0]).rewards[0])
    """
    first, second = (run_script(tmp_path, script, backend) for backend in ("inline", "process"))
    assert float(first.stdout) == float(second.stdout) > 50


def test_the_functions_of_a_class_that_cannot_be_imported_keep_their_identity():
    class Guard(envs.Pushed):
        def reset(self, *, seed=None, options=None):
            self.mode = self.patrol
            return super().reset(seed=seed)

        def patrol(self):
            return 1

        def push(self):
            return self.mode == self.patrol

    assert_same_future(Guard, there=INLINE)


class Owner:
    def __del__(self):
        pass


def holding(make):
    env = Walk()
    env.parts = [1, make()]
    return wrappers.TimeLimit(env, 10)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (envs.WithFile, r"WithFile\.logs\['steps'\] cannot be copied \(it is an open file\)"),
        (envs.InC, r"InC\.handle cannot be copied \(it is a handle to a C library\)"),
        (partial(holding, lambda: envs.LIBC), r"Walk\.parts\[1\] .* a C library"),
        (partial(holding, lambda: (n for n in range(3))), r"Walk\.parts\[1\] .*generator"),
        (partial(holding, object), r"Walk\.parts\[1\] .* only ever equal to itself"),
        (envs.Simulated, r"Simulated\.simulator\['owner'\] .* a weak reference"),
        (envs.Served, r"Served\.(questions|server)\S* .*a thread"),
        (envs.Unwilling, r"Unwilling cannot be copied \(not for pickles\)"),
        (partial(holding, Owner), r"Walk\.parts\[1\] .* has __del__"),
    ],
)
def test_what_cannot_be_copied_is_named(env, words):
    with inline(env) as pool:
        pool.reset()
        with pytest.raises(stepwell.UsageError, match=f"{words}.*journal=True"):
            pool.snapshot()
        assert pool.step([0]).episode_lengths.tolist() == [1]


@pytest.mark.parametrize("env", [envs.WithFile, envs.InC])
def test_with_a_journal_it_is_played_again(env):
    saved = assert_same_future(env, journal=True, wrappers=[wrappers.NormalizeObservation])
    assert Snapshot.from_bytes(saved[0]).kind == "recipe"


@pytest.mark.parametrize(
    ("env", "is_from_its_first_reset"),
    [
        (envs.Levels, True),
        (envs.Simulated, True),
        (envs.Served, True),
        (envs.Unwilling, True),
        (envs.InC, True),
        (envs.AwaitsWithFile, True),
        (envs.OpensItsLogLate, False),
    ],
)
@pytest.mark.usefixtures("eager_checkpoints")
def test_a_recipe_leaves_out_nothing_that_outlasts_a_reset(env, is_from_its_first_reset):
    saved = assert_same_future(env, 17, there=INLINE, journal=True)
    assert ("state" not in Snapshot.from_bytes(saved[0]).parts) == is_from_its_first_reset


def test_a_recipe_that_reads_the_clock_is_caught():
    with inline(envs.ReadsTheClockWithFile, journal=True) as pool:
        pool.reset()
        play(pool, 2)
        with pytest.raises(stepwell.EnvError, match="a clock"):
            pool.restore(pool.snapshot())


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"env": Walk}, {"env": envs.Easy}),
        ({"env": "CartPole-v1"}, {"env": "CartPole-v1", "wrappers": [wrappers.NormalizeReward]}),
        ({"env": "FrozenLake-v1"}, {"env": "FrozenLake8x8-v1"}),
        (
            {"env": DRIFT, "env_kwargs": {"compiled": False}},
            {"env": DRIFT, "env_kwargs": {"compiled": False, "max_episode_steps": 3}},
        ),
    ],
)
def test_the_snapshot_of_another_env_is_refused(one, other):
    with inline(**one) as source, inline(**other) as target:
        source.reset(), target.reset()
        with pytest.raises(stepwell.UsageError, match="of another env"):
            target.restore(source.snapshot())


def test_code_of_another_python_is_refused(monkeypatch):
    with inline(envs.Closure) as closure, inline(Walk) as plain:
        closure.reset(), plain.reset()
        saved = closure.snapshot(), plain.snapshot()
        monkeypatch.setattr("stepwell._state.snapshot.PYTHON", "3.99")
        plain.restore(saved[1])
        with pytest.raises(stepwell.Error, match=r"this is 3\.99"):
            closure.restore(saved[0])


def test_a_recipe_with_code_of_another_python_is_refused(monkeypatch):
    with inline(envs.WithFile, 2, journal=True) as pool:
        pool.reset()
        pool.set_attr("length", [3, 3])
        pool.call(lambda env: None, ids=[1])
        plain, with_code = pool.snapshot()
        monkeypatch.setattr("stepwell._state.snapshot.PYTHON", "3.99")
        pool.restore(plain)
        with pytest.raises(stepwell.UsageError, match=r"this is 3\.99"):
            pool.restore(with_code)


def test_how_an_env_is_shown_is_up_to_its_pool():
    make = partial(gymnasium.make, "FrozenLake-v1", is_slippery=False)
    with inline(make) as blind, inline(partial(make, render_mode="ansi")) as watched:
        blind.reset()
        blind.step([2])
        watched.restore(blind.snapshot())
        assert "(Right)\nS\x1b[41mF" in watched.render()[0]
