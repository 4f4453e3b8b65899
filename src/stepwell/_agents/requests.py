"""The requests of one seat or view: they are checked here, and then made of the barriers."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from stepwell._agents.barrier import Barrier, Vote
from stepwell._agents.claim import Claim
from stepwell._agents.waiting import SeatWait
from stepwell._batch import Batch
from stepwell._errors import UsageError
from stepwell._pool.arguments import ResetOptions, check_count, check_seconds, seal_options
from stepwell._pool.rows import Ids, check_ids
from stepwell._seeding import Seed, seeds_for
from stepwell._values.spaces import Array

_MOST_NAMED = 6


class Requests:
    def __init__(self, claim: Claim) -> None:
        self.claim, self._hub = claim, claim.hub
        # For a collector, by world: the other seats' rollouts that ran there when it began.
        self.earlier_rollouts: dict[int, frozenset[object]] = {}

    def async_reset(
        self, ids: Ids | None = None, *, seed: Seed = None, options: ResetOptions = None
    ) -> None:
        votes = self.votes(self.select(ids), seed, options)
        with self._hub.critical:
            self.claim.check_open()
            self._vote(votes)
        self._hub.flush()

    def send(self, actions: Any, ids: Ids | None = None) -> None:
        self.send_some(actions, self.select(ids), None)

    def recv(self, n: int | None = None, *, timeout: float | None = None) -> Batch:
        most = None if n is None else check_count(n, "n")
        seconds = check_seconds(timeout, "timeout", zero_allowed=True)

        def begin() -> None:
            self._check_not_waiting()
            if seconds is None:
                self._check_rows_can_come("recv()", {})

        return SeatWait(self.claim, most, seconds).run(begin)

    def reset(
        self, ids: Ids | None = None, *, seed: Seed = None, options: ResetOptions = None
    ) -> Batch:
        votes = self.votes(self.select(ids), seed, options)

        def begin() -> None:
            self.claim.check_open()
            if not votes:
                self._check_rows_can_come("reset()", {})
            for wait in self._hub.waits:  # This call takes all of the seat's rows.
                wait.replaced |= wait.owner is self.claim.owner
            self._vote(votes)

        return SeatWait(self.claim).run(begin)

    def step(self, actions: Any, ids: Ids | None = None) -> Batch:
        chosen = self.select(ids)
        columns = self.claim.role_rows.check_actions(actions, chosen, self.claim.rows[chosen])

        def begin() -> None:
            self._check_not_waiting()
            acting = self._check_idle(chosen)
            self._check_rows_can_come("step()", acting)
            self._act(chosen, columns, acting)

        return SeatWait(self.claim).run(begin)

    def send_some(self, actions: Any, ids: Array, used: Array | None) -> None:
        """Send the actions of the mask `used`, or all."""
        columns = self.claim.role_rows.check_actions(actions, ids, self.claim.rows[ids], used)
        ids = ids if used is None else ids[used]
        with self._hub.critical:
            self._act(ids, columns, self._check_idle(ids))
        self._hub.flush()

    def receive_round(self, timeout: float | None, *, has_rows: bool) -> tuple[Batch, bool]:
        """Do a `recv` that may find nothing in flight. Also return whether it ended in time."""
        wait = SeatWait(self.claim, None, timeout, has_rows=has_rows)
        batch = wait.run(self._check_not_waiting)
        return batch, wait.is_over and (timeout is None or has_rows or len(batch) > 0)

    def recv_at_least(self, n: int) -> Batch:
        def begin() -> None:
            self._check_not_waiting()
            self._check_rows_can_come("recv()", {})

        return SeatWait(self.claim, n, or_more=True).run(begin)

    def recv_unless(self, until: Callable[[], bool]) -> Batch:
        return SeatWait(self.claim, 1, or_more=True, until=until).run(self._check_not_waiting)

    def leave(self, how: str) -> None:
        claim, hub = self.claim, self._hub
        with hub.critical:
            if claim.closed:
                return
            claim.close(how)
            with suppress(UsageError):  # The pool may have been closed first.
                hub.check_open()
                hub.advance_all()

    def select(self, ids: Ids | None) -> Array:
        self.claim.check_open()
        count = len(self.claim.rows)
        return np.arange(count) if ids is None else check_ids(ids, count)

    def worlds(self, ids: Array) -> list[int]:
        worlds: list[int] = (self.claim.rows[ids] // self.claim.role_rows.size).tolist()
        return worlds

    def votes(self, ids: Array, seed: Seed, options: ResetOptions) -> dict[int, Vote]:
        worlds = self.worlds(ids)
        sealed = seal_options(options, len(ids), remote=self._hub.driver.remote)
        votes: dict[int, Vote] = {}
        rows = zip(worlds, seeds_for(seed, worlds), sealed or [None] * len(ids), strict=True)
        for world, own_seed, own_options in rows:  # The first of a world's rows to give one counts.
            earlier = votes.get(world, Vote())
            own_seed = own_seed if earlier.seed is None else earlier.seed
            after = self.earlier_rollouts.get(world, frozenset())
            votes[world] = Vote(own_seed, earlier.options or own_options, after)
        return votes

    def _vote(self, votes: dict[int, Vote]) -> None:
        claim, root, hub = self.claim, self.claim.root, self._hub
        ends, reset_early = claim.owner.ends, root.owner.reset_early
        claim.note_thread()
        for world, vote in votes.items():
            barrier, slots = hub.barriers[world], claim.covered[world]
            # Views that share a world each ask for its reset, and the first speaks for them all.
            if slots <= reset_early.get(world, set()):
                reset_early[world] -= slots
                barrier.set_ends(slots, ends)
            else:
                hub.drop_requests(claim.role, world)
                barrier.vote(claim.role, vote, ends)
                reset_early[world] = root.covered[world] - slots
                root.own(world, reset_early[world])
            claim.own(world, slots)
        hub.advance(votes)

    def _act(self, ids: Array, columns: list[Array], acting: dict[int, set[int]]) -> None:
        claim, hub, ends = self.claim, self._hub, self.claim.owner.ends
        claim.note_thread()
        claim.role_rows.put_actions(claim.rows[ids], columns)
        for world, slots in acting.items():
            if hub.barriers[world].act(slots, ends):
                hub.wake_others()
            claim.own(world, slots)
        hub.advance_after_actions(acting)

    # Refusals

    def _check_idle(self, ids: Array) -> dict[int, set[int]]:
        """Return the slots of `ids` by world."""
        claim, barriers = self.claim, self._hub.barriers
        claim.check_open()
        acting = claim.by_world(ids.tolist())
        if all(slots <= barriers[world].idle for world, slots in acting.items()):
            return acting
        refused: dict[str, list[int]] = {}
        for number in ids[~claim.idle()[ids]].tolist():
            world, slot = claim.places[number]
            refused.setdefault(_why_no_action(barriers[world], slot), []).append(number)
        reasons = [f"{self._name(numbers)}: {why}" for why, numbers in refused.items()]
        raise UsageError(f"cannot step {'. Cannot step '.join(reasons)}. No action was taken.")

    def _check_not_waiting(self) -> None:
        self.claim.check_open()
        if any(wait.owner is self.claim.owner for wait in self._hub.waits):
            raise UsageError(
                "another thread is waiting on this seat already. Give each thread its own view."
            )

    def _check_rows_can_come(self, call: str, acting: dict[int, set[int]]) -> None:
        claim, barriers = self.claim, self._hub.barriers
        if any(claim.owned[w] & barriers[w].idle <= slots for w, slots in acting.items()):
            return
        if any(claim.survey()):
            return
        idle = [n for n in np.flatnonzero(claim.idle()).tolist() if not _among(claim, n, acting)]
        advice = (
            f"An action is still wanted for {self._name(idle)}."
            if idle
            else "Call reset() or async_reset() first."
        )
        raise UsageError(
            f"{call} could never return: no world owes the seat {claim.name!r} a row that can "
            f"come without its own move. {advice}"
        )

    def _name(self, ids: list[int]) -> str:
        rest = f" and {len(ids) - _MOST_NAMED} more" if len(ids) > _MOST_NAMED else ""
        return ", ".join(map(self.claim.describe, ids[:_MOST_NAMED])) + rest


def _among(claim: Claim, number: int, acting: dict[int, set[int]]) -> bool:
    world, slot = claim.places[number]
    return slot in acting.get(world, ())


def _why_no_action(barrier: Barrier, slot: int) -> str:
    if slot in barrier.asked or slot in barrier.ready:
        return "busy, it has an action or reset whose row has not been received; call recv() first"
    if slot in barrier.failed:
        return "failed; call reset() on it to build its world again"
    if not barrier.tick:
        return "new, not reset yet; call reset() first"
    return "ended, its episode is over; call reset() on it first"
