"""Kaggle's games in a `MultiAgentPool`, where every player is an agent."""

import json
import re

import numpy as np
import pytest
from gymnasium import spaces

import stepwell
from stepwell import MultiAgentPool, UsageError
from tests.support.processes import ROOT, run_script

SMALL_HALITE = {"episodeSteps": 9, "size": 7}


def make_pool(game, num_envs=1, backend="inline", players=None, configuration=None, **options):
    settings = {"players": players, "configuration": configuration}
    return MultiAgentPool(
        f"kaggle/{game}", num_envs, env_kwargs=settings, backend=backend, **options
    )


def stories(episodes):
    return [(e.agent, list(e.obs), list(e.actions), e.rewards.tolist()) for e in episodes]


@pytest.mark.parametrize(
    ("game", "players", "configuration"),
    [("halite", 4, SMALL_HALITE), ("halite", 2, SMALL_HALITE), ("connectx", 2, {})],
)
def test_it_is_the_game_that_kaggle_runs(game, players, configuration):
    from kaggle_environments import make

    configuration = {**configuration, "randomSeed": 7} if configuration else {}
    with make_pool(game, players=players, configuration=configuration) as pool:
        assert pool.roles == {"0": [str(number) for number in range(players)]}
        episodes = stepwell.collect(pool.seat("0"), episodes=1, seed=0)

    def replaying(episode, seen):
        actions = iter(episode.actions)
        return lambda obs: seen.append(json.dumps(obs, sort_keys=True)) or next(actions)

    seen = [[] for _ in episodes]
    first, *_, last = make(game, configuration).run(list(map(replaying, episodes, seen)))
    for episode, observations, player in zip(episodes, seen, last, strict=True):
        assert [json.dumps(obs, sort_keys=True) for obs in episode.obs[:-1]] == observations
        assert (episode.terminated, episode.total_reward) == (True, player.reward - first[0].reward)
        assert episode.infos[-1]["scores"][int(episode.agent)] == player.reward


@pytest.mark.parametrize(
    ("game", "configuration", "backend"),
    [("halite", SMALL_HALITE, "process"), ("connectx", {}, "inline")],
)
def test_a_seed_gives_the_same_game_wherever_it_runs(game, configuration, backend):
    def play(**options):
        with make_pool(game, configuration=configuration, **options) as pool:
            return stories(stepwell.collect(pool.seat("0"), episodes=3, seed=1))

    expected = play()
    assert play(num_envs=2, backend=backend, workers=1) == expected
    assert len({json.dumps(obs) for agent, obs, *_ in expected if agent == "0"}) == 3


def test_connectx_goes_by_turns_between_two_seats():
    roles = {"red": ["0"], "blue": ["1"]}
    columns = dict.fromkeys(roles, spaces.Discrete(7))
    with make_pool("connectx", roles=roles, action_space=columns) as pool:
        pool.set_fallback("blue", lambda batch: np.full(len(batch), 6))
        red = pool.seat("red")
        assert red.reset().obs[0].mark == 1
        batches = [red.step(np.array([2])) for _ in range(3)]
        assert "| 1 |" in red.render()[0]
        batches.append(red.step(np.array([2])))
    assert [batch.rewards[0] for batch in batches] == [0, 0, 0, 1]
    assert batches[0].obs[0].board[35:] == [0, 0, 1, 0, 0, 0, 2]
    assert batches[-1].step_infos[0]["ranks"] == [1, 2]


def test_a_random_fallback_is_the_games_own_agent():
    with make_pool("connectx", 2, roles={"red": ["0"], "blue": ["1"]}) as pool:
        pool.set_fallback("red", "random")
        result = stepwell.evaluate(pool.seat("blue"), episodes=4, seed=0)
    assert [info["statuses"] for info in result.final_infos] == [["DONE", "DONE"]] * 4


def test_a_player_that_forfeits_ends_alone_and_is_last():
    def policy(batch):
        return [{"x": "FLY"} if (obs.player, obs.step) == (2, 1) else {} for obs in batch.obs]

    with make_pool("halite", configuration=SMALL_HALITE) as pool:
        episodes = stepwell.collect(pool.seat("0"), policy, episodes=1)
    assert [len(episode) for episode in episodes] == [8, 8, 2, 8]
    assert "'FLY' is not one of" in episodes[2].infos[-1]["reason"]
    assert episodes[0].infos[2]["failed_opponents"][0].startswith("player 2: invalid action")
    last = episodes[0].infos[-1]
    assert (last["statuses"][1:3], last["ranks"]) == (["DONE", "INVALID"], [1, 1, 4, 1])


def test_a_factory_may_return_the_game_itself():
    from kaggle_environments import make

    with MultiAgentPool(lambda: make("rps", {"episodeSteps": 3}), 1, backend="inline") as pool:
        assert stepwell.evaluate(pool.seat("0"), episodes=1).lengths.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"env_kwargs": {"players": 3}}, "takes 1 or 2 or 4 players, but players is 3"),
        ({"env_kwargs": {"opponents": "random"}}, "another seat or a fallback"),
        ({"roles": {"all": [0, 1, 2, 3]}}, "the env's are ['0', '1', '2', '3']"),
        ({"backend": "thread"}, "sys.stdout"),
    ],
)
def test_bad_settings_are_refused(options, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        MultiAgentPool("kaggle/halite", 1, **{"backend": "inline", **options})


def test_the_example_ranks_the_agents(tmp_path):
    source = (ROOT / "examples" / "rank_agents.py").read_text()
    result = run_script(tmp_path, source, "--games", 3, "--workers", 1)
    names = [line.split()[0] for line in result.stdout.splitlines()[1:]]
    assert (len(names), names[:1]) == (4, ["lookahead"]), result.stdout + result.stderr
