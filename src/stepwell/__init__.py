"""Run many reinforcement-learning environments at once: fast, and without hangs."""

from stepwell._batch import Batch
from stepwell._errors import (
    Closed,
    EnvError,
    EnvTimeout,
    Error,
    SeatError,
    StallWarning,
    UsageError,
    WorkerDied,
)
from stepwell._pool.envs import Envs
from stepwell._pool.pool import Pool
from stepwell._transport.spaces import ObjectSpace

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Closed",
    "EnvError",
    "EnvTimeout",
    "Envs",
    "Error",
    "ObjectSpace",
    "Pool",
    "SeatError",
    "StallWarning",
    "UsageError",
    "WorkerDied",
]
