"""`in_workers=True` on engines that step a whole block at once."""

from functools import partial

import pytest

from stepwell import Pool, collect, evaluate
from tests.episodes.tasks import assert_same


@pytest.mark.parametrize("task", ["CartPole-v1", "Hopper-v5"])
def test_the_episodes_are_the_callers(task):
    with Pool(f"stepwell/{task}", 6, workers=2) as pool:
        play = partial(collect, pool.view([0, 2, 3, 4, 5]), episodes=20, seed=0)
        assert_same(play(in_workers=True), play())


def test_whole_games_are_scored():
    lives = {"episodic_life": True, "reward_clip": True}
    with Pool("stepwell/Breakout-v5", 2, env_kwargs=lives) as pool:
        score = partial(evaluate, pool, episodes=2, seed=0)
        there, here = score(in_workers=True), score()
    assert there.lengths.tolist() == here.lengths.tolist()
    assert there.returns.tolist() == here.returns.tolist()


def test_an_env_that_takes_no_seeds():
    with Pool("envpool/CartPole-v1", 4, seed=0) as pool:
        episodes = collect(pool, episodes=9, in_workers=True)
    assert [(each.seed, each.total_reward) for each in episodes] == [
        (None, len(e)) for e in episodes
    ]
