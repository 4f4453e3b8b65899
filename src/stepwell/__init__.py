"""Run many reinforcement-learning environments at once: fast, and without hangs."""

from stepwell import kernels
from stepwell._agents.pool import MultiAgentPool
from stepwell._batch import Batch
from stepwell._episodes.collect import collect
from stepwell._episodes.episode import Episode
from stepwell._episodes.evaluate import evaluate
from stepwell._episodes.evaluation import Evaluation
from stepwell._episodes.policy import Decision
from stepwell._episodes.rollouts import Rollout, rollouts
from stepwell._episodes.store.reader import EpisodeStore
from stepwell._errors import (
    Closed,
    EnvError,
    EnvTimeout,
    Error,
    SeatError,
    StallWarning,
    StoreError,
    UsageError,
    WorkerDied,
)
from stepwell._parallel import parallel_map
from stepwell._pool.envs import Envs
from stepwell._pool.pool import Pool
from stepwell._transport.spaces import ObjectSpace

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Closed",
    "Decision",
    "EnvError",
    "EnvTimeout",
    "Envs",
    "Episode",
    "EpisodeStore",
    "Error",
    "Evaluation",
    "MultiAgentPool",
    "ObjectSpace",
    "Pool",
    "Rollout",
    "SeatError",
    "StallWarning",
    "StoreError",
    "UsageError",
    "WorkerDied",
    "collect",
    "evaluate",
    "kernels",
    "parallel_map",
    "rollouts",
]
