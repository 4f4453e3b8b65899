"""The Gymnasium adapter's seeds, autoreset, infos, spaces and calls, and the wrappers on top."""

from contextlib import ExitStack, closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeAwareObservation
from gymnasium.wrappers import vector as wrappers

import stepwell
from stepwell.compat.gymnasium import VectorEnv, make_vec
from tests.support.adapters import Hitter, Painter, assert_same
from tests.support.envs import Counter, Echo
from tests.support.processes import run_script

GYMNASIUM = tuple(map(int, gymnasium.__version__.split(".")[:2]))


@pytest.fixture
def make():
    with ExitStack() as stack:
        yield lambda env_fns, **options: stack.enter_context(
            closing(VectorEnv(env_fns, **{"backend": "thread", **options}))
        )


def mask(*flags):
    return {"reset_mask": np.array(flags, bool)}


def test_seeds_count_up_from_an_integer_and_a_list_is_passed_on(make):
    envs = make([Counter] * 4)
    for seed, expected in [
        (0, (0, 1, 2, 3)),
        (np.int64(1), (1, 2, 3, 4)),
        ([5, 6, 7, 8], (5, 6, 7, 8)),
    ]:
        envs.reset(seed=seed)
        assert envs.get_attr("given_seed") == expected


@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize(
    ("mode", "observations", "rewards"),
    [
        ("NextStep", [[1, 2, 3, 0, 1], [1, 2, 3, 4, 5]], [1, 1, 1, 0, 1]),
        ("SameStep", [[1, 2, 0, 1, 2], [1, 2, 3, 4, 0]], [1, 1, 1, 1, 1]),
    ],
)
def test_autoreset_timing(make, mode, observations, rewards, truncates):
    envs = make([partial(Counter, n, truncates) for n in (3, 5)], autoreset_mode=mode)
    envs.reset()
    *arrays, infos = zip(*[envs.step([0, 0]) for _ in range(5)], strict=True)
    obs, paid, terminated, truncated = (np.transpose(each) for each in arrays)
    assert obs.tolist() == observations
    assert paid[0].tolist() == rewards
    ends, never = (truncated, terminated) if truncates else (terminated, truncated)
    assert np.argwhere(ends).tolist() == [[0, 2], [1, 4]]
    assert not never.any()
    if mode == "SameStep":
        assert infos[2]["final_obs"].tolist() == [3, None]
        assert infos[2]["final_info"]["t"].tolist() == [3, 0]


def test_the_action_of_an_env_that_is_being_reset_is_not_looked_at(make):
    envs = make([partial(Counter, 1), Counter])
    envs.reset()
    envs.step([0, 0])
    for wrong in ([0], 0, [0, 0, 0], [0, 7]):
        with pytest.raises(stepwell.UsageError, match=r"each of 2 envs|env 1 is out of range"):
            envs.step(wrong)
    assert envs.get_attr("resets") == (1, 1)
    assert envs.step([np.nan, 0])[0].tolist() == [0, 2]


def test_steps_that_need_a_reset_say_which(make):
    envs = make([Counter, partial(Counter, 1)], autoreset_mode="Disabled")
    with pytest.raises(ResetNeeded, match="not been reset"):
        envs.step([0, 0])
    with pytest.raises(ResetNeeded, match="Leave reset_mask out"):
        envs.reset(options=mask(1, 0))
    envs.reset(options=mask(1, 1))
    envs.step([0, 0])
    with pytest.raises(ResetNeeded, match=r"over in env 1.*reset_mask"):
        envs.step([0, 0])
    options = mask(0, 1)
    assert envs.reset(options=options)[0].tolist() == [1, 0]
    assert "reset_mask" in options


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"options": {"reset_mask": [True, True]}}, TypeError, "array of bools"),
        ({"options": {"reset_mask": np.ones(2)}}, TypeError, "array of bools"),
        ({"options": mask(1)}, ValueError, r"shape \(2,\)"),
        ({"options": mask(0, 0)}, ValueError, "at least one"),
        ({"options": 3}, stepwell.UsageError, "must be a dict"),
        ({"seed": [1]}, ValueError, "1 seeds for 2 envs"),
        ({"seed": -1}, stepwell.UsageError, "0 or more"),
        ({"seed": [1, 0.5]}, stepwell.UsageError, "0 or more"),
    ],
)
def test_a_bad_reset_changes_nothing(make, arguments, error, words):
    envs = make([Counter] * 2)
    envs.reset()
    envs.step([0, 0])
    with pytest.raises(error, match=words):
        envs.reset(**arguments)
    assert envs.step([0, 0])[0].tolist() == [2, 2]


