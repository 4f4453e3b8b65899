"""Envs that draw from `random` and `numpy.random`."""

import random

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from stepwell import EnvError, Pool, UsageError
from tests.support.processes import run_script


def draw():
    return np.array([random.random(), np.random.rand()])


class Global(gymnasium.Env):
    def __init__(self):
        self.observation_space = spaces.Box(0, 1, (2,), np.float64)
        self.action_space = spaces.Discrete(2)
        self.drawn_when_built = draw().tolist()

    def reset(self, *, seed=None, options=None):
        return draw(), {}

    def step(self, action):
        obs = draw()
        if action:
            raise ValueError("told to")
        return obs, 0, obs[0] < 0.3, False, {}


class Seedless:
    """An old Gym env that has no way to take a seed."""

    def reset(self):
        return draw()

    def step(self, action):
        obs = draw()
        return obs, 0, obs[0] < 0.3, {}


def trajectories(pool, seeds=(1, 2, 3)):
    batches = [pool.reset(seed=list(seeds)), *(pool.step([0] * len(seeds)) for _ in range(8))]
    return np.stack([batch.obs for batch in batches], axis=1)


def plain_trajectory(seed):
    env = Global()
    random.seed(seed)
    np.random.seed(seed)
    observations = [env.reset()[0]]
    for _ in range(8):
        obs, _, terminated, _, _ = env.step(0)
        observations.append(env.reset()[0] if terminated else obs)
    return observations


@pytest.mark.parametrize(("factory", "isolate"), [(Global, True), (Global, None), (Seedless, None)])
@pytest.mark.parametrize(("backend", "workers"), [("inline", 1), ("process", 2)])
def test_each_env_draws_as_if_it_were_alone(factory, isolate, backend, workers):
    with Pool(factory, 3, isolate_rng=isolate, backend=backend, workers=workers) as pool:
        found = trajectories(pool)
    np.testing.assert_array_equal(found, [plain_trajectory(seed) for seed in (1, 2, 3)])


def test_when_off_the_envs_of_a_worker_share_a_stream():
    with Pool(Global, 2, isolate_rng=False, backend="inline", workers=1) as pool:
        first, second = pool.reset(seed=[1, 1]).obs
    assert (first != second).all()


def test_constructors_follow_the_seed():
    def drawn(num_envs, seed):
        with Pool(Global, num_envs, isolate_rng=True, backend="inline", seed=seed) as pool:
            return pool.get_attr("drawn_when_built")

    first, second = drawn(2, 0)
    assert drawn(1, 0) == [first] != drawn(1, 1)
    assert first != second


def test_unseeded_envs_differ():
    with Pool(Global, 4, backend="inline") as pool:
        assert len(set(pool.reset().obs.flat)) == 8


def test_a_call_uses_the_generators_of_its_env():
    with Pool(Global, 2, backend="inline") as pool:
        pool.call(lambda env: (random.seed(9), np.random.seed(9)))
        np.testing.assert_array_equal(pool.reset().obs, [plain_trajectory(9)[0]] * 2)


def test_the_callers_generators_survive_even_a_failure():
    expected = plain_trajectory(5)[0]
    random.seed(5)
    np.random.seed(5)
    with Pool(Global, 3, backend="inline") as pool:
        trajectories(pool, [1, 2, 2**40])
        with pytest.raises(EnvError, match="told to"):
            pool.step([0, 1, 0])
    np.testing.assert_array_equal(draw(), expected)


def test_threads_never_swap_the_generators():
    with pytest.raises(UsageError, match="isolate_rng"):
        Pool(Global, 2, isolate_rng=True, backend="thread")
    with Pool(Global, 2, backend="thread") as pool:
        generators = pool.call(lambda env: np.random.get_bit_generator())
    assert generators == [np.random.get_bit_generator()] * 2


class Normal(Global):
    def step(self, action):
        return np.array([random.gauss(), np.random.normal()]), 0, False, False, {}


class Modern(Normal):
    def reset(self, *, seed=None, options=None):
        np.random.set_bit_generator(np.random.PCG64(seed))
        return super().reset()


