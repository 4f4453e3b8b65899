"""`collect` and `evaluate` against a plain loop, and after things have gone wrong."""

import dataclasses
import gc
import weakref
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

import stepwell
from stepwell import Decision, EnvError, Evaluation, Pool, UsageError, collect, evaluate
from tests.support.envs import Counter, Echo, Scripted, Walk, send_by_value, throw

send_by_value(__name__)


class Ramble(Walk):
    """Lasts from 1 to 200 steps, as its seed has it."""

    def reset(self, *, seed=None, options=None):
        obs, _ = super().reset(seed=seed)
        self.length = int(self.np_random.integers(1, 201))
        return obs, {"length": self.length}


def inline(env, num_envs=None, **options):
    return Pool(env, num_envs, backend="inline", **options)


def zeros(batch):
    return np.zeros(len(batch), int)


def homeward(batch):
    return (batch.obs[:, 0] < 0).astype(int)


def assert_same(these, those):
    for this, that in zip(these, those, strict=True):
        np.testing.assert_equal(vars(this), vars(that))


def with_source(pool, **changes):
    source = dataclasses.replace(pool._internals.origin.source, **changes)
    pool._internals.origin = dataclasses.replace(pool._internals.origin, source=source)
    return pool


def test_episodes_are_those_of_a_plain_loop(backend):
    with Pool(Ramble, 5, workers=2, backend=backend) as pool:
        episodes = collect(pool, homeward, episodes=12, seed=3)
    assert [episode.index for episode in episodes] == list(range(12))
    for episode in episodes:
        env = Ramble()
        obs, info = env.reset(seed=episode.seed)
        seen, actions, rewards, done = [obs], [], [], False
        while not done:
            actions.append(int(obs[0] < 0))
            obs, reward, done, _, _ = env.step(actions[-1])
            seen.append(obs)
            rewards.append(reward)
        np.testing.assert_array_equal(episode.obs, seen, strict=True)
        assert (episode.actions.tolist(), episode.rewards.tolist()) == (actions, rewards)
        assert episode.infos == [info] + [{}] * len(actions)
        assert (episode.terminated, episode.truncated, len(episode)) == (True, False, len(actions))
        assert episode.total_reward == pytest.approx(sum(rewards))


def test_the_number_of_envs_changes_nothing():
    with inline(Ramble, 1) as pool:
        expected = collect(pool, episodes=100, seed=0)
    assert len(expected) == 100
    assert min(map(len, expected)) < 10 < 190 < max(map(len, expected))
    with inline(Ramble, 7) as pool:
        assert_same(collect(pool, episodes=100, seed=0), expected)
    with Pool(Ramble, 64, workers=2) as pool:
        assert_same(collect(pool, episodes=100, seed=0), expected)
        assert_same(collect(pool, episodes=3, seed=0), expected[:3])
        evaluation = evaluate(pool, episodes=100, seed=0)
    assert evaluation.lengths.tolist() == [len(episode) for episode in expected]
    assert evaluation.returns == pytest.approx([episode.total_reward for episode in expected])


@pytest.mark.parametrize("length", [1, 62, 63, 64, 65, 127, 128, 129])
def test_lengths_at_the_edges_of_a_page(length):
    def policy(batch):
        return Decision(batch.obs % 2, {"seen": batch.obs})

    with inline(partial(Counter, length), 2) as pool:
        for episode in collect(pool, policy, episodes=5):
            assert episode.obs.tolist() == [i["t"] for i in episode.infos] == [*range(length + 1)]
            assert episode.extras["seen"].tolist() == [*range(length)]
            assert episode.actions.tolist() == [t % 2 for t in range(length)]


@pytest.mark.slow
def test_dropped_episodes_are_freed():
    counts, references = {}, []
    with inline(partial(Counter, 20), 2) as pool:
        for call in range(1, 501):
            episodes = collect(pool, episodes=2)
            if call == 499:
                references = [weakref.ref(getattr(episodes[1], n)) for n in ("obs", "actions")]
            del episodes
            if call in (50, 500):
                gc.collect()
                counts[call] = len(gc.get_objects())
    assert counts[500] - counts[50] < 100
    assert [reference() for reference in references] == [None, None]


def test_seeds_are_those_of_the_pools_formula():
    with inline(partial(Counter, 1), 4, seed=9) as pool:
        pool.reset()
        seeds = pool.get_attr("given_seed")
        assert [episode.seed for episode in collect(pool, episodes=4, seed=9)] == seeds


def test_no_seed_draws_the_next_from_the_pools():
    def seeds(pool_seed):
        with inline(Walk, 2, seed=pool_seed) as pool:
            return [collect(pool, episodes=1)[0].seed for _ in range(2)]

    assert seeds(1) == seeds(1)
    assert len({*seeds(1), *seeds(2), *seeds(None)}) == 6


