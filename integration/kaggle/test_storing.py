"""Real episodes in the episode store."""

import pytest

import stepwell


def contents(episode):
    fields = episode.obs, episode.actions, episode.rewards, episode.infos
    return episode.seed, episode.terminated, *map(list, fields)


@pytest.mark.parametrize(("game", "invalid"), [("halite", {"0-1": "FLY"}), ("football", [99])])
def test_stored_and_resumed_episodes_equal_those_in_memory(game, invalid, tmp_path):
    settings = {"configuration": {"episodeSteps": 9}}
    with stepwell.Pool(f"kaggle/{game}", 2, env_kwargs=settings, backend="inline") as pool:
        expected = stepwell.collect(pool, episodes=3, seed=4)
        stepwell.collect(pool, episodes=1, seed=4, store=tmp_path / "random")
        stepwell.collect(pool, episodes=3, store=tmp_path / "random", resume=True)
        (refused,) = stepwell.collect(
            pool, lambda batch: [invalid] * len(batch), episodes=1, store=tmp_path / "invalid"
        )
    stored = stepwell.EpisodeStore(tmp_path / "random")
    assert list(map(contents, stored)) == list(map(contents, expected))
    assert refused.infos[-1]["reason"].startswith("invalid action")
