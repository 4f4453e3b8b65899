"""The classic control tasks give Gymnasium's trajectories."""

import gymnasium
import numpy as np
import pytest

import stepwell
from integration.engines.reference import assert_close, compare
from stepwell._sources.compiled import has_engine


def copy_state(pool, references):
    pool.set_attr("state", [reference.unwrapped.state for reference in references])


@pytest.mark.parametrize(
    "task", ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
)
def test_random_episodes(task):
    compare(task, episodes=3)


def test_acrobot_step_by_step_from_the_same_state():
    def pump(obs):
        return 2 if obs[5] > 0 else 0

    endings = compare("Acrobot-v1", episodes=3, policy=pump, each_step=copy_state)
    assert any(terminated for _, terminated in endings)
    endings = compare("Acrobot-v1", episodes=1, each_step=copy_state)
    assert (500, False) in endings


def test_a_balanced_pole_lasts_to_the_time_limit():
    """The reference is given the pool's actions, so one wrong bit would grow until it falls."""

    def balance(obs):
        return int(obs @ [0.1, 0.5, 10, 2] > 0)

    assert set(compare("CartPole-v1", episodes=2, policy=balance)) == {(500, False)}


@pytest.mark.parametrize(
    ("task", "policy"),
    [
        ("MountainCar-v0", lambda obs: 2 if obs[1] >= 0 else 0),
        ("MountainCarContinuous-v0", lambda obs: np.float32([0.9 if obs[1] >= 0 else -1.5])),
    ],
)
@pytest.mark.parametrize("kwargs", [{}, {"goal_velocity": 0.03}])
def test_cars_that_hit_the_wall_and_reach_the_goal(task, policy, kwargs):
    endings = compare(task, episodes=3, policy=policy, kwargs=kwargs)
    assert any(terminated for _, terminated in endings)


@pytest.mark.parametrize(
    ("task", "kwargs"),
    [
        ("CartPole-v1", {"sutton_barto_reward": True, "max_episode_steps": 17}),
        ("Pendulum-v1", {"g": 3, "render_mode": None, "max_episode_steps": None}),
    ],
)
def test_keyword_arguments(task, kwargs):
    compare(task, episodes=3, kwargs=kwargs)


@pytest.mark.parametrize("workers", [1, 2])
def test_subsets_on_every_backend(backend, workers):
    compare("CartPole-v1", episodes=5, subsets=True, backend=backend, workers=workers)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("CartPole-v1", {"low": -0.1, "high": 0.15}),
        ("Pendulum-v1", {"x_init": 0.5, "y_init": 2}),
        ("MountainCar-v0", {"low": -1}),
        ("Acrobot-v1", {"high": 2.0}),
    ],
)
def test_options_hold_for_one_reset(task, options):
    reference = gymnasium.make(task)
    with stepwell.Pool(f"stepwell/{task}", 1) as pool:
        expected, _ = reference.reset(seed=5, options=options)
        assert_close(pool.reset(seed=[5], options=options).obs[0], expected, "obs")
        assert_close(pool.reset().obs[0], reference.reset()[0], "obs")


def test_bounds_in_the_wrong_order_are_an_error():
    with stepwell.Pool("stepwell/CartPole-v1", 2) as pool:
        with pytest.raises(stepwell.EnvError, match="'low' must not be above 'high'"):
            pool.reset(options={"low": 1, "high": 0})
        assert pool.reset().first.all()


def test_a_large_pool_is_the_same_on_one_thread_and_on_several():
    actions = np.random.default_rng(0).integers(0, 2, (40, 30_000))

    def play(workers):
        with stepwell.Pool("stepwell/CartPole-v1", 30_000, seed=0, workers=workers) as pool:
            pool.reset()
            return np.array([pool.step(each).step_obs for each in actions])

    np.testing.assert_array_equal(play(1), play(3))


def test_collect_gives_the_episodes_of_the_gymnasium_env():
    def play(env):
        with stepwell.Pool(env, 3, backend="thread") as pool:
            return stepwell.collect(pool, episodes=8, seed=1)

    for ours, theirs in zip(play("stepwell/CartPole-v1"), play("CartPole-v1"), strict=True):
        assert_close(ours.obs, theirs.obs, "obs")


@pytest.mark.parametrize("env_id", ["stepwell/CartPole-v1", "stepwell/InvertedPendulum-v5"])
def test_a_store_can_be_resumed_by_the_same_task_only(env_id):
    with stepwell.Pool(env_id, 2) as pool:
        stepwell.collect(pool, episodes=2, store="episodes")
        assert len(stepwell.collect(pool, episodes=3, store="episodes", resume=True)) == 3
    other = stepwell.Pool(env_id, 2, env_kwargs={"max_episode_steps": 5})
    with other, pytest.raises(stepwell.Error, match="max_episode_steps"):
        stepwell.collect(other, episodes=4, store="episodes", resume=True)


def test_which_tasks_have_an_engine():
    assert all(map(has_engine, ["CartPole-v1", "Ant-v5", "MsPacman-v5"]))
    assert not any(map(has_engine, ["CartPole-v0", "Ant-v4", "Nothing-v5", ""]))


def test_each_cart_pole_has_its_own_physical_constants():
    names = ("gravity", "masscart", "masspole", "length", "force_mag", "tau")
    rng, defaults = np.random.default_rng(0), gymnasium.make("CartPole-v1").unwrapped

    def randomise(pool, references):
        name = rng.choice(names)
        envs = [reference.unwrapped for reference in references]
        assert pool.get_attr(name) == [getattr(env, name) for env in envs]
        values = getattr(defaults, name) * rng.uniform(0.5, 2, len(envs))
        pool.set_attr(name, values)
        for env, value in zip(envs, values, strict=True):
            setattr(env, name, value)
            env.total_mass = env.masspole + env.masscart
            env.polemass_length = env.masspole * env.length

    compare("CartPole-v1", episodes=3, each_step=randomise)