@pytest.mark.parametrize("kind", [Normal, Modern])
def test_spare_normal_numbers_and_bit_generators_stay_with_their_env(kind):
    ours = np.random.get_bit_generator()
    with Pool([kind, Normal, kind], backend="inline") as pool:
        found = trajectories(pool, [0, 1, 0])
    assert np.random.get_bit_generator() is ours
    try:
        random.seed(0)
        np.random.seed(0)
        env = kind()
        random.seed(0)
        np.random.seed(0)
        expected = [env.reset(seed=0)[0], *(env.step(0)[0] for _ in range(8))]
    finally:
        np.random.set_bit_generator(ours)
    np.testing.assert_array_equal(found[[0, 2]], [expected] * 2)


def test_a_snapshot_holds_the_generators_that_were_used():
    with Pool(Normal, 2, backend="inline") as pool:
        pool.reset(seed=0)
        pool.step([0, 0])
        snapshot = pool.snapshot([0])[0]
        pool.restore([snapshot], [1])
        for _ in range(2):
            np.testing.assert_array_equal(*pool.step([0, 0]).obs)
    sharing = Pool(Normal, 1, backend="inline", isolate_rng=False)
    with sharing as pool, pytest.raises(EnvError, match="isolate_rng=False"):
        pool.restore(snapshot)
    with Pool("CartPole-v1", 2, backend="inline") as pool:
        pool.reset(seed=0)
        snapshot = pool.snapshot([0])[0]
        assert b"numpy.random.gauss" not in snapshot
        pool.restore([snapshot], [1])
        np.testing.assert_array_equal(*pool.call(lambda env: draw()))


def test_a_script_may_import_the_generators_functions_by_name(tmp_path):
    source = """
        from random import random
        from numpy.random import rand
        import stepwell

        with stepwell.Pool("CartPole-v1", 2, workers=1) as pool:
            pool.reset(seed=[0, 1])
            print(*pool.call(lambda env: f"{random():.3f} {rand():.3f}"))
    """
    assert run_script(tmp_path, source).stdout == "0.844 0.549 0.134 0.417\n"


def test_a_step_that_was_put_into_one_of_gymnasiums_envs_has_its_own_generators():
    def make():
        env = gymnasium.make("CartPole-v1")
        step = env.unwrapped.step
        env.unwrapped.step = lambda action: (step(action)[0], random.random(), False, False, {})
        return env

    with Pool(make, 2, backend="inline") as pool:
        pool.reset(seed=[5, 5])
        assert pool.step([0, 0]).rewards == pytest.approx([random.Random(5).random()] * 2)


@pytest.mark.parametrize("later", [False, True])
def test_so_has_any_other_function_also_if_a_call_puts_it_in(later):
    def patch(env):
        env.unwrapped._get_obs = lambda: np.float32([random.random(), 0, 0])
        return env

    def make():
        return (lambda env: env if later else patch(env))(gymnasium.make("Pendulum-v1"))

    with Pool(make, 2, backend="inline") as pool:
        pool.reset(seed=[1, 2])
        if later:
            pool.call(patch)
        seen = [pool.reset(seed=[5, 6]).obs[:, 0], pool.step([[0], [0]]).obs[:, 0]]
    alone = [random.Random(5), random.Random(6)]
    np.testing.assert_allclose(seen, [[each.random() for each in alone] for _ in seen], rtol=1e-6)


def test_a_step_and_a_reset_that_a_call_puts_in_are_the_ones_that_run():
    def patch(env):
        env.step = lambda action: (np.zeros(2), 7, True, False, {})
        env.reset = lambda **arguments: (np.ones(2), {})

    with Pool(Global, 1, backend="inline") as pool:
        pool.reset()
        pool.call(patch)
        batch = pool.step([0])
    assert (batch.rewards.tolist(), batch.obs.tolist()) == ([7], [[1, 1]])


def test_a_reset_seeds_the_generators_of_an_env_that_draws_only_in_calls():
    def draw(env):
        return random.random(), np.random.random()

    with Pool("CartPole-v1", 2, backend="inline") as pool:
        pool.reset(seed=[3, 4])
        snapshots = pool.snapshot()
        drawn = pool.call(draw)
        assert drawn == [
            (random.Random(seed).random(), np.random.RandomState(seed).random()) for seed in (3, 4)
        ]
        assert pool.call(draw) != drawn
        pool.reset(seed=[4, 3])
        assert pool.call(draw) == drawn[::-1]
        pool.reset(seed=[5, 6])
        pool.restore(snapshots)
        assert pool.call(draw) == drawn
