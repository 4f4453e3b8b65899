"""`in_workers=True` on a real game, whose values are pickled and whose random agent is its own."""

from functools import partial

from stepwell import Pool, collect


def test_the_games_are_the_callers():
    with Pool("kaggle/connectx", 2, workers=1) as pool:
        play = partial(collect, pool, episodes=3, seed=0)
        there, here = play(in_workers=True), play()
    assert [(list(e.actions), e.total_reward) for e in there] == [
        (list(e.actions), e.total_reward) for e in here
    ]
