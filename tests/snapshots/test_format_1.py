"""Snapshots of format 1 open in every release, and the docs say all about their bytes.

The files of `format_1/` are never written again. Each holds a snapshot, and beside it are the
rewards of the steps that followed.
"""

import io
import json
import math
import pickle
import pkgutil
import re
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

from stepwell import UsageError
from stepwell._values.pickling import Sealed, dump_by_value
from stepwell._values.stored_names import PLACES, from_stored, to_stored
from tests.agents.games import Nim
from tests.snapshots import envs
from tests.snapshots.futures import inline, world_of
from tests.support.envs import Walk
from tests.support.kernels import DRIFT
from tests.support.processes import ROOT

FOLDER = Path(__file__).with_name("format_1")
FUTURES = json.loads((FOLDER / "futures.json").read_text())
CASES = {
    "env": (Walk, {}, [1]),
    "old_gym": (envs.OldStyle, {}, [0]),
    "kernel": (DRIFT, {"env_kwargs": {"compiled": False}}, [1]),
    "recipe": (envs.WithFile, {"journal": True}, [1]),
    "recipe_with_calls": (envs.WithFile, {"journal": True}, [1]),
    "world": (world_of(Nim), {}, ([[0, 0]],)),
}


def future(pool, action):
    batches = [pool.step(action) for _ in range(8)]
    leaves = (each.obs.values() if isinstance(each.obs, dict) else [each.obs] for each in batches)
    seen = [float(np.sum(*each)) for each in leaves]
    return [seen, [float(each.episode_returns[0]) for each in batches]]


@pytest.mark.parametrize("case", CASES)
def test_it_has_the_future_that_it_had(case):
    env, options, action = CASES[case]
    with inline(env, **options) as pool:
        pool.restore((FOLDER / f"{case}.bin").read_bytes())
        assert future(pool, action) == FUTURES[case]


def test_a_recipe_with_a_lambda_is_played_by_the_python_that_wrote_it():
    saved = (FOLDER / "recipe_with_lambda.bin").read_bytes()
    with inline(envs.WithFile, journal=True) as pool:
        if sys.version_info[:2] == (3, 11):
            pool.restore(saved)
            assert future(pool, [1]) == FUTURES["recipe_with_lambda"]
        else:
            with pytest.raises(UsageError, match=r"only Python 3\.11"):
                pool.restore(saved)


def test_no_stored_name_is_dropped():
    assert PLACES.keys() >= {
        *("code", "fill class", "fill function", "fill object", "mujoco", "object space"),
        *("kaggle football agent", "kaggle overhear", "kaggle record", "kaggle referee"),
        *("kaggle rps agent", "surface", "_pool.envs:_call_by_name"),
        *(f"_pool.calls:{name}" for name in ("call_function", "call_method", "set_attribute")),
        *(f"_transport.pickling:_{name}" for name in ("fill_class", "fill_function", "make_code")),
        *("compat._sb3_calls:run_method", "compat._sb3_calls:set_on_outermost"),
        "_sources.kaggle_env:_random_actions",
        *("adopt fields", "fill", "fill objects", "look into", "set state"),
    }


@pytest.mark.parametrize("name", PLACES)
def test_a_stored_name_leads_to_code_that_is_defined_there(name):
    code = pkgutil.resolve_name(f"stepwell.{PLACES[name]}")
    assert f"{code.__module__}:{code.__qualname__}" == f"stepwell.{PLACES[name]}"


def test_stored_pickles_have_stored_names_and_load_again():
    text = "stepwell._values.pickling"  # Which is also a module's name, and stays as it is.
    pickles = dump_by_value([text, lambda: 5, Sealed]) + dump_by_value(Sealed)
    stored = to_stored(pickles)
    assert b"stepwell._transport.pickling\n_make_code" in stored
    file = io.BytesIO(from_stored(stored))
    found, function, kind = pickle.load(file)
    assert (found, function(), kind, pickle.load(file)) == (text, 5, Sealed, Sealed)
    with pytest.raises(UsageError, match="stepwell's own to_stored"):
        to_stored(pickle.dumps(to_stored))


def read_parts(blob):
    (length,) = struct.unpack_from("<I", blob)
    header, start = json.loads(blob[4 : 4 + length]), 4 + length
    parts = header["values"]
    for name, dtype, shape in header["blobs"]:
        size = math.prod(shape) * (1 if dtype == "bytes" else np.dtype(dtype).itemsize)
        parts[name], start = blob[start : start + size], start + size
    assert start == len(blob)
    return parts


@pytest.mark.parametrize("case", CASES)
def test_a_new_snapshot_is_as_the_docs_say(case):
    env, options, action = CASES[case]
    with inline(env, **options) as pool:
        pool.reset()
        pool.step(action)
        (blob,) = pool.snapshot()
    assert struct.unpack_from("<17sIH", blob) == (b"stepwell snapshot", zlib.crc32(blob[21:]), 2)
    parts = read_parts(blob[23:])
    names = {*parts, *(read_parts(parts["state"]) if "state" in parts else ())}
    documented = set(re.findall("`(.*?)`", (ROOT / "docs/snapshots.md").read_text("utf-8")))
    assert {re.sub(r"^requests\..*", "requests.*", name) for name in names} <= documented
