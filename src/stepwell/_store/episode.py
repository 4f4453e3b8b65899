"""One whole episode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell._values.hints import NoneIfUnasked, Reward

_ALONE = -1  # As a `group`: the episode is a group of its own.


@dataclass(frozen=True)
class Decision:
    """A policy's actions, with arrays to record beside them, such as values or log-probabilities.

    A policy returns one in place of the bare actions. `Episode` and `Rollout` then have `extras`.

    Attributes:
        actions: One per row of the batch.
        extras: By name, an array, list or CPU tensor with one entry per row, or dicts and tuples
            of those. Each call must give the same names and dtypes. Rows may differ in length.
    """

    actions: Any
    extras: Mapping[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Episode:
    """An episode of T steps; `len(episode)` is T. Time is the first axis of every array.

    Attributes:
        index: Its number in the run, from 0. The agents of one episode share it.
        seed: What the env was reset with, or None for an env that takes no seeds.
        obs: T + 1 observations, nested as Gymnasium batches them. None if the reset failed.
        infos: T + 1 dicts, to go with `obs`.
        actions: T actions, nested as Gymnasium batches them.
        rewards: T rewards.
        extras: By name, T rows of what the policy returned in its `Decision`.
        terminated: The last step reached a terminal state.
        truncated: The last step ended the episode in some other way.
        agent: Whose episode it is, if it was played on a seat. Else None.
        group: The number of its group, whose episodes share a seed and a task.
        task: The `options` of its reset, or None.
        error: What ended it early under `on_failure="record"`, or None.
        failed_decision: The one action and the extras of the step that failed, or None.
    """

    index: int
    seed: int | None
    obs: Any
    infos: Sequence[dict[str, Any]]
    actions: Any
    rewards: NDArray[np.float64]
    extras: Mapping[str, Any]
    terminated: bool
    truncated: bool
    agent: Any = None
    group: int = _ALONE
    task: Mapping[str, Any] | NoneIfUnasked = None
    error: str | None = None
    failed_decision: Decision | None = None

    def __post_init__(self) -> None:
        if self.group == _ALONE:
            object.__setattr__(self, "group", self.index)

    @property
    def total_reward(self) -> Reward:
        """The sum of `rewards`: a float, or an array with one for each objective."""
        return plain(self.rewards.sum(0))

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        agent = "" if self.agent is None else f"agent={self.agent!r}, "
        error = "" if self.error is None else f", error={self.error!r:.80}"
        return (
            f"Episode(index={self.index}, {agent}seed={self.seed}, length={len(self)}, "
            f"total_reward={spell(self.total_reward)}, terminated={self.terminated}, "
            f"truncated={self.truncated}{error})"
        )


@dataclass(frozen=True, eq=False, repr=False)
class EpisodeWithoutMoves(Episode):
    """An agent's episode that ended before its first move. It has no step to hold its reward."""

    earned: Any = 0.0

    @property
    def total_reward(self) -> Reward:
        return plain(self.earned)


def plain(reward: Any) -> Reward:
    """Return a Python float, unless there are several objectives."""
    return reward if np.ndim(reward) else float(reward)


def spell(reward: Any) -> str:
    return f"[{', '.join(map(spell, reward))}]" if np.ndim(reward) else f"{reward:g}"
