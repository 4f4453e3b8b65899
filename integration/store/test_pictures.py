"""`stepwell show --plot` and `--video`."""

import dataclasses
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium
import matplotlib.figure
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image, ImageSequence

import stepwell
from tests.support.envs import Counter, Walk
from tests.support.stores import Scripted, command, play, store_as_agents

CANARY = """
open("imported", "w").close()
import gymnasium

def make(render_mode=None):
    return gymnasium.wrappers.TransformReward(
        gymnasium.make("CartPole-v1", render_mode=render_mode), lambda reward: -reward
    )
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    yield
    sys.modules.pop("canary", None)


@pytest.fixture
def film(capsys):
    return partial(command, capsys, "show", "store", "--episode", 1, "--video", "out/a b.gif")


@pytest.fixture
def plot(capsys, monkeypatch):
    """Returns the figure that was saved."""
    figures, save = [], matplotlib.figure.Figure.savefig

    def spy(self, *args, **kwargs):
        figures.append(self)
        save(self, *args, **kwargs)

    def plot(name="plot.png", *more):
        assert command(capsys, "show", "store", "--plot", name, *more)[::2] == (0, "")
        return figures[-1]

    monkeypatch.setattr(matplotlib.figure.Figure, "savefig", spy)
    return plot


def frames():
    with Image.open("out/a b.gif") as gif:
        return np.stack([frame.convert("RGB") for frame in ImageSequence.Iterator(gif)])


def test_the_plot_has_every_return_and_length(plot):
    store = play("store", "CartPole-v1", 70, seed=0, pool={"wrappers": [doubled]})
    returns, return_bars, lengths, _ = plot().axes
    assert returns.collections[0].get_offsets().tolist() == [[e.index, 2 * len(e)] for e in store]
    assert lengths.collections[0].get_offsets().tolist() == [[e.index, len(e)] for e in store]
    assert sum(bar.get_width() for bar in return_bars.patches) == 70
    assert np.asarray(Image.open("plot.png")).std() > 10
    assert len(plot("plot.PDF", "--episode", 3).axes[0].collections[0].get_offsets()) == 70
    assert Path("plot.PDF").read_bytes().startswith(b"%PDF")


def doubled(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "returns", [[0.5], [3, 3], [np.nan], [np.inf, 1.5, -np.inf], [1e299, -1e299], [1e15, 1e15 + 1]]
)
def test_odd_returns_and_names_are_drawn(plot, returns):
    [episode] = play(None, partial(Counter, 1), 1)
    played = [dataclasses.replace(episode, rewards=np.array([value], float)) for value in returns]
    store_as_agents(Path("store"), [[("$\\frac{$", each), ("_b", each)] for each in played])
    figure = plot()
    assert [text.get_text() for text in figure.legends[0].texts] == ["$\\frac{$", "_b"]
    assert len(figure.axes[0].collections[0].get_offsets()) == np.isfinite(returns).sum()


def scene(t):
    """Black and white, wider than high, and different at each step."""
    image = np.zeros((32, 40), np.uint8)
    image[:8, : 4 * (t + 1)] = 255
    return image


@pytest.mark.parametrize(
    "observe",
    [
        scene,
        lambda t: scene(t)[..., None],
        lambda t: np.stack([scene(t)] * 3, -1),
        lambda t: np.stack([scene(t)] * 3) / 255,
        lambda t: np.stack([scene(0), scene(0), scene(0), scene(t)]),
        lambda t: np.stack([np.stack([scene(step)] * 3, -1) for step in (0, t)]),
        lambda t: scene(t) > 0,
    ],
)
def test_images_in_any_layout_are_filmed(film, observe):
    first = observe(0)
    box = spaces.Box(0, 1 if first.dtype != np.uint8 else 255, first.shape, first.dtype)
    space = spaces.Dict(a=spaces.Box(0, 1, (5, 5)), b=spaces.Tuple([box]))
    play("store", partial(Scripted, space, lambda t: {"a": np.ones((5, 5)), "b": (observe(t),)}))
    code, out, _ = film()
    assert (code, "from obs['b'][0]" in out) == (0, True)
    assert np.array_equal(frames()[:, ::8, ::8, 1], [scene(t) for t in range(4)])


def test_small_images_with_no_space_are_filmed_in_their_colours(film):
    def observe(t):
        return np.full((5, 5, 3), (200, 50 * t, 7), np.uint8)

    play("store", partial(Scripted, stepwell.ObjectSpace(), observe))
    assert film()[0] == 0
    assert frames()[:, 0, 0].tolist() == [[200, 50 * t, 7] for t in range(4)]


@pytest.mark.parametrize(
    ("env", "name", "kwargs"),
    [
        ("Pendulum-v1", "Pendulum-v1", {}),
        ("stepwell/Pendulum-v1", "Pendulum-v1", {}),
        ("FrozenLake-v1", "FrozenLake-v1", {"desc": ["SFF", "FFF", "FFG"]}),
        (lambda: gymnasium.make("Pendulum-v1", g=3.0), "Pendulum-v1", None),
    ],
)
def test_a_replay_ends_on_the_frame_that_gymnasium_renders(film, env, name, kwargs):
    episode = play("store", env, 2, seed=0, max_episode_steps=6, pool={"env_kwargs": kwargs})[1]
    code, out, _ = film()
    assert (code, f"replayed on {name}" in out) == (0, True)
    real = gymnasium.make(
        name, render_mode="rgb_array", **({"g": 3.0} if kwargs is None else kwargs)
    )
    real.reset(seed=episode.seed)
    for action in episode.actions:
        real.step(action)
    last, expected = frames()[-1], real.render()
    scale = len(last) // len(expected)
    assert np.abs(last[::scale, ::scale].astype(int) - expected).mean() < 0.2


@pytest.mark.parametrize("name", ["minigrid:MiniGrid-DoorKey-5x5-v0", "MiniGrid-DoorKey-5x5-v0"])
def test_minigrid_is_rendered_and_not_filmed_as_its_symbols(name):
    real = gymnasium.make("minigrid:MiniGrid-DoorKey-5x5-v0", render_mode="rgb_array")
    [episode] = play("store", name, 1, seed=0, max_episode_steps=5)
    arguments = "show", "store", "--episode", "0", "--video", "out/a b.gif"
    subprocess.run([sys.executable, "-m", "stepwell", *arguments], check=True)  # With no minigrid.
    real.reset(seed=episode.seed)
    for action in episode.actions:
        real.step(action)
    assert np.abs(frames()[-1][::2, ::2].astype(int) - real.render()).mean() < 0.2


def test_symbols_that_cannot_be_replayed_are_not_filmed(film):
    grid = spaces.Box(0, 255, (7, 7, 3), np.uint8)
    play("store", partial(Scripted, grid, lambda t: np.full((7, 7, 3), t + 1, np.uint8)))
    code, _, error = film()
    assert (code, "--env" in error) == (2, True)


def test_a_replay_is_reset_with_its_task(film):
    play("store", "Pendulum-v1", 2, tasks=[{"x_init": 0.1}], max_episode_steps=3)
    assert film()[0] == 0


def test_each_objective_is_drawn(plot):
    [episode] = play(None, partial(Counter, 1), 1)
    played = [dataclasses.replace(episode, rewards=np.array([[k, -2.0 * k]])) for k in range(3)]
    store_as_agents(Path("store"), [[(None, each)] for each in played])
    first, _, second, *_ = plot().axes
    assert first.collections[0].get_offsets()[:, 1].tolist() == [0, 1, 2]
    assert second.collections[0].get_offsets()[:, 1].tolist() == [0, -2, -4]


def test_a_replay_that_differs_is_refused_until_the_env_is_named(film):
    Path("canary.py").write_text(CANARY)
    play("store", __import__("canary").make, 2)
    code, _, error = film()
    assert (code, "differs at step 1, in its reward" in error) == (2, True)
    assert not Path("out").exists()
    assert film("--env", "canary:make")[0] == 0


@pytest.mark.parametrize(
    ("entry", "words", "consent"),
    [
        ({"id": "canary:CartPole-v1"}, "--env", ["--env", "CartPole-v1"]),
        ({"id": "canary:make"}, "--env", ["--env", "CartPole-v1"]),
        ({"kwargs": {"agents": [{"path": "canary.py"}]}}, "--kwargs", ["--kwargs", "{}"]),
    ],
)
def test_a_store_cannot_choose_code_to_run(film, capsys, entry, words, consent):
    Path("canary.py").write_text(CANARY)
    play("store", "CartPole-v1", 2)
    manifest = json.loads(Path("store/store.json").read_text())
    manifest["envs"][0] |= entry
    Path("store/store.json").write_text(json.dumps(manifest))
    assert command(capsys, "show", "store", "--plot", "a.png")[0] == 0
    code, _, error = film()
    assert (code, words in error) == (2, True)
    assert film(*consent)[0] == 0
    assert not Path("imported").exists()


def test_an_agent_is_chosen_by_name(film):
    screen = spaces.Box(0, 255, (32, 40), np.uint8)
    [seeing], [blind] = play(None, partial(Scripted, screen, scene), 1), play(None, Walk, 1)
    store_as_agents(Path("store"), [[], [("blind", blind), (7, seeing)]])
    assert "the other agents' actions" in film()[2]
    assert "It has the agents blind, 7" in film("--agent", "x")[2]
    assert film("--agent", 7)[0] == 0
    assert len(frames()) == 4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--plot a.xyz", "ends in .png"),
        ("--plot store/store.json/a.png", "cannot write"),
        ("--episode 0 --video a.mp4", "must end in .gif"),
        ("--episode 0 --video a.gif", "its env has no id"),
        ("--episode 0 --video a.gif --env tests.support.envs:Walk", "does not render"),
        ("--episode 0 --video a.gif --env Pendulum-v1", "differs at step"),
    ],
)
def test_what_cannot_be_drawn_gets_one_line(capsys, arguments, words):
    play("store")
    code, _, error = command(capsys, "show", "store", *arguments.split())
    assert (code, error.count("\n"), words in error) == (2, 1, True), error
