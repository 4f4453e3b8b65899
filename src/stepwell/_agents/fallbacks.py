"""Plays the roles whose seats are free, in the thread of a seat that waits for them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from stepwell._agents.barrier import ReplyKind
from stepwell._agents.hub import Hub
from stepwell._batch import Batch
from stepwell._envs.internals import SeatInternals
from stepwell._random_policy import RandomPolicy
from stepwell._seeding import spread_seed


def play_fallback(hub: Hub, roles: set[int], worlds: Iterable[int]) -> None:
    """Have one of these roles' fallbacks act in those of the worlds that need it."""
    role = None
    try:
        with hub.critical:
            if not (free := roles & hub.seating.played_by_fallbacks() - hub.fallbacks_at_work):
                return
            hub.fallbacks_at_work.add(role := min(free))
            policy, role_rows = hub.fallbacks[role], hub.role_rows[role]
            ticks = {w: each.tick for w in worlds if role in (each := hub.barriers[w]).needs()}
            slots = {w: hub.barriers[w].wanted & hub.seating.agents[role] for w in ticks}
            places = sorted((world, slot) for world in ticks for slot in slots[world])
            if not places:
                return
            rows = np.array([role_rows.row(*place) for place in places])
            replies = [hub.barriers[w].ready.get(slot, ReplyKind.STEP) for w, slot in places]
            batch = role_rows.batch(rows.copy(), rows, replies)
        try:
            decision: Any = policy(batch)
            columns = role_rows.check_actions(getattr(decision, "actions", decision), rows, rows)
        except Exception as error:
            error.add_note(f"Raised by the fallback of the role {role_rows.role.name!r}.")
            raise
        with hub.critical:
            hub.check_open()
            # While the policy ran, a world may have been reset, or a seat may have come and gone.
            fresh = [
                world
                for world, tick in ticks.items()
                if role in hub.seating.played_by_fallbacks()
                and hub.barriers[world].tick == tick
                and role in hub.barriers[world].needs()
                and slots[world] <= hub.barriers[world].wanted
            ]
            kept = np.isin(rows // role_rows.size, fresh)
            role_rows.put_actions(rows[kept], [column[kept] for column in columns])
            for world in fresh:
                hub.barriers[world].act(slots[world], hub.seating.ends)
            hub.advance(fresh)
    finally:
        if role is not None:
            hub.fallbacks_at_work.discard(role)


class RandomFallback:
    """`seat` is not taken: it only numbers the role's rows, and carries calls to their worlds."""

    def __init__(self, seat: SeatInternals) -> None:
        self._seat, self._policy = seat, RandomPolicy(seat)
        for row, seed in enumerate(spread_seed(seat.origin.seed or 0, range(seat.num_envs))):
            self._policy.start(row, seed)

    def __call__(self, batch: Batch) -> Any:
        # An episode's seed decides these actions too, whichever world plays it.
        for row in batch.ids[batch.first].tolist():
            if (seed := self._seat.seed_of(self._seat.agents[row][0])) is not None:
                self._policy.start(row, seed)
        return self._policy(batch)
