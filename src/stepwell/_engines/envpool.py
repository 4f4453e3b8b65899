"""A block of EnvPool's own envs.

EnvPool is only ever asked for rows that are then waited for, so it has no way to block.
"""

import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import envpool
import numpy as np

from stepwell._engines.block import InfoColumns, Simulator
from stepwell._engines.options import refuse_unknown
from stepwell._transport.board import Board
from stepwell._transport.messages import Description
from stepwell._transport.spaces import Array

_SEEDS = 2**31
# These count from the worker's first env, so they would mislead. `batch.ids` has the true ones.
_LOCAL_IDS = ("env_id", "players.env_id")


class EnvPoolSimulator(Simulator):
    def __init__(self, task: str, config: Mapping[str, Any], count: int) -> None:
        super().__init__()
        # The pool's workers are what spreads the envs over the cores.
        self._task, self._config = task, {"num_threads": 1, **config, "num_envs": count}

    def describe(self) -> Description:
        spec = envpool.make_spec(self._task, **self._config)
        spaces = spec.gymnasium_observation_space, spec.gymnasium_action_space
        return Description(*spaces, None, {"render_modes": []})

    def open(self, board: Board) -> None:
        super().open(board)
        seeds = [
            (stored - 1) % _SEEDS if stored else secrets.randbelow(_SEEDS)
            for stored in board.seeds.tolist()
        ]
        self._envs = envpool.make_gymnasium(self._task, seed=seeds, **self._config)

    def reset(
        self, rows: Array, seeds: Mapping[int, int], options: dict[str, Any] | None
    ) -> InfoColumns:
        refuse_unknown(options or (), (), "options of an EnvPool env's reset")
        return self._record(rows, *self._envs.reset(rows.astype(np.int32)))

    def step(self, rows: Array, autoreset: bool) -> InfoColumns:
        board = self.board
        actions = board.action_layout.join([column[rows] for column in board.actions])
        obs, rewards, terminated, truncated, info = self._envs.step(actions, rows)
        board.rewards[rows] = rewards
        board.terminated[rows], board.truncated[rows] = terminated, truncated
        return self._record(rows, obs, info)

    def _record(self, rows: Array, obs: Any, info: Mapping[str, Any]) -> InfoColumns:
        parts = self.board.observation_layout.split(obs, "obs")
        for column, part in zip(self.board.now.arrays, parts, strict=True):
            column[rows] = part
        return {key: column for key, column in _flatten(info) if key not in _LOCAL_IDS}

    def close(self) -> None:
        if hasattr(self, "_envs"):
            self._envs.close()
            del self._envs


def _flatten(info: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Array]]:
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
