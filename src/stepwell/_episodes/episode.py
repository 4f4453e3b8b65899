"""One whole episode."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, repr=False)
class Episode:
    """An episode of T steps; `len(episode)` is T. Time is the first axis of every array.

    Attributes:
        index: Its number, from 0.
        seed: What the env was reset with, or None for an env that takes no seeds.
        obs: T + 1 observations, nested as Gymnasium batches them.
        infos: T + 1 dicts, to go with `obs`.
        actions: T actions, nested likewise.
        rewards: T rewards.
        extras: By name, T rows of what the policy returned in its `Decision`.
        terminated: The last step reached a terminal state.
        truncated: The last step ended the episode in some other way.
        agent: Whose episode it is, when it was played on a seat.
    """

    index: int
    seed: int | None
    obs: Any
    infos: Sequence[dict[str, Any]]
    actions: Any
    rewards: NDArray[np.float64]
    extras: Mapping[str, NDArray[Any]]
    terminated: bool
    truncated: bool
    agent: Hashable | None = None

    @property
    def total_reward(self) -> float:
        return float(self.rewards.sum())

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        agent = "" if self.agent is None else f"agent={self.agent!r}, "
        return (
            f"Episode(index={self.index}, {agent}seed={self.seed}, length={len(self)}, "
            f"total_reward={self.total_reward:g}, terminated={self.terminated}, "
            f"truncated={self.truncated})"
        )
