"""The Atari games give what Gymnasium's wrappers give."""

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, TimeLimit

import stepwell
from integration.engines.reference import assert_close
from stepwell._engines.compiled.atari import loading
from stepwell._engines.compiled.atari.env import AtariEnv
from stepwell._engines.compiled.atari.options import Options

gymnasium.register_envs(ale_py)
GAMES = sorted(spec.name for spec in gymnasium.registry.values() if spec.namespace == "ALE")
PLAYED_THROUGH = ["Breakout", "Pong", "SpaceInvaders"]


class FireAtReset(gymnasium.Wrapper):
    def reset(self, **arguments):
        self.env.reset(**arguments)
        obs, *_, info = self.env.step(self.unwrapped.get_action_meanings().index("FIRE"))
        return obs, info


def make_reference(game, kwargs):
    passed_on = ("repeat_action_probability", "full_action_space", "mode", "difficulty")
    emulator = {"repeat_action_probability": 0.0} | {k: kwargs[k] for k in passed_on if k in kwargs}
    env = gymnasium.make(
        f"ALE/{game}-v5",
        frameskip=1,
        obs_type="grayscale" if kwargs.get("gray_scale", True) else "rgb",
        disable_env_checker=True,
        **emulator,
    )
    env = AtariPreprocessing(
        FireAtReset(env) if kwargs["use_fire_reset"] else env,
        noop_max=kwargs.get("noop_max", 30),
        frame_skip=kwargs.get("frame_skip", 4),
        screen_size=(kwargs.get("img_width", 84), kwargs.get("img_height", 84)),
        terminal_on_life_loss=kwargs.get("episodic_life", False),
        grayscale_obs=kwargs.get("gray_scale", True),
    )
    env = TimeLimit(env, kwargs.get("max_episode_steps", 27_000))
    return FrameStackObservation(env, kwargs.get("stack_num", 4))


def assert_same_frames(ours, theirs):
    if theirs.ndim == 4:  # Colours come first, as in EnvPool.
        theirs = np.concatenate(theirs.transpose(0, 3, 1, 2))
    assert_close(ours, theirs, "a pixel", tolerance=1)


def compare(game, *, steps=10**6, episodes=10**6, backend="inline", **kwargs):
    """Return the rewards."""
    kwargs = {"use_fire_reset": False, **kwargs}
    reference, rewards = make_reference(game, kwargs), []
    reference.action_space.seed(0)
    with stepwell.Pool(f"stepwell/{game}-v5", 1, env_kwargs=kwargs, backend=backend) as pool:
        assert pool.action_space == reference.action_space
        pool.reset(seed=[1])
        for action in range(40):  # A seed wipes out all that was played before.
            pool.step([action % pool.action_space.n])
        assert_same_frames(pool.reset(seed=[7]).obs[0], reference.reset(seed=7)[0])
        while len(rewards) < steps and episodes:
            action = reference.action_space.sample()
            obs, reward, terminated, truncated, info = reference.step(action)
            batch = pool.step([action])
            assert_same_frames(batch.step_obs[0], obs)
            assert batch.rewards[0] == (np.sign(reward) if kwargs.get("reward_clip") else reward)
            assert (batch.terminated[0], batch.truncated[0]) == (terminated, truncated)
            ours = batch.step_infos[0]
            assert (ours["lives"], ours["reward"]) == (info["lives"], reward)
            assert ours["ram"].tobytes() == reference.unwrapped.ale.getRAM().tobytes()
            rewards.append(reward)
            if terminated or truncated:
                episodes -= 1
                if episodes:
                    assert_same_frames(batch.obs[0], reference.reset()[0])
    return rewards


@pytest.mark.parametrize("game", PLAYED_THROUGH)
def test_whole_episodes(game):
    assert any(compare(game, episodes=3, backend="process"))


@pytest.mark.parametrize("game", [game for game in GAMES if game not in PLAYED_THROUGH])
def test_200_steps(game):
    has_noop = game not in ("Backgammon", "VideoCheckers")  # Gymnasium's wrapper insists on one.
    compare(game, steps=200, noop_max=30 if has_noop else 0)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"repeat_action_probability": 0.25, "full_action_space": True, "max_episode_steps": 70},
        {"frame_skip": 1, "stack_num": 1, "noop_max": 0, "use_fire_reset": True},
        {"frame_skip": 3, "stack_num": 2, "img_height": 97, "img_width": 64, "gray_scale": False},
        {"img_height": 210, "img_width": 160, "mode": 2, "difficulty": 1},
    ],
)
def test_options(kwargs):
    compare("SpaceInvaders", steps=200, **kwargs)


@pytest.mark.parametrize(
    ("rom", "kwargs"),
    [
        ("riverraid", {"episodic_life": True}),
        ("space_invaders", {"gray_scale": False, "max_episode_steps": 40, "stack_num": 2}),
        ("enduro", {"img_height": 64, "img_width": 96, "frame_skip": 1, "stack_num": 1}),
    ],
)
def test_the_native_pass_gives_the_pixels_of_its_twin(rom, kwargs, monkeypatch):
    native = AtariEnv(rom, Options(**kwargs))
    monkeypatch.setenv("STEPWELL_PURE_PYTHON", "1")
    twin = AtariEnv(rom, Options(**kwargs))
    assert_same = np.testing.assert_array_equal
    assert_same(native.reset(seed=0)[0], twin.reset(seed=0)[0])
    for action in np.random.default_rng(0).integers(twin.action_space.n, size=200):
        (ours, *_), (theirs, _, terminated, truncated, _) = native.step(action), twin.step(action)
        assert_same(ours, theirs)
        if terminated or truncated:
            assert_same(native.reset()[0], twin.reset()[0])


