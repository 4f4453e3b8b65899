"""Generated envs under generated calls give in a pool what each gives alone."""

import importlib
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest

import stepwell

ENVS = """
import random

import gymnasium
import numpy as np

GAIN, OFFSETS, RULES = 1.0, [0.0], {"length": 3}

DRAWS = {
    "own": lambda env: env.np_random.normal(),
    "random": lambda env: random.random(),
    "gauss": lambda env: random.gauss(),
    "numpy": lambda env: np.random.poisson(9),
    "normal": lambda env: np.random.normal(),
    "seldom": lambda env: np.random.rand() if env.t == 2 else 0.0,
}


class Generated(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, draws, shape, seeds_itself):
        self.draws, self.shape, self.seeds_itself = draws, shape, seeds_itself
        self.buffer, self.history, self.bias, self.t = np.zeros(2), [], 0.0, 0
        if shape == "buffer":
            self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def draw(self):
        return sum(DRAWS[name](self) for name in self.draws)

    def observe(self):
        self.buffer[:] = self.draw() + self.bias, self.t + sum(OFFSETS)
        self.history.append(float(self.buffer[0]))
        obs = self.buffer if self.shape == "buffer" else {"history": self.history}
        return obs, {"buffer": self.buffer}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None and self.seeds_itself:
            np.random.seed(seed + 1)
            random.seed(seed + 2)
        self.t = 0
        self.history.clear()
        return self.observe()

    def step(self, action):
        self.t += 1
        obs, info = self.observe()
        return obs, GAIN * action + self.draw(), self.t >= RULES["length"] + action, False, info


def configure(gain, offset, length):
    global GAIN
    GAIN, RULES["length"] = gain, length
    OFFSETS.append(offset)
"""

# Each env gets a module of its own, and begins with a seeded reset.
ALONE = """
import copy, importlib, pickle, random, sys
import numpy as np
import my_generated

def play(traits, calls):
    env = my_generated.Generated(*traits)
    for kind, value in calls:
        if kind == "reset":
            if value is not None:
                random.seed(value), np.random.seed(value)
            obs, info = env.reset(seed=value)
            yield copy.deepcopy((obs, 0.0, False, info))
        elif kind == "step":
            obs, reward, ended, _, info = env.step(value)
            obs, info = env.reset() if ended else (obs, info)
            yield copy.deepcopy((obs, reward, ended, info))
        elif kind == "draw":
            yield env.draw()
        elif kind == "set":
            env.bias = value

settings, envs = pickle.load(sys.stdin.buffer)
for traits, calls in envs:
    importlib.reload(my_generated).configure(*settings)
    pickle.dump(list(play(traits, calls)), sys.stdout.buffer)
"""

COUNT = 6


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "my_generated.py").write_text(ENVS)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("my_generated")
    del sys.modules["my_generated"]


def play_in_pool(pool, rng):
    """Each env's calls, and what it gave."""
    calls, results = [[] for _ in range(COUNT)], [[] for _ in range(COUNT)]
    for turn in range(60):
        kind = rng.choice(["step"] * 5 + ["reset", "draw", "set", "snapshot"]) if turn else "reset"
        ids = sorted(rng.sample(range(COUNT), rng.randint(1, COUNT) if turn else COUNT))
        values, batch, found = [rng.randrange(3) for _ in ids], None, []
        if kind == "reset":
            values = [None if turn and rng.random() < 0.5 else value for value in values]
            batch = pool.reset(ids, seed=values)
        elif kind == "step":
            batch = pool.step(values, ids)
        elif kind == "draw":
            found = pool.call("draw", ids=ids)
        elif kind == "set":
            pool.set_attr("bias", values, ids=ids)
        else:  # A detour that is taken back leaves no trace.
            snapshots = pool.snapshot(ids)
            pool.step(values, ids)
            pool.restore(snapshots, ids)
        if batch is not None:
            found = zip(batch.obs, batch.rewards, batch.terminated, batch.infos, strict=True)
        for env_id, value in zip(ids, values, strict=True):
            calls[env_id].append((kind, value))
        for env_id, result in zip(ids, found, strict=False):
            results[env_id].append(result)
        random.random(), np.random.normal()  # The caller draws too.
    return calls, results


@pytest.mark.parametrize(
    ("seed", "shape", "backend", "workers"),
    [(0, "buffer", "process", 2), (1, "object", "process", None), (2, "buffer", "inline", 1)],
)
def test_each_env_gives_what_it_would_alone(module, tmp_path, seed, shape, backend, workers):
    rng = random.Random(seed)
    settings = rng.uniform(1, 2), rng.random(), rng.randint(2, 5)
    traits = [(rng.sample(sorted(module.DRAWS), n % 4), shape, n % 3 == 1) for n in range(COUNT)]
    module.configure(*settings)
    factories = [lambda each=each: module.Generated(*each) for each in traits]
    with stepwell.Pool(factories, backend=backend, workers=workers) as pool:
        calls, results = play_in_pool(pool, rng)

    job = pickle.dumps((settings, list(zip(traits, calls, strict=True))))
    with (tmp_path / "alone").open("w+b") as file:
        subprocess.run(
            [sys.executable, "-c", ALONE], input=job, stdout=file, cwd=tmp_path, check=True
        )
        file.seek(0)
        for found in results:
            assert len(found) > 10
            np.testing.assert_equal(found, pickle.load(file))
