"""A worker's own envs as worlds, for the player that `collect(in_workers=True)` runs there."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stepwell._batch import Batch
from stepwell._episodes.local_envs import LocalEnvs, LocalOutline
from stepwell._episodes.plan import Start
from stepwell._episodes.worlds import Setback, Worlds, options_of
from stepwell._errors import EnvError
from stepwell._pool.faults import Fault
from stepwell._values.spaces import Array


class LocalWorlds(Worlds):
    def __init__(self, envs: LocalEnvs, outline: LocalOutline) -> None:
        super().__init__(outline)
        self.envs = envs
        self.faults: dict[int, Fault] = {}  # Each world's latest fault.

    def send(self, actions: Any, ids: Array, starts: Mapping[int, Start]) -> None:
        if len(ids):
            self.envs.send(actions, ids)
        if starts:
            worlds = sorted(starts)
            seeds = [starts[world].seed for world in worlds] if self.takes_seeds else None
            options = [options_of(starts[world]) for world in worlds]
            self.envs.async_reset(np.array(worlds), seeds, options)

    def play_on(self, ids: Array) -> None:
        self.envs.async_reset(ids)

    def receive(self, least: int | None) -> Batch:
        if failed := self.envs.failed:
            self.faults, self.envs.failed = self.faults | failed, {}
            raise EnvError("", sorted(failed))
        return self.envs.recv()

    def setback(self, world: int, error: EnvError | None) -> Setback:
        return Setback.of(self.faults[world], True, None)