def test_clipped_rewards_until_the_first_life_is_lost():
    assert max(compare("SpaceInvaders", episodes=1, episodic_life=True, reward_clip=True)) > 1


def test_defaults_and_info_keys_are_envpools():
    import envpool

    theirs = envpool.make_gymnasium("Pong-v5")
    defaults = vars(Options())
    assert defaults == {name: theirs.config.get(name) for name in defaults}
    with stepwell.Pool("stepwell/Pong-v5", 1, backend="inline") as pool:
        assert pool.observation_space == theirs.observation_space
        assert pool.reset().infos[0].keys() == theirs.reset()[1].keys() - {"env_id", "players"}


def test_with_episodic_life_the_game_goes_on_until_no_life_is_left():
    kwargs = {"episodic_life": True}
    with stepwell.Pool("stepwell/Breakout-v5", 1, env_kwargs=kwargs, backend="inline") as pool:
        starts, game_overs = [pool.reset(seed=0).infos[0]["lives"]], []
        while len(starts) < 7:
            if (batch := pool.step([1])).done[0]:
                starts.append(batch.infos[0]["lives"])
                game_overs.append(batch.step_infos[0]["terminated"])
        assert starts == [5, 4, 3, 2, 1, 5, 4]
        assert game_overs == [0, 0, 0, 0, 1, 0]
        assert pool.reset().infos[0]["lives"] == 5


def test_evaluate_reports_unclipped_scores_of_whole_games():
    def evaluate(env, **kwargs):
        kwargs |= {"noop_max": 0, "use_fire_reset": False, "frame_skip": 1}
        with stepwell.Pool(env, 2, env_kwargs=kwargs) as pool:
            return stepwell.evaluate(pool, episodes=2, seed=0)

    game = "stepwell/SpaceInvaders-v5"
    plain = evaluate(game)
    assert plain.returns.min() > 0
    for env in (game, [game, game]):
        shaped = evaluate(env, episodic_life=True, reward_clip=True)
        np.testing.assert_array_equal(shaped.returns, plain.returns)
        np.testing.assert_array_equal(shaped.lengths, plain.lengths)


def test_evaluate_refuses_a_list_whose_scores_it_cannot_all_unclip():
    envs = ["stepwell/Pong-v5", lambda **kwargs: AtariEnv("pong", Options(**kwargs))]
    with (
        stepwell.Pool(envs, env_kwargs={"reward_clip": True}, backend="inline") as pool,
        pytest.raises(stepwell.UsageError, match="in a pool of their own"),
    ):
        stepwell.evaluate(pool, episodes=2)


def test_a_score_has_no_objectives():
    with pytest.raises(stepwell.UsageError, match="reward_shape cannot be used"):
        stepwell.Pool("stepwell/Pong-v5", 1, reward_shape=(2,))


@pytest.mark.parametrize("is_layout_known", [True, False])
def test_a_seeded_reset_gives_the_state_of_a_new_load(is_layout_known, monkeypatch):
    if not is_layout_known:
        monkeypatch.setattr(loading, "_TAIL", 4)
    options = Options(repeat_action_probability=0.25, noop_max=0, use_fire_reset=False)
    env, reference = AtariEnv("breakout", options), gymnasium.make("ALE/Breakout-v5")
    if is_layout_known:
        monkeypatch.delattr(loading, "roms")  # So that a load would fail.
    for seed in (0, 3):
        env.reset(seed=seed)
        reference.reset(seed=seed)
        ours, theirs = (
            each.unwrapped.ale.cloneState(include_rng=True) for each in (env, reference)
        )
        assert ours.serialize() == theirs.serialize()
        while not env.step(1)[2]:
            pass


def test_rendering_and_wrappers():
    options = {"env_kwargs": {"render_mode": "rgb_array"}, "backend": "inline"}
    wrappers = [gymnasium.wrappers.FlattenObservation]
    with stepwell.Pool("stepwell/Pong-v5", 1, wrappers=wrappers, **options) as pool:
        assert pool.reset().obs.shape == (1, 4 * 84 * 84)
        assert pool.render()[0].shape == (210, 160, 3)
        assert pool.call("get_action_meanings")[0][:2] == ["NOOP", "FIRE"]


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"frameskip": 2}, "Did you mean 'frame_skip'"),
        ({"stack_num": 0}, "stack_num must be an integer of 1 or more"),
        ({"noop_max": -1}, "noop_max must be 0 or more"),
        ({"repeat_action_probability": 25}, "from 0 to 1"),
        ({"img_width": 200}, "160 at most"),
        ({"use_inter_area_resize": False}, "can only be True"),
        ({"zero_discount_on_life_loss": True}, "can only be False"),
        ({"render_mode": "human"}, "can only be 'rgb_array'"),
        ({"mode": 99}, r"mode must be one of \[0, 1\]"),
    ],
)
def test_refused_options(kwargs, message):
    with pytest.raises(stepwell.Error, match=message):
        stepwell.Pool("stepwell/Pong-v5", 1, env_kwargs=kwargs, backend="inline")


def test_a_wrapper_may_keep_the_observations():
    env = FrameStackObservation(AtariEnv("pong", Options()), 3)
    seen = [env.reset(seed=0)[0][-1]]
    for _ in range(30):
        seen.append((stack := env.step(2)[0])[-1])
    np.testing.assert_array_equal(stack, seen[-3:])
    assert not np.array_equal(stack[0], stack[-1])
