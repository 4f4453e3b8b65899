"""Next-step autoreset: the action for an env that needs a reset is ignored, and resets it."""

from typing import Any

import numpy as np

from stepwell._errors import UsageError
from stepwell._pool.envs import Envs
from stepwell._pool.view import View
from stepwell._transport.spaces import Array, Layout, count_nonzero


class NextStep:
    """Takes over `envs`, which must have no autoreset of their own."""

    def __init__(self, envs: Envs) -> None:
        self._envs, self._layout = envs, Layout(envs.action_space)
        # A view can send the resets with the steps, which saves a message to each worker.
        self.is_built_in = isinstance(envs, View)
        if isinstance(envs, View):
            envs._resets_ended = True

    def send(self, actions: Any, ids: Array | None, resetting: Array) -> None:
        """Step `ids`, or all envs, but reset those of the mask `resetting`."""
        envs = self._envs
        if not count_nonzero(resetting):
            envs.send(actions, ids)
            return
        if self.is_built_in:
            try:
                envs.send(actions, ids)
                return
            except UsageError:  # Perhaps for an ignored action, or for an env that is new.
                pass
        ids = np.arange(envs.num_envs) if ids is None else ids
        live = (~resetting).nonzero()[0]
        # The steps go first: if they are refused, nothing has changed.
        envs.send(self._select(actions, live, len(ids)), ids[live])
        envs.async_reset(ids[resetting])

    def _select(self, actions: Any, positions: Array, count: int) -> Any:
        try:
            columns = self._layout.split_batch(actions)
            if all(len(column) == count for column in columns):
                return self._layout.join([_take(column, positions) for column in columns])
        except (TypeError, ValueError):
            pass
        raise UsageError(
            f"expected one action of {self._layout.space} for each of {count} envs, "
            f"but got {actions!r:.80}."
        )


def _take(column: Any, positions: Array) -> Any:
    if isinstance(column, np.ndarray) or hasattr(column, "detach"):
        return column[positions]
    return [column[position] for position in positions.tolist()]
