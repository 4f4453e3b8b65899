"""Snapshots and `on_error="replay"` where the board is on another node."""

from functools import partial

import pytest

import stepwell
from tests.journal.envs import BehindHandle, Drift, marks, play, rows
from tests.support.envs import kill_own_process


def test_a_death_and_a_restore_on_ray(tmp_path):
    def program(pool):
        seen = [rows(pool.reset()), play(pool, 10)]
        saved = pool.snapshot()
        return [*seen, play(pool, 3), rows(pool.restore(saved)), play(pool, 6)]

    dying = partial(Drift, kill_own_process, 7, marks(tmp_path, 1))
    options = {"backend": "ray", "workers": 1, "on_error": "replay", "stall_after": None}
    with stepwell.Pool([Drift, dying, BehindHandle], seed=0, **options) as pool:
        with pytest.warns(match="Replaying"):
            seen = program(pool)
        assert pool.stats().restarts.tolist() == [1, 1, 1]
    with stepwell.Pool(
        [Drift, Drift, BehindHandle], seed=0, backend="inline", journal=True
    ) as pool:
        assert seen == program(pool)