def test_with_a_list_each_episode_has_its_env():
    with inline([partial(Counter, length) for length in (1, 9, 3)]) as pool:
        assert evaluate(pool, episodes=7).lengths.tolist() == [1, 9, 3, 1, 9, 3, 1]


def test_max_episode_steps_truncates():
    with inline([partial(Counter, length) for length in (2, 3, 4)]) as pool:
        episodes = collect(pool, episodes=3, max_episode_steps=3)
    endings = [(len(each), each.terminated, each.truncated) for each in episodes]
    assert endings == [(2, True, False), (3, True, True), (3, False, True)]


def test_a_policy_sees_where_episodes_begin_and_may_spoil_its_batch():
    memory = np.zeros(3, int)

    def recurrent(batch):
        memory[batch.ids[batch.first]] = 0
        memory[batch.ids] += 1
        decision = Decision(
            zeros(batch), {"age": memory[batch.ids], "word": ["x" * memory[0]] * len(batch)}
        )
        batch.obs[:] = batch.ids[:] = 0
        return decision

    with inline([partial(Counter, length) for length in (6, 2, 3)]) as pool:
        episodes = collect(pool, recurrent, episodes=6)
    for episode in episodes:
        assert episode.extras["age"].tolist() == episode.obs[1:].tolist()
    assert episodes[0].extras["word"][-1] == "xxxxxx"


def test_nested_spaces_are_time_major():
    parts = spaces.Discrete(3, start=5), spaces.Text(4), spaces.MultiBinary(2)
    space = spaces.Dict(a=spaces.Box(-np.inf, 1, (2,)), b=spaces.Tuple(parts))
    with inline(partial(Echo, space), 2) as pool:
        one, _, three = collect(pool, episodes=3, seed=0, max_episode_steps=70)
    assert gymnasium.vector.utils.batch_space(space, 70).contains(one.actions)
    echoed = {"a": one.obs["a"][1:], "b": tuple(part[1:] for part in one.obs["b"])}
    assert data_equivalence(echoed, one.actions, exact=True)
    assert len(np.unique([one.actions["a"], three.actions["a"]])) == 280


class Masked(gymnasium.Env):
    """Allows two of five actions in each part, and pays 1 for a legal action."""

    def __init__(self, space, place):
        self.action_space, self.place = space, place
        self.size = 5 * int(np.prod(space.shape))
        self.observation_space = spaces.Dict({place: spaces.MultiBinary(self.size)})

    def _observe(self):
        self.mask = np.resize(self.np_random.permutation([1, 1, 0, 0, 0]), self.size)
        return {self.place: self.mask}, {} if self.place == "action_mask" else {
            "action_mask": self.mask
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe()

    def step(self, action):
        legal = self.mask[np.ravel(action) - np.ravel(self.action_space.start)].all()
        obs, info = self._observe()
        return obs, float(legal), False, False, info


@pytest.mark.parametrize("place", ["action_mask", "elsewhere"])
@pytest.mark.parametrize("space", [spaces.Discrete(5, start=2), spaces.MultiDiscrete([5, 5])])
def test_random_actions_honour_a_mask(space, place):
    runs = []
    for num_envs in (1, 3):
        with inline(partial(Masked, space, place), num_envs) as pool:
            runs.append(collect(pool, episodes=3, seed=0, max_episode_steps=70))
    assert_same(*runs)
    assert [episode.total_reward for episode in runs[0]] == [70] * 3
    assert len(np.unique(runs[0][0].actions)) == 5


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Discrete(4), r"action_mask of env 0 .* shape \(5,\) for 4"),
        (stepwell.ObjectSpace(), "Pass a policy"),
    ],
)
def test_random_actions_that_cannot_be_drawn(space, message):
    env = partial(Masked, spaces.Discrete(5), "action_mask")
    with inline(env, 1, action_space=space) as pool, pytest.raises(UsageError, match=message):
        collect(pool, episodes=1)


def test_an_interrupted_episode_is_played_again(tmp_path):
    env = partial(Scripted, throw, nth=70, once=tmp_path / "once", length=80)
    with inline(env, 2, on_error="restart") as pool, pytest.warns(RuntimeWarning, match="level"):
        episodes = collect(pool, episodes=3, seed=0)
    with inline(partial(Counter, 80), 2) as pool:
        assert_same(episodes, collect(pool, episodes=3, seed=0))


def test_an_episode_is_played_again_three_times_at_most():
    with inline(partial(Scripted, throw, nth=2), 1, on_error="restart") as pool:
        with pytest.warns(RuntimeWarning), pytest.raises(EnvError, match=r"episode 0 .* 4 times"):
            evaluate(pool, episodes=1)
        assert pool.stats().steps.tolist() == [4]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError, EnvError])