def test_a_discrete_space_keeps_its_start(make):
    envs = make([partial(Echo, spaces.Discrete(3, start=-1))] * 3)
    envs.reset()
    assert envs.step([-1, 0, 1])[0].tolist() == [-1, 0, 1]
    envs.action_space.seed(0)
    assert np.unique([envs.action_space.sample() for _ in range(200)]).tolist() == [-1, 0, 1]
    assert envs.single_action_space.start == -1


def test_actions_are_cast_to_the_dtype_of_their_space(make):
    class Typed(Echo):
        def step(self, action):
            return *super().step(action)[:4], {"dtype": action.dtype}

    envs = make([partial(Typed, spaces.Box(-1, 1, (1,), np.float32))])
    envs.reset()
    assert envs.step(np.array([[0.1]], np.float64))[4]["dtype"][0] == np.float32


def test_a_seeded_action_space_repeats_in_a_fresh_process(tmp_path):
    script = """
        from gymnasium.spaces import Discrete
        from stepwell.compat.gymnasium import VectorEnv
        from tests.support.envs import Echo

        envs = VectorEnv([lambda: Echo(Discrete(1000))] * 3, workers=1)
        envs.action_space.seed(1)
        for _ in range(20):
            print(*envs.action_space.sample())
    """
    first, second = (np.loadtxt(run_script(tmp_path, script).stdout.splitlines()) for _ in "12")
    assert first.shape == (20, 3)
    assert first.tolist() == second.tolist()
    assert len({tuple(column) for column in first.T}) == 3


def test_an_info_key_has_a_mask_and_goes_when_nobody_sends_it(make):
    envs = make([Hitter, partial(Hitter, 4), Hitter])
    envs.reset()
    info = envs.step([0] * 3)[4]
    assert info["hit"][1] == 4
    assert info["_hit"].tolist() == [False, True, False]
    assert envs.step([0] * 3)[4] == {}


def test_render_gives_a_frame_per_env(make):
    envs = make([partial(Painter, index) for index in range(3)], backend="process", workers=1)
    envs.reset()
    envs.step([0] * 3)
    envs.step([0] * 3)
    assert_same(envs.render(), tuple(np.full((4, 6, 3), fill, np.uint8) for fill in (2, 12, 22)))
    assert envs.render_mode == "rgb_array"
    assert envs.metadata["render_fps"] == 7


def test_attributes_and_calls(make):
    class Adder(Counter):
        def add(self, name, ids=0):
            return self.gain + name + ids

        def one(self):
            return 1

    envs = make([lambda: gymnasium.Wrapper(Adder())] * 2)
    envs.set_attr("gain", (10, 20))
    assert envs.call("add", name=1, ids=2) == (13, 23)
    assert envs.get_attr("one") == (1, 1)
    envs.set_attr("gain", np.array([1, 2]))
    assert np.array(envs.get_attr("gain")).tolist() == [[1, 2], [1, 2]]
    with pytest.raises(ValueError, match="3 values for 2 envs"):
        envs.set_attr("gain", [1, 2, 3])
    with pytest.raises(ValueError, match="bypass"):
        envs.call("reset")
    with pytest.raises(AttributeError, match="missing"):
        envs.get_attr("missing")


def test_each_vector_env_has_its_own_metadata(make):
    first, second = (make([Counter], autoreset_mode=mode) for mode in ("SameStep", "Disabled"))
    assert first.metadata["autoreset_mode"] is first.autoreset_mode is AutoresetMode.SAME_STEP
    assert second.metadata["autoreset_mode"] is AutoresetMode.DISABLED


def test_observation_modes(make):
    def observing(high, shape=(1,)):
        env = Counter()
        env.observation_space = spaces.Box(0, high, shape)
        return env

    env_fns = [partial(observing, 1), partial(observing, 2)]
    with pytest.raises(RuntimeError, match=r"env 1's observation_space.*'different'"):
        make(env_fns)
    assert make(env_fns, observation_mode="different").observation_space.high.tolist() == [[1], [2]]
    given = spaces.Box(0, 9, (2, 1)), spaces.Box(0, 9, (1,))
    envs = make(env_fns, observation_mode=given)
    assert (envs.observation_space, envs.single_observation_space) == given
    with pytest.raises(RuntimeError, match="shape and the dtype"):
        make(env_fns, observation_mode=given[::-1])
    with pytest.raises(RuntimeError, match="equal shapes"):
        make([env_fns[0], partial(observing, 1, (2,))], observation_mode="different")
    with pytest.raises(RuntimeError, match="Action spaces must be equal"):
        make([partial(Echo, spaces.Discrete(n)) for n in (2, 3)], observation_mode="different")
    with pytest.raises(ValueError, match="observation_mode must be"):
        make(env_fns, observation_mode="other")


