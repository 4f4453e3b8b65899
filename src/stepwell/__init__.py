"""Run many reinforcement-learning environments at once: fast, and without hangs."""

import importlib
from typing import TYPE_CHECKING

from stepwell import kernels
from stepwell._batch import Batch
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
from stepwell._values.spaces import ObjectSpace

# Every worker imports this package before it can build an env, and needs none of these.
_LOADED_AT_FIRST_USE = {
    "Decision": "_store.episode",
    "Envs": "_envs.base",
    "Episode": "_store.episode",
    "EpisodeStore": "_store.reader",
    "Evaluation": "_episodes.evaluation",
    "MultiAgentPool": "_agents.pool",
    "Pool": "_envs.pool",
    "Rollout": "_episodes.rollouts",
    "acollect": "_episodes.acollect",
    "astream": "_episodes.acollect",
    "collect": "_episodes.collect",
    "evaluate": "_episodes.evaluate",
    "isolate": "_parallel.isolation",
    "parallel_map": "_parallel.mapping",
    "rollouts": "_episodes.rollouts",
}

if TYPE_CHECKING:
    from stepwell._agents.pool import MultiAgentPool
    from stepwell._envs.base import Envs
    from stepwell._envs.pool import Pool
    from stepwell._episodes.acollect import acollect, astream
    from stepwell._episodes.collect import collect
    from stepwell._episodes.evaluate import evaluate
    from stepwell._episodes.evaluation import Evaluation
    from stepwell._episodes.rollouts import Rollout, rollouts
    from stepwell._parallel.isolation import isolate
    from stepwell._parallel.mapping import parallel_map
    from stepwell._store.episode import Decision, Episode
    from stepwell._store.reader import EpisodeStore
else:

    def __getattr__(name: str) -> object:
        if name not in _LOADED_AT_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_LOADED_AT_FIRST_USE[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


__version__ = "0.2.0"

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
    "acollect",
    "astream",
    "collect",
    "evaluate",
    "isolate",
    "kernels",
    "parallel_map",
    "rollouts",
]
