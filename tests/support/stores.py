"""Envs, comparisons and shortcuts for the tests of the episode store."""

import dataclasses
import runpy
import struct
import zipfile

import gymnasium
import numpy as np
from gymnasium import spaces

import stepwell
from stepwell._cli import main
from stepwell._episodes.arguments import Wanted
from stepwell._episodes.storing import open_store
from tests.support.envs import Walk
from tests.support.processes import ROOT


class Scripted(gymnasium.Env):
    """Observes `observe(t)` and reports `inform(t)` for three steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, observe=lambda t: t, inform=lambda t: {}):
        self.observation_space = spaces.Discrete(4) if space is None else space
        self.observe, self.inform = observe, inform

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(0), self.inform(0)

    def step(self, action):
        self.t += 1
        return self.observe(self.t), self.t / 2, self.t == 3, False, self.inform(self.t)


def play(folder, env=Walk, episodes=4, *, policy=None, num_envs=2, pool=None, **options):
    num_envs = None if isinstance(env, list) else num_envs
    with stepwell.Pool(env, num_envs, **{"backend": "inline", **(pool or {})}) as envs:
        return stepwell.collect(envs, policy, episodes=episodes, store=folder, **options)


def store_as_agents(folder, units):
    """Store lists of (agent, Episode) as the episodes 0, 1, ... of a seat."""
    pool = stepwell.Pool(Walk, 1, backend="inline")
    with (
        pool,
        open_store(folder, pool, Wanted(len(units), 0, 1, None), None, resume=False) as writer,
    ):
        for index, unit in enumerate(units):
            place = {"index": index, "group": index}
            writer.write(index, [dataclasses.replace(e, agent=a, **place) for a, e in unit])
    return stepwell.EpisodeStore(folder)


def reader_in_the_docs():
    return runpy.run_path(str(ROOT / "examples" / "read_store.py"))["read_episodes"]


def command(capsys, *arguments):
    """The exit code, stdout and stderr of `stepwell ARGUMENTS`."""
    code = main([*map(str, arguments)])
    return code, *capsys.readouterr()


def file_of(folder, index):
    return folder / "episodes" / f"{index:08}.npz"


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def rewrite_member(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {each: archive.read(each) for each in archive.namelist()}
    members[name] = change(members[name])
    with zipfile.ZipFile(path, "w") as archive:
        for each, content in members.items():
            archive.writestr(each, content)


def exactly(value):
    """A form in which `==` also compares types, dtypes, the order of keys and NaN."""
    if isinstance(value, stepwell.Episode | stepwell.Decision):
        return exactly(vars(value))
    if isinstance(value, np.ndarray | np.generic):
        held = [*map(exactly, value.flat)] if value.dtype.kind == "O" else value.tobytes()
        return type(value), value.dtype, value.shape, held
    if isinstance(value, dict):
        return type(value), [(exactly(key), exactly(part)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [*map(exactly, value)]
    if isinstance(value, float):
        return float, "nan" if value != value else struct.pack("d", value)
    return type(value), value


def assert_same(found, expected):
    assert [*map(exactly, found)] == [*map(exactly, expected)]
