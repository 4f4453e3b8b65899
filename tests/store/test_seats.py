"""Stores of a multi-agent pool's seats."""

import json
import os
from functools import partial

import pytest

import stepwell
from stepwell import MultiAgentPool, UsageError
from tests.agents.games import TWO_ROLES, Comings, in_threads
from tests.support.stores import assert_same, contents


def collect_on_seats(folder, roles=TWO_ROLES, **options):
    """Each role's store, or the error that it met."""

    def run(seat, role):
        with seat:
            try:
                return stepwell.collect(seat, episodes=6, store=folder / role, **options)
            except stepwell.Error as error:
                return error

    with MultiAgentPool(partial(Comings, None), 2, roles=roles, backend="inline") as pool:
        return in_threads(*(partial(run, pool.seat(role), role) for role in roles))


def forget(folder, index):
    [path] = (folder / "episodes").glob(f"{index:08}*")
    path.unlink()


def test_two_seats_resume_together(tmp_path):
    collect_on_seats(tmp_path)
    unbroken = contents(tmp_path)
    for role in TWO_ROLES:
        for index in (1, 4, 5):
            forget(tmp_path / role, index)
    collect_on_seats(tmp_path, resume=True)
    assert contents(tmp_path) == unbroken
    manifest = json.loads((tmp_path / "others" / "store.json").read_text())
    assert (manifest["agents"], manifest["envs"][0]["class"]) == (["b", "c"], "Comings")


def test_seats_that_lack_different_episodes_store_no_wrong_one(tmp_path):
    collect_on_seats(tmp_path)
    forget(tmp_path / "stayer", 4)
    forget(tmp_path / "others", 2)
    _, refusal = collect_on_seats(tmp_path, resume=True)
    assert "must lack the same episodes" in str(refusal)
    assert 2 not in [episode.index for episode in stepwell.EpisodeStore(tmp_path / "others")]


def test_an_episode_without_the_seats_agents_counts_as_played(tmp_path):
    _, store = collect_on_seats(tmp_path, {"early": ["a", "b"], "late": ["c"]}, seed=0)
    assert 0 < len(store) < 6
    assert len(os.listdir(tmp_path / "late" / "episodes")) == 6


def test_another_seat_is_refused(tmp_path):
    collect_on_seats(tmp_path)
    with (
        MultiAgentPool(partial(Comings, None), 2, roles=TWO_ROLES, backend="inline") as pool,
        pytest.raises(UsageError, match=r"agents was \['b', 'c'\] and is now \['a'\]"),
    ):
        stepwell.collect(pool.seat("stayer"), episodes=6, store=tmp_path / "others", resume=True)


def test_a_seat_whose_worker_died_resumes(tmp_path):
    with MultiAgentPool(Comings, 1) as pool:
        seat = pool.seat("a")
        stepwell.collect(seat, episodes=1, seed=0, store=tmp_path)
        with pytest.raises(stepwell.WorkerDied):
            seat.call(lambda env: os._exit(1))
        store = stepwell.collect(seat, episodes=2, store=tmp_path, resume=True)
        assert_same(store, stepwell.collect(seat, episodes=2, seed=0))
