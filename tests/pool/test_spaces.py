"""Values of every space, and infos, arrive as the env returned them."""

import pickle
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import TransformReward
from hypothesis import given, settings
from hypothesis import strategies as st

import stepwell
from tests.support.envs import Counter, Echo, send_by_value
from tests.support.oracle import assert_same

send_by_value(__name__)

DTYPES = ["bool", "float16", "float32", "float64"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


class Plays(gymnasium.Env):
    """Returns the given observations and infos in turn."""

    action_space = spaces.Discrete(1)

    def __init__(self, space, observations, infos=None):
        self.observation_space = space
        self.turns = zip(observations, infos or [{}] * len(observations), strict=True)

    def reset(self, *, seed=None, options=None):
        return next(self.turns)

    def step(self, action):
        obs, info = next(self.turns)
        return obs, 0, False, False, info


def extremes(dtype):
    if dtype == "bool":
        return 0, 1
    limits = np.finfo(dtype) if "float" in dtype else np.iinfo(dtype)
    return limits.min, limits.max


def test_every_dtype_arrives_bit_for_bit(backend):
    keys = [(dtype, shape) for dtype in DTYPES for shape in ((), (2, 3))]
    space = spaces.Tuple(spaces.Box(*extremes(dtype), shape, dtype) for dtype, shape in keys)
    actions = tuple(
        np.array([np.full(shape, value, dtype) for value in extremes(dtype)])
        for dtype, shape in keys
    )
    values = [tuple(column[row] for column in actions) for row in (0, 1)]
    envs = [partial(Plays, space, [value]) for value in values]
    with stepwell.Pool(envs, backend=backend, workers=1) as pool:
        assert_same(pool.reset().obs, actions)


MIXED = spaces.Dict(
    box=spaces.Box(-1, 1, (2,)),
    parts=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(3)]),
    many=spaces.MultiDiscrete([[2, 9], [3, 4]], start=[[1, 0], [0, -2]]),
    text=spaces.Text(9, min_length=0, charset="ab é"),
    sequence=spaces.Sequence(spaces.Discrete(5)),
    graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    either=spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (3,))]),
)


def test_every_space_makes_the_round_trip(backend):
    batched = batch_space(MIXED, 3)
    batched.seed(0)
    with stepwell.Pool(partial(Echo, MIXED), 3, workers=2, backend=backend) as pool:
        pool.reset()
        sent = [batched.sample() for _ in range(5)]
        batches = [pool.step(actions) for actions in sent]
        MIXED.seed(1)
        row = MIXED.sample()
        assert_same(pool.env(2).step(row)[0]["graph"], row["graph"])
    for batch, actions in zip(batches, sent, strict=True):  # Read after the close.
        assert_same(batch.obs, dict(actions))
        assert batch[[2, 0]].obs["text"] == (actions["text"][2], actions["text"][0])
        assert_same(pickle.loads(pickle.dumps(batch)).obs, batch.obs)


def test_objects_of_any_size_survive_an_autoreset(backend):
    class Wordy(Counter):
        def step(self, action):
            _, reward, terminated, truncated, _ = super().step(action)
            return action, reward, terminated, truncated, {"said": action}

    anything = {"observation_space": stepwell.ObjectSpace(), "action_space": stepwell.ObjectSpace()}
    with stepwell.Pool(partial(Wordy, 2), 2, backend=backend, workers=1, **anything) as pool:
        pool.reset()
        for actions in (["é" * 5000, ""], [{"a": [1]}, "b" * 70_000], ["", "c"]):
            batch = pool.step(actions)
            assert batch.step_obs == tuple(actions)
            assert batch.step_infos == [{"said": action} for action in actions]