def test_asyncs_arguments_are_taken_in_its_order():
    env_fns = (Counter for _ in range(3))
    with closing(
        VectorEnv(env_fns, False, False, "spawn", False, None, "same", "Disabled", 1)
    ) as e:
        kept = e.reset()[0]
        assert e.step([0] * 3)[0].tolist() == [1, 1, 1]
        assert e.reset(options=mask(1, 0, 0))[0].tolist() == [0, 1, 1]
        assert kept.tolist() == [0, 0, 0]
        assert (e.copy, e.autoreset_mode) == (False, AutoresetMode.DISABLED)
    with pytest.raises(stepwell.UsageError, match="custom worker"):
        VectorEnv([Counter], worker=print)
    with pytest.raises(TypeError, match=r"unexpected keywords \['autoreset'\]"):
        VectorEnv([Counter], autoreset=False)


def test_it_takes_a_view_or_a_pool_and_closes_it():
    with stepwell.Pool(partial(Counter, 1), 3, backend="thread", autoreset=True) as pool:
        with pytest.raises(stepwell.UsageError, match="already running"):
            VectorEnv(pool, workers=1)
        view = pool.view([2, 0])
        with closing(VectorEnv(view)) as envs:
            envs.reset(seed=7)
            assert [envs.step([0, 0])[0].tolist() for _ in range(2)] == [[1, 1], [0, 0]]
        with pytest.raises(stepwell.Closed):
            view.reset()
        VectorEnv(pool)  # Dropping one closes nothing.
        assert pool.get_attr("resets") == [2, 0, 2]
        envs = VectorEnv(pool)
        envs.close()
        envs.close()
        with pytest.raises(stepwell.Closed):
            pool.reset()
        with pytest.raises(ClosedEnvironmentError):
            envs.reset()


@pytest.mark.parametrize(
    ("mode", "episodes"),
    # Before 1.4 the wrapper itself miscounts in same-step mode.
    [("NextStep", 4), ("Disabled", 5)] + [("SameStep", 5)] * (GYMNASIUM >= (1, 4)),
)
def test_episode_statistics(make, mode, episodes):
    envs = wrappers.RecordEpisodeStatistics(make([partial(Counter, 3)] * 2, autoreset_mode=mode))
    envs.reset()
    for _ in range(16):
        terminated = envs.step([0, 0])[2]
        if mode == "Disabled" and terminated.any():
            envs.reset(options={"reset_mask": terminated})
    assert list(envs.length_queue) == list(envs.return_queue) == [3] * 2 * episodes


def test_gymnasiums_vector_wrappers_give_what_they_give_on_sync():
    def play(envs):
        envs = wrappers.NormalizeObservation(wrappers.FlattenObservation(wrappers.ClipAction(envs)))
        envs = wrappers.DictInfoToList(wrappers.ClipReward(wrappers.NormalizeReward(envs), -1, 1))
        actions = np.random.default_rng(0).normal(0, 2, (30, 3, 1)).astype(np.float32)
        with closing(envs):
            return [envs.reset(seed=0), *map(envs.step, actions)]

    ours = make_vec("Pendulum-v1", 3, max_episode_steps=7, backend="thread")
    theirs = SyncVectorEnv([partial(gymnasium.make, "Pendulum-v1", max_episode_steps=7)] * 3)
    assert_same(play(ours), play(theirs))


def test_make_vec_sorts_its_keywords_and_its_spec_makes_it_again():
    first = make_vec(
        "Pendulum-v1",
        2,
        "async",
        {"autoreset_mode": "SameStep"},
        [TimeAwareObservation],
        g=3.0,
        backend="inline",
        env_kwargs={"max_episode_steps": 9},
    )
    for envs in first, make_vec(first.spec):
        with closing(envs):
            assert repr(envs) == "VectorEnv(Pendulum-v1, num_envs=2)"
            assert envs.autoreset_mode is AutoresetMode.SAME_STEP
            assert envs.get_attr("g") == (3.0, 3.0)
            assert envs.get_attr("_max_episode_steps") == (9, 9)
            assert envs.reset()[0].shape == (2, 4)
    assert "g" not in gymnasium.spec("Pendulum-v1").kwargs
    with pytest.raises(ValueError, match="fast"):
        make_vec("Pendulum-v1", 2, "fast")
