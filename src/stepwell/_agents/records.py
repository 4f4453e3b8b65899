"""An agent's latest row as one fixed-size record, so that a whole world travels in one copy.

A leaf for each role and field would be simpler, but a world can have many of those, and every leaf
is checked and copied again at each hop.
"""

from collections.abc import Sequence
from enum import IntFlag

import numpy as np

from stepwell._agents.cast import Role
from stepwell._values.spaces import Array, Layout


class Status(IntFlag):
    DUE = 1
    TERMINATED = 2
    TRUNCATED = 4
    UNMOVED = 8  # It has been paid or shown its end in this episode, but has not been due.
    PAID_LATE = 16  # The latest step paid it after its end.


# In a world's info: by slot, what agents have earned that is in no row yet.
OWED = "owed"


class Records:
    """The records of one role's agents, which lie at `span` among a world's bytes."""

    def __init__(self, role: Role, start: int) -> None:
        self.layout = Layout(role.observation_space)
        # The state is in each record, since an agent's row may be older than its world's.
        self.state_layout = None if role.state_space is None else Layout(role.state_space)
        self._leaves = self.layout.leaves + (self.state_layout.leaves if self.state_layout else [])
        fixed = [("", leaf.dtype, leaf.shape) for leaf in self._leaves if not leaf.pickled]
        tally = "", np.float64, (3, *role.reward_shape)
        self._dtype = np.dtype([("", np.uint8), tally, *fixed], align=True)
        self.size = len(role.agents) * self._dtype.itemsize
        self.span = slice(start, start + self.size)

    def columns(self, data: Array) -> list[Array]:
        """Split the records in `data` into the status, the tally, and the leaves of obs and state.

        A tally is the row's reward, and the episode's return and length, each in the shape of a
        reward. The columns are views of `data`, but for the pickled leaves, which get their own.
        """
        records = data.reshape(-1).view(self._dtype)
        status, tally, *fixed = (records[name] for name in self._dtype.names or ())
        leaves = [
            np.empty(len(records), object) if leaf.pickled else fixed.pop(0)
            for leaf in self._leaves
        ]
        return [status, tally, *leaves]

    def statuses(self) -> range:
        """Return where each agent's status is among the world's bytes."""
        return range(self.span.start, self.span.stop, self._dtype.itemsize)


def lay_out(roles: Sequence[Role]) -> list[Records]:
    records: list[Records] = []
    for role in roles:
        records.append(Records(role, records[-1].span.stop if records else 0))
    return records