def test_the_pool_is_usable_after_an_error(error, backend, tmp_path):
    def policy(batch):
        if error is not EnvError and batch.obs.max() == 4:
            raise error
        return zeros(batch)

    faulty = partial(
        Scripted, throw, nth=5 if error is EnvError else 0, once=tmp_path / "once", length=9
    )
    with Pool([faulty, partial(Counter, 2)], workers=1, backend=backend) as pool:
        with pytest.raises(error):
            collect(pool, policy, episodes=9)
        assert evaluate(pool, episodes=4).lengths.tolist() == [9, 2, 9, 2]
        assert pool.reset().obs.tolist() == [0, 0]
        assert pool.step([0, 0]).obs.tolist() == [1, 1]


@pytest.mark.parametrize("function", [collect, evaluate])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"episodes": 0}, "episodes must be"),
        ({"episodes": 2.5}, "episodes must be"),
        ({"seed": [1, -2]}, "a seed must be"),
        ({"max_episode_steps": 0}, "max_episode_steps must be"),
        ({"envs": "CartPole-v1"}, "stepwell.Pool"),
        ({"policy": 3}, "policy must be"),
        ({"policy": lambda batch: None}, "returned None"),
        ({"policy": lambda batch: [0]}, "for each of 2 envs"),
    ],
)
def test_bad_arguments(function, arguments, message):
    with inline(Walk, 2) as pool, pytest.raises(UsageError, match=message):
        function(**{"envs": pool, "episodes": 2, **arguments})


@pytest.mark.parametrize(
    ("later", "message"),
    [
        ([1, 2], "must be a dict"),
        ({"v": 1}, "has 2 rows"),
        ({"v": [[1], [[1], [1, 2]]]}, "cannot be read"),
        ({"w": [1, 2]}, "same ones"),
        ({"v": [0.5, 1]}, "float64 .* were int64"),
        ({"v": [[1], [2]]}, r"shape \(1,\)"),
    ],
)
def test_bad_extras(later, message):
    def policy(batch):
        return Decision([0, 0], {"v": [1, 2]} if batch.first.all() else later)

    with inline(Walk, 2) as pool, pytest.raises(UsageError, match=message):
        collect(pool, policy, episodes=2)


def test_a_source_that_takes_no_seeds():
    with with_source(inline(partial(Counter, 2), 2), takes_seeds=False) as pool:
        assert [episode.seed for episode in collect(pool, episodes=3)] == [None] * 3
        assert pool.get_attr("given_seed") == [None, None]
        with pytest.raises(UsageError, match="seed=None"):
            evaluate(pool, episodes=1, seed=0)


class Lives(Counter):
    """A game of three lives of two steps. A step scores 10 and pays 1."""

    lives = 0

    def reset(self, *, seed=None, options=None):
        if seed is not None or not self.lives:
            self.lives = 3
        return super().reset(seed=seed)

    def step(self, action):
        obs, reward, *_ = super().step(action)
        self.lives -= self.t == 2
        return obs, reward, self.t == 2, False, {"lives": self.lives}


@pytest.mark.parametrize("in_workers", [False, True])
def test_evaluate_scores_whole_games(in_workers):
    with with_source(inline(Lives, 2), game_step=lambda info: (10, not info["lives"])) as pool:
        score = partial(evaluate, pool, episodes=3, in_workers=in_workers)
        assert score().returns.tolist() == [60] * 3
        assert score(max_episode_steps=4).returns.tolist() == [40] * 3
        assert [episode.total_reward for episode in collect(pool, episodes=3)] == [2] * 3


@pytest.mark.parametrize(
    ("count", "quantile"),
    [(1, np.inf), (2, 12.706), (5, 2.776), (6, 2.571), (11, 2.228), (31, 2.042), (1001, 1.962)],
)
def test_the_interval_is_students(count, quantile):
    returns = np.arange(count, dtype=float)
    evaluation = Evaluation(returns, np.ones(count, int))
    margin = quantile * (returns.std(ddof=1) / count**0.5 if count > 1 else 1)
    assert (evaluation.mean, evaluation.std) == (returns.mean(), returns.std())
    assert np.subtract(evaluation.interval, evaluation.mean) == pytest.approx(
        [-margin, margin], 3e-4
    )


def test_progress_goes_to_stderr(capsys):
    def policy(batch):
        print("thinking")
        return zeros(batch)

    with inline(partial(Counter, 1), 1) as pool:
        collect(pool, policy, episodes=2, progress=True)
    out, err = capsys.readouterr()
    assert (out, "2/2" in err) == ("thinking\n" * 2, True)
