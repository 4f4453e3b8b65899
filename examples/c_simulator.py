"""A simulator in C as a kernel. When it crashes, only its worker's episodes are lost.

Needs stepwell[fast] and a C compiler.
"""

import ctypes
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from gymnasium.spaces import Box

import stepwell
from stepwell import kernels

folder = TemporaryDirectory(ignore_cleanup_errors=True)  # Windows cannot delete a loaded library.
source, built = Path(__file__).with_suffix(".c"), f"{folder.name}/tank.so"
subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", built, "-lm"], check=True)

library = ctypes.CDLL(built)
library.tank_size.restype = ctypes.c_size_t
library.tank_fill.argtypes = library.tank_step.argtypes = [ctypes.c_void_p, ctypes.c_double]
library.tank_fill.restype, library.tank_step.restype = None, ctypes.c_double


def reset(state, obs, params, rng):
    level = rng.uniform(0.5, 1.5)
    library.tank_fill(state.tank.ctypes.data, level)
    obs[0] = level


def step(state, action, obs, params, rng):
    obs[0] = library.tank_step(state.tank.ctypes.data, np.float64(action[0]))
    return -abs(obs[0] - params.target), False


tank = kernels.Env(
    reset,
    step,
    state={"tank": np.zeros(library.tank_size(), np.uint8)},
    observation_space=Box(0, np.inf, (1,), np.float64),
    action_space=Box(-1, 1, (1,)),
    params={"target": 1.0},
    max_episode_steps=200,
)


def pump(batch):
    return np.clip(0.5 + 3 * (1 - batch.obs), 0, 1)


with folder, stepwell.Pool(tank, 4, backend="process", workers=2, on_error="restart") as pool:
    batch = pool.reset(seed=0)
    while not batch.interrupted.any():
        actions = pump(batch)
        actions[0] = -1  # Tank 0 is pumped dry.
        batch = pool.step(actions)
    print("interrupted:", batch.ids[batch.interrupted].tolist())

    for _ in range(100):
        batch = pool.step(pump(batch))
    print("levels:", batch.obs[:, 0].round(2).tolist())