@pytest.mark.parametrize(
    ("space", "obs", "message"),
    [
        (spaces.Box(0, 9, (), np.uint8), 0.5, "float64, but its space declares uint8"),
        (spaces.Box(0, 9, (), np.uint8), 300, "do not fit the uint8"),
        (spaces.Box(0, 9, (3,)), np.zeros(1), r"shape \(1,\), but its space declares \(3,\)"),
        (spaces.Dict(a=spaces.Box(0, 9, (3,))), {"a": 0}, r"obs\['a'\] has shape \(\)"),
        (
            spaces.Dict(a=spaces.Box(0, 9, (3,))),
            {"b": 0},
            r"keys \['a'\], but got the keys \['b'\]",
        ),
    ],
)
def test_an_observation_that_breaks_its_space_is_an_error(space, obs, message):
    envs = [partial(Plays, space, [value]) for value in (space.sample(), obs)]
    with stepwell.Pool(envs, backend="inline") as pool:
        with pytest.raises(stepwell.EnvError, match=f"env 1 .*{message}"):
            pool.reset()
        assert pool.recv().ids.tolist() == [0]


def test_floats_are_cast_and_box_actions_may_exceed_their_bounds():
    space = spaces.Box(0, 1, (1,), np.float32)
    with stepwell.Pool(partial(Plays, space, [np.array([0.5])]), 1, backend="inline") as pool:
        assert_same(pool.reset().obs, np.array([[0.5]], np.float32))
    with stepwell.Pool(partial(Echo, space), 1, backend="inline") as pool:
        pool.reset()
        actions = np.array([[7.0]])
        pool.send(actions)
        actions[:] = 0
        assert_same(pool.recv().obs, np.array([[7.0]], np.float32))


SCALARS = st.one_of(
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.floats(allow_nan=False, width=32).map(np.float32),
    st.integers(0, 255).map(np.uint8),
    st.booleans().map(np.bool_),
)
VALUES = st.one_of(SCALARS, st.text(), st.lists(st.integers(0, 9)).map(np.array))
INFOS = st.dictionaries(st.text(max_size=3), SCALARS) | st.dictionaries(st.integers(), VALUES)


@settings(max_examples=60)
@given(st.lists(INFOS, min_size=1, max_size=4))
def test_infos_keep_their_values_and_types(infos):
    envs = [partial(Plays, spaces.Discrete(1), [0], [info]) for info in infos]
    with stepwell.Pool(envs, backend="inline") as pool:
        batch = pool.reset()
    assert_same(list(batch[::-1].infos), infos[::-1])
    assert_same(list(batch.infos), infos)


@settings(max_examples=30)
@given(st.dictionaries(st.text(max_size=3), SCALARS, min_size=1))
def test_infos_that_are_alike_are_read_together_as_they_are_one_by_one(info):
    infos = [info | {"env id": i, "share": np.float32(i / 4)} for i in range(3)]
    envs = [partial(Plays, spaces.Discrete(1), [0], [each]) for each in infos]
    with stepwell.Pool(envs, backend="inline") as pool:
        batch = pool.reset()
    assert_same([batch[:].infos[row] for row in range(3)], infos)
    assert_same(together := list(batch.infos), infos)
    assert all(batch.infos[row] is together[row] for row in range(3))


def test_an_action_that_cannot_be_cast_changes_nothing(backend):
    with stepwell.Pool(lambda: Echo(spaces.Box(-1, 1, (1,))), 1, backend=backend) as pool:
        pool.reset()
        with np.errstate(all="raise"), pytest.raises(FloatingPointError):
            pool.send([[1e300]])
        assert pool.step([[0.5]]).obs.tolist() == [[0.5]]


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_a_reward_must_be_one_number():
    def step_with(reward):
        wrappers = [lambda env: TransformReward(env, lambda _: reward)]
        with stepwell.Pool("CartPole-v1", 1, wrappers=wrappers, backend="inline") as pool:
            pool.reset()
            return pool.step([0]).rewards.tolist()

    assert step_with(np.array([[2]])) == [2.0]
    for reward in ([1, 2], "1", None):
        with pytest.raises(stepwell.EnvError, match="the reward must be one number"):
            step_with(reward)
