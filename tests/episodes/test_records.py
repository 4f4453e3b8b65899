"""A record is what happened, whoever changes what afterwards, and however often it was tried."""

import asyncio
import os

import gymnasium
import numpy as np
import pytest

from stepwell import Decision, EpisodeStore, Pool, acollect, collect, evaluate
from tests.episodes.tasks import Errand, assert_same, steady

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(failed in|could not be played again):RuntimeWarning"
)


class Chat:
    """Changes all that it is given, and returns the same list and dict at every step."""

    def reset(self, *, seed=None, options=None):
        options["hints"].clear()
        self.messages, self.info = [{"text": "hello"}], {"secret": [0]}
        return self.messages, self.info

    def step(self, action):
        self.messages.append({"text": action.pop("text")})
        self.info["secret"][0] += 1
        return self.messages, 1.0, len(self.messages) == 3, False, self.info


def meddler(tasks):
    by_env = {0: ({}, {"turn": 0}, tasks)}  # A copy in a worker may change only such a state.

    def policy(batch):
        action, note, tasks = by_env[0]
        note["turn"], action["text"] = len(batch.obs[0]), "hi"
        for messages, info in zip(batch.obs, batch.infos, strict=True):
            assert messages[0] == {"text": "hello"}
            messages[0]["text"] = "edited"
            messages.insert(0, "system")
            info.pop("secret").append("edited")
        batch.rewards[:] = 9
        tasks[0]["hints"].append("late")
        return Decision([action] * len(batch), {"note": [note] * len(batch)})

    return policy


@pytest.mark.parametrize("way", ["inline", "thread", "process", "in_workers", "pad", "acollect"])
def test_no_edit_reaches_a_record(way, tmp_path):
    tasks = [{"hints": ["a"]}]
    policy, options = meddler(tasks), {"tasks": tasks, "group_size": 2, "seed": 0}

    async def awaited(batch):
        return policy(batch)

    backend = way if way in ("inline", "process") else "thread"
    with Pool(Chat, 3, workers=1, backend=backend) as pool:
        if way == "acollect":
            episodes = asyncio.run(acollect(pool, awaited, store=tmp_path, **options))
        else:
            episodes = collect(
                pool, policy, in_workers=way == "in_workers", pad=way == "pad", **options
            )
    assert len(episodes) == 2
    for episode in episodes:
        turns = [{"text": "hello"}, {"text": "hi"}, {"text": "hi"}]
        assert episode.obs == (turns[:1], turns[:2], turns)
        assert episode.infos == [{"secret": [t]} for t in range(3)]
        assert episode.actions == ({"text": "hi"}, {"text": "hi"})
        assert list(episode.extras["note"]) == [{"turn": 1}, {"turn": 2}]
        assert (episode.task, episode.total_reward) == ({"hints": ["a"]}, 2)
    assert episodes[0].task["hints"] is not episodes[1].task["hints"]


def test_the_last_info_of_a_failed_episode_is_the_envs():
    def policy(batch):
        batch.infos[0].clear()
        return [0]

    with Pool(Errand, 1, backend="inline") as pool:
        tasks = [{"length": 5, "fault": "throw", "at": 2}]
        evaluation = evaluate(pool, policy, tasks=tasks, on_failure="record")
    assert evaluation.final_infos == [{"t": 1, "success": False}]


class Brittle(gymnasium.Env):
    """Action 1 breaks it at its last step. A `noisy` one never shows the same twice."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=1, noisy=False, once=None):
        self.length, self.noisy, self.once = length, noisy, once

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        self.t += 1
        if self.t == self.length and action and not (self.once and self.once.exists()):
            self.once and self.once.touch()
            raise ValueError("broken")
        return self._observe(), float(self.t == self.length), self.t == self.length, False, {}

    def _observe(self):
        return np.array(float(int.from_bytes(os.urandom(3)) if self.noisy else self.t))


def in_turns():
    """Acts on its own count, as a policy that samples does: 1, 0, 1, 0..."""
    calls = iter(range(1, 1000))

    def policy(batch):
        numbers = np.array([next(calls) for _ in batch.ids])
        return Decision(numbers % 2, {"call": numbers, "saw": batch.obs})

    return policy


@pytest.mark.parametrize("in_workers", [False, True])
@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("on_error", ["raise", "restart", "replay"])
def test_trying_again_does_not_select_the_episodes_that_go_well(on_error, noisy, in_workers):
    options = {"episodes": 6, "on_failure": "record", "in_workers": in_workers}
    for length, envs in (1, 3), (3, 1):
        kwargs = {"length": length, "noisy": noisy}
        with Pool(Brittle, envs, env_kwargs=kwargs, backend="inline", on_error=on_error) as pool:
            assert evaluate(pool, in_turns(), **options).mean == 0.5
            failed = [each for each in collect(pool, in_turns(), **options) if each.error]
        assert [(len(each), each.failed_decision.actions) for each in failed] == [
            (length - 1, 1)
        ] * 3
        assert all(each.failed_decision.extras["call"] % 2 for each in failed)


@pytest.mark.parametrize(("noisy", "calls"), [(False, [1, 2, 3]), (True, [4, 5, 6])])
def test_after_a_passing_fault_each_action_was_chosen_for_its_observation(noisy, calls, tmp_path):
    kwargs = {"length": 3, "noisy": noisy, "once": tmp_path / "once"}
    with Pool(Brittle, 1, env_kwargs=kwargs, backend="inline", on_error="restart") as pool:
        (episode,) = collect(pool, in_turns(), episodes=1)
    assert (episode.extras["call"].tolist(), episode.total_reward) == (calls, 1)
    assert episode.extras["saw"].tolist() == episode.obs[:-1].tolist()
    assert episode.failed_decision is None


def test_a_store_keeps_the_decision_that_failed(tmp_path):
    with Pool(Brittle, 1, backend="inline") as pool:
        collect(pool, in_turns(), episodes=2, on_failure="record", store=tmp_path)
    decisions = [episode.failed_decision for episode in EpisodeStore(tmp_path)]
    assert decisions == [Decision(1, {"call": 1, "saw": 0.0}), None]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("options", [{}, {"min_batch": 1}, {"in_workers": True}])
def test_a_padded_policy_always_gets_every_env(options, workers):
    def policy(batch):
        assert (batch.ids.tolist(), len(batch.obs), len(batch.infos)) == ([0, 1, 2, 3], 4, 4)
        is_padding = batch.episode_ids == -1
        assert not batch.first[is_padding].any()
        return Decision(np.where(is_padding, 99, steady(batch)), {"episode": batch.episode_ids})

    options = {"episodes": 7, "seed": 0, **options}
    with Pool(Errand, 4, workers=workers, backend="thread") as pool:
        view = pool.view([1, 2, 0, 3])
        padded = collect(view, policy, pad=True, **options)
        plain = collect(pool, lambda b: Decision(steady(b), {"episode": b.episode_ids}), **options)
        returns = evaluate(view, policy, pad=True, **options).returns
    assert_same(padded, plain)
    assert returns.tolist() == [episode.total_reward for episode in plain]


def test_padding_keeps_extras_whose_rows_differ_in_length():
    def policy(batch):
        tokens = [[7] * (1 + index % 3) for index in batch.episode_ids]
        return Decision(steady(batch), {"tokens": tokens})

    with Pool(Errand, 8, backend="inline") as pool:  # Even the first batch is padded.
        episodes = collect(pool, policy, episodes=7, seed=0, pad=True)
    for episode in episodes:
        assert episode.extras["tokens"].tolist() == [[7] * (1 + episode.index % 3)] * len(episode)
