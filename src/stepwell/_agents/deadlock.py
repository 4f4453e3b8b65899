"""Tells when seats wait for each other, or for a thread that does not exist."""

import sys
import threading
import traceback
from types import FrameType

from stepwell._agents.hub import Hub, Waiter
from stepwell._system import monotonic

# A learner may pass its seat on to another thread, which then has this long to make a call.
GRACE = 2.0
_LONGEST_GAP = 0.25  # More time than this between two looks means that the program stood still.

# Functions of the standard library, by module and name.
_IDLE_IN_EXECUTOR = ("concurrent.futures.thread", "_worker")
_WAITS_FOR_THREADS = {
    ("threading", "join"),
    ("threading", "_shutdown"),
    *(("concurrent.futures._base", name) for name in ("result", "wait", "as_completed")),
}


def is_only_thread() -> bool:
    return not _other_threads()


def _other_threads() -> list[threading.Thread]:
    """stepwell's own threads drive no seat, so they do not count."""
    me = threading.current_thread()
    return [t for t in threading.enumerate() if t is not me and not t.name.startswith("stepwell-")]


def is_abandoned(hub: Hub, role: int) -> bool:
    """Return whether the role's threads have finished, and no other thread can take it over."""
    frames = sys._current_frames()
    owners = hub.owners[role]
    drivers = {each for owner in owners for each in (owner.thread, owner.latest_thread) if each}
    stuck = {waiter.thread for waiter in hub.waits if waiter.blocked_by}
    for thread in {*_other_threads(), *drivers}:
        frame = frames.get(thread.ident or 0) if thread.is_alive() else None
        if frame is None or _place(frame) == _IDLE_IN_EXECUTOR:
            continue
        if thread in drivers:
            return False
        # Libraries keep threads that only sleep, as a progress bar's does.
        is_bystander = drivers and thread.daemon and _place(frame) == ("threading", "wait")
        if not (thread in stuck or is_bystander or _awaits_threads(frame)):
            return False
    return True


def _awaits_threads(innermost: FrameType) -> bool:
    """Return whether a thread waits, with no time limit, for others or for their futures."""
    for frame, _ in traceback.walk_stack(innermost):
        if _place(frame) in _WAITS_FOR_THREADS:
            return frame.f_locals.get("timeout") is None
        if _place(frame)[0] != "threading":
            break
    return False


def _place(frame: FrameType) -> tuple[str | None, str]:
    return frame.f_globals.get("__name__"), frame.f_code.co_name


class DeadlockWatch:
    """Belongs to one wait, and measures for how long that has been part of the same deadlock."""

    def __init__(self, hub: Hub, waiter: Waiter) -> None:
        self._hub, self._waiter = hub, waiter
        self._seen: object = None
        self._seconds = self._looked_at = 0.0

    def look(self) -> None:
        """Mark all waiters of a deadlock that has outlasted the grace, and wake them."""
        hub, now = self._hub, monotonic()
        stuck = _waiting_in_vain(hub)
        seen = [(w, [hub.barriers[world].tick for world in w.blocked_by or ()]) for w in stuck]
        if self._waiter in stuck and seen == self._seen:
            self._seconds += min(now - self._looked_at, _LONGEST_GAP)
        else:
            self._seconds = 0.0
        self._seen, self._looked_at = seen, now
        if self._seconds >= GRACE:
            for waiter in stuck:
                waiter.deadlocked = True
            hub.wake_others()


def _waiting_in_vain(hub: Hub) -> list[Waiter]:
    """Return the largest set of waiters whose every world needs a move from one of the others."""
    stuck = [waiter for waiter in hub.waits if waiter.blocked_by]
    while True:
        still = [
            waiter
            for waiter in stuck
            if all(
                any(_cannot_move(hub, role, world, waiter, stuck) for role in roles)
                for world, roles in (waiter.blocked_by or {}).items()
            )
        ]
        if len(still) == len(stuck):
            return still
        stuck = still


def _cannot_move(hub: Hub, role: int, world: int, asker: Waiter, stuck: list[Waiter]) -> bool:
    if role in hub.departures:
        return True
    if not any(each is not asker and each.owner.role == role for each in stuck):
        return is_abandoned(hub, role)
    # Each view of the role may have a thread of its own, which is busy with its policy.
    barrier, agents = hub.barriers[world], hub.seating.agents[role]
    needed = agents - barrier.asked if barrier.over else agents & barrier.wanted
    threads = [o.thread for o in hub.owners[role] if needed & o.slots.get(world, set())]
    if threads and all(thread and thread.is_alive() for thread in threads):
        return not {each.thread for each in stuck}.isdisjoint(threads)
    # Nobody is known to drive these agents. A thread that has made no call yet may be about to.
    known = {owner.thread for owners in hub.owners for owner in owners}
    return all(thread in known or thread in hub.older_threads for thread in _other_threads())
