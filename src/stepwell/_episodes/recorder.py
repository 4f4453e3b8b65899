"""Keeps all that happens in each episode, in memory that nobody else can change."""

from collections import defaultdict
from typing import Any

import numpy as np

from stepwell._batch import Batch, columns_of, infos_of
from stepwell._envs.internals import Outline
from stepwell._episodes.player import UNSEEN, Ending, Recorder
from stepwell._episodes.policy import AnswerColumns
from stepwell._episodes.tape import Tape
from stepwell._episodes.worlds import Part
from stepwell._store.episode import Episode, EpisodeWithoutMoves
from stepwell._values.copies import own_copy, with_own_objects
from stepwell._values.infos import Info
from stepwell._values.spaces import Array, Layout


class EpisodeRecorder(Recorder[Episode]):
    keeps_extras = True

    def __init__(self, envs: Outline) -> None:
        self._layout = Layout(envs.observation_space)
        self._answers = AnswerColumns(envs)
        self._seen, self._done = Tape(envs.num_envs), Tape(envs.num_envs)
        self._infos: defaultdict[int, dict[int, Info]] = defaultdict(dict)  # By env and step.
        self._reward_shape = envs.origin.reward_shape

    def observe(self, batch: Batch, steps: Array) -> Array:
        columns, infos = columns_of(batch), infos_of(batch)
        if self._layout.has_pickled:
            columns = with_own_objects(columns)
        self._seen.write(batch.ids, steps, [batch.rewards, *columns])
        if not infos.all_empty:
            for env, step, info in zip(
                batch.ids.tolist(), steps.tolist(), infos.copy(), strict=True
            ):
                self._infos[env][step] = info
        return batch.done

    def note_answer(self, ids: Array, steps: Array, answer: Any) -> None:
        self._done.write(ids, steps, self._answers.split_accepted(answer, ids))

    def finish(self, ending: Ending, part: Part) -> Episode:
        env, length, terminated, truncated, interrupted, agent, earned = part
        start, setback = ending.start, ending.setback
        seen, failed = self._seen.cut(env, length + 1), None
        if setback and interrupted and length != UNSEEN:
            done = self._done.cut(env, length + 1)
            failed = self._answers.one_decision(done, length)
            done = [column[:length] for column in done]
        else:
            done = self._done.cut(env, max(length, 0))
        if length == UNSEEN:
            rewards, obs = np.zeros((0, *self._reward_shape)), None
        else:
            rewards, obs = seen[0][1:], self._layout.batch(seen[1:])
        actions, extras = self._answers.unzip(done) if length > 0 else self._answers.nothing()
        infos: list[Info] = [{} for _ in range(length + 1)]
        for step, info in self._infos.pop(env, {}).items():
            if step <= length:
                infos[step] = info
        task = start.task if agent is None else own_copy(start.task)  # Agents share a start.
        fields: dict[str, Any] = {
            "index": start.number, "seed": ending.seed, "obs": obs, "infos": infos,
            "actions": self._answers.layout.batch(actions), "rewards": rewards, "extras": extras,
            "terminated": terminated, "truncated": truncated, "agent": agent, "group": start.group,
            "task": task, "error": setback and setback.text, "failed_decision": failed,
        }  # fmt: skip
        if length == 0 and earned is None and seen[0].any():
            earned = seen[0][0]
        if earned is not None:
            return EpisodeWithoutMoves(**fields, earned=earned)
        # A frozen class's constructor makes a call for each field, which short episodes would feel.
        episode = object.__new__(Episode)
        object.__setattr__(episode, "__dict__", fields)
        return episode
