"""What `rollouts` yields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell._values.hints import NoneIfUnasked
from stepwell._values.infos import Info


@dataclass(frozen=True, eq=False, repr=False)
class Rollout:
    """Transitions, as arrays of shape `[steps, num_envs, ...]` that belong to the caller.

    Attributes:
        obs: What the policy acted on, nested as Gymnasium batches it.
        actions: What the policy chose.
        rewards: What each step paid.
        next_obs: The true successor of `obs`, also where the episode ended.
        terminated: The step reached a terminal state.
        truncated: The step ended the episode in some other way.
        first: `obs` begins an episode.
        valid: False only where no transition took place, as when an env was restarted.
        extras: By name, what the policy returned in its `Decision`.
        infos: `infos[t][i]` is that step's own info, to go with `next_obs`. It is built when read.
        episode_returns: The episode's sum of rewards so far, that step included.
        episode_lengths: The episode's number of steps so far, that step included.
        state: Under `MultiAgentPool(state=True)`, the world's state to go with `obs`. Else None.
        next_state: The world's state to go with `next_obs`, or None as for `state`.
        task_ids: The place in `tasks` of the task that `obs` belongs to. None without tasks.
    """

    obs: Any
    actions: Any
    rewards: NDArray[np.float64]
    next_obs: Any
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    first: NDArray[np.bool_]
    valid: NDArray[np.bool_]
    extras: Mapping[str, Any]
    infos: Sequence[Sequence[Info]]
    episode_returns: NDArray[np.float64]
    episode_lengths: NDArray[np.int64]
    state: Any = None
    next_state: Any = None
    task_ids: NDArray[np.int64] | NoneIfUnasked = None

    def __repr__(self) -> str:
        steps, num_envs = self.valid.shape
        return f"Rollout(steps={steps}, num_envs={num_envs}, extras={list(self.extras)})"
