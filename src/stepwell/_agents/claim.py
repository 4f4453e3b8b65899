"""Which of a role's rows one seat or view covers, and which of their replies are its own."""

import threading
from collections.abc import Iterable, Sequence

import numpy as np

from stepwell._agents.barrier import Barrier, Ends, ReplyKind
from stepwell._agents.hub import Hub, Owner
from stepwell._errors import Closed
from stepwell._values.spaces import Array


class Claim:
    """A row is numbered within its role, and an id within this seat or view."""

    advice = "The pool still works. Each seat goes on with async_reset(error.ids), then recv()."

    def __init__(
        self, hub: Hub, role: int, rows: Array, ends: Ends, parent: "Claim | None" = None
    ) -> None:
        self.hub, self.role, self.rows = hub, role, rows
        self.role_rows = hub.role_rows[role]
        self.places = [self.role_rows.locate(row) for row in rows.tolist()]  # By id.
        self.ids = {place: number for number, place in enumerate(self.places)}
        self.covered = self._group(range(len(rows)))
        self.closed = False
        self._root = None if parent is None else parent.root
        # A seat inherits whatever its role was left with. A view starts with nothing.
        self.owned = {w: set(slots if parent is None else ()) for w, slots in self.covered.items()}
        self.owner = Owner(role, ends, self.owned)

    @property
    def root(self) -> "Claim":
        """Return the claim of the seat that this one is, or is a view of."""
        return self._root or self

    @property
    def name(self) -> str:
        return self.role_rows.role.name

    def open(self) -> None:
        """Make it known to the hub. For a seat, this takes the role."""
        hub = self.hub
        hub.owners[self.role].add(self.owner)
        if self is self.root:
            hub.seating.taken.add(self.role)
            hub.seats[self.role] = self.owner
            hub.departures.pop(self.role, None)

    def close(self, how: str) -> None:
        """Give the role up. Of a view, what is in flight goes to the seat."""
        hub, self.closed = self.hub, True
        hub.owners[self.role].discard(self.owner)
        if self is self.root:
            hub.seating.taken.remove(self.role)
            del hub.seats[self.role]
            hub.owners[self.role].clear()
            hub.departures[self.role] = how
        else:
            for world, slots in self.owned.items():
                self.root.owned[world] |= slots

    def check_open(self) -> None:
        self.hub.check_open()
        if self.root.closed:
            raise Closed(f"the seat {self.name!r} was given up. Take it again with pool.seat().")
        if self.closed:
            raise Closed("this view is closed. Its seat is not: make a new view.")

    def note_thread(self) -> None:
        self.owner.thread = self.root.owner.latest_thread = threading.current_thread()

    def by_world(self, ids: Sequence[int]) -> dict[int, set[int]]:
        """Return the slots of distinct ids. The result is not the caller's to change."""
        return self.covered if len(ids) == len(self.places) else self._group(ids)

    def _group(self, ids: Iterable[int]) -> dict[int, set[int]]:
        slots: dict[int, set[int]] = {}
        for number in ids:
            world, slot = self.places[number]
            slots.setdefault(world, set()).add(slot)
        return slots

    def own(self, world: int, slots: set[int]) -> None:
        if not slots <= self.owned[world]:
            self.hub.give(self.owner, world, slots)

    def describe(self, number: int) -> str:
        world, place = divmod(int(self.rows[number]), self.role_rows.size)
        return f"agent {self.role_rows.role.agents[place]!r} of world {world} (id {number})"

    def ids_in(self, worlds: Sequence[int]) -> list[int]:
        return [number for number, (world, _) in enumerate(self.places) if world in worlds]

    def survey(self) -> tuple[list[int], list[int]]:
        """Return the worlds that have replies for this claim, and those that owe it some."""
        ready, remaining, barriers = [], [], self.hub.barriers
        for world, slots in self.owned.items():
            barrier = barriers[world]
            if barrier.ready and not slots.isdisjoint(barrier.ready):
                ready.append(world)
            elif self._expects_rows(barrier, slots):
                remaining.append(world)
        return ready, remaining

    def _expects_rows(self, barrier: Barrier, slots: set[int]) -> bool:
        """Return whether a world owes `slots` a row that needs no further move of theirs."""
        if slots.isdisjoint(barrier.asked) or not slots.isdisjoint(barrier.idle):
            return False
        return not barrier.over or slots <= barrier.asked or self.role not in barrier.needs()

    def replies(self, worlds: Iterable[int]) -> dict[int, ReplyKind]:
        """Return its replies from these worlds, by id."""
        ids, barriers = self.ids, self.hub.barriers
        return {
            ids[world, slot]: reply
            for world in worlds
            for slot, reply in barriers[world].ready.items()
            if slot in self.owned[world]
        }

    def take(self, ids: Sequence[int]) -> None:
        barriers, reset_early = self.hub.barriers, self.root.owner.reset_early
        for world, slots in self.by_world(ids).items():
            barriers[world].take(slots)
            if reset_early.get(world):
                reset_early[world] -= slots

    def idle(self) -> Array:
        """Return a mask of the ids that wait for an action."""
        barriers = self.hub.barriers
        return np.array([slot in barriers[world].idle for world, slot in self.places])
