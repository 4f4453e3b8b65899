"""The snapshots that releases took of the real libraries' envs open in every later one.

The files are never written again. Each name ends with the sum of the observation ten steps on.
"""

import shutil
import zlib
from importlib.metadata import version
from pathlib import Path

import gymnasium
import numpy as np
import pygame
import pytest
import torch

from stepwell import kernels
from tests.snapshots.envs import Pushed
from tests.snapshots.futures import inline


class TorchAndPygame(Pushed):
    def __init__(self):
        super().__init__(length=None)
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.world = pygame.Surface((8, 8))
        self.window = self.world.subsurface((2, 2, 4, 4))

    def push(self):
        seen = self.window.get_at((0, 0))[0]
        self.world.set_at((2, 2), self.np_random.integers(255, size=3).tolist())
        self.weight.sum().backward()
        return seen + self.weight.grad.item() + torch.rand(1).item()


def reset_robot(state, obs, params, rng):
    state.model.body_mass[1] = rng.uniform(2, 5)
    obs[:] = state.data.qpos


def step_robot(state, action, obs, params, rng):
    state.data.ctrl[:] = action / (1 + state.steps)
    state.step(4)
    state.steps += 1
    obs[:] = state.data.qpos
    return 0.0, False


ROBOT = kernels.Env(
    reset_robot,
    step_robot,
    mujoco="hopper.xml",
    state={"steps": 0},
    observation_space=gymnasium.spaces.Box(-np.inf, np.inf, (6,), np.float64),
    action_space=gymnasium.spaces.Box(-1, 1, (3,)),
)
FILES = sorted(Path(__file__).parent.glob("format_*/*"))
OWN_FILE = {"xml_file": "./hopper.xml"}
CASES = {
    "Pong-v5": ("stepwell/Pong-v5", {}),
    "Reacher-v5": ("stepwell/Reacher-v5", {}),
    "ant": ("stepwell/Ant-v5", {"frame_skip": 2}),
    "own-file": ("stepwell/Hopper-v5", OWN_FILE),
    "pendulum": ("stepwell/Pendulum-v1", {"g": 3.7}),
    "varied-cheetah": ("stepwell/HalfCheetah-v5", {}),
    "python-hopper": ("Hopper-v5", OWN_FILE),
    "python-pong": ("ALE/Pong-v5", {}),
    "robot": (ROBOT, {"compiled": False}),
    "torch-and-pygame": (TorchAndPygame, {}),
}
# These hold other libraries' own pickles, which those libraries' later releases may not read.
WRITTEN_BY = {
    "python-hopper": {"gymnasium": "1.4.", "mujoco": "4.2."},
    "python-pong": {"gymnasium": "1.4.", "ale-py": "0.12."},
}


def future(pool):
    actions = np.ones((1, *pool.action_space.shape), pool.action_space.dtype)
    return [pool.step(actions) for _ in range(10)][-1].obs.sum()


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_it_has_the_future_that_it_had(file, tmp_path, monkeypatch):
    case, total = file.stem.split("_")
    for library, release in WRITTEN_BY.get(case, {}).items():
        if file.parent.name == "format_1" and not version(library).startswith(release):
            pytest.skip(f"it was written with {library} {release}x")
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(gymnasium.__file__).parent / "envs/mujoco/assets/hopper.xml", tmp_path)
    env, env_kwargs = CASES[case]
    with inline(env, env_kwargs=env_kwargs) as pool:
        pool.restore(zlib.decompress(file.read_bytes()))
        assert future(pool) == pytest.approx(float(total), rel=1e-6)
