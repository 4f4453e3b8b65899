"""Snapshots of format 1 of the compiled MuJoCo and Atari envs open in every release.

The files are never written again. Each name ends with the sum of the observation ten steps on.
"""

import zlib
from pathlib import Path

import numpy as np
import pytest

from tests.snapshots.futures import inline

FILES = sorted(Path(__file__).with_name("format_1").iterdir())


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_it_has_the_future_that_it_had(file):
    task, total = file.stem.split("_")
    with inline(f"stepwell/{task}") as pool:
        pool.restore(zlib.decompress(file.read_bytes()))
        actions = np.ones((1, *pool.action_space.shape), pool.action_space.dtype)
        batches = [pool.step(actions) for _ in range(10)]
    assert batches[-1].obs.sum() == pytest.approx(float(total), rel=1e-6)
