"""Collector threads: the block on plain Kaggle, and the ways round it."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import stepwell
from tests.support.processes import ROOT

pytestmark = [pytest.mark.parametrize("game", ["halite", "football"]), pytest.mark.timeout(300)]


def run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_plain_threads_block_on_a_closed_stdout(game):
    output = run("-m", "benchmarks.collector_block", game)
    assert f"{game}: blocked in round" in output
    assert "I/O operation on closed file" in output
    assert "sys.stdout is a closed StringIO" in output


@pytest.mark.parametrize("example", ["collector_threads", "collect_kaggle"])
def test_the_example_finishes_its_rounds(example, game, tmp_path):
    output = run(f"examples/{example}.py", game, "--rounds=2", "--steps=8", "--out", tmp_path)
    assert "round 0: 4 episodes" in output
    assert "round 1: 4 episodes" in output
    replays = [json.loads(path.read_text()) for path in tmp_path.iterdir()]
    assert [replay["name"] for replay in replays] == [game] * 8
    assert all(replay["statuses"][0] == "DONE" for replay in replays)


def test_each_thread_collects_on_a_view_of_its_own(game):
    def play(envs, seed):
        episodes = stepwell.collect(envs, episodes=2, seed=seed, max_episode_steps=6)
        return [(list(episode.obs), list(episode.actions)) for episode in episodes]

    with stepwell.Pool(f"kaggle/{game}", 3, workers=2) as pool, ThreadPoolExecutor(3) as threads:
        together = list(threads.map(play, [pool.view([i]) for i in range(3)], range(3)))
        assert together == [play(pool, seed) for seed in range(3)]
