"""One wait of a seat: when it ends, what it returns, and which seat it blames if it cannot."""

import math
from collections.abc import Callable
from itertools import islice

import numpy as np

from stepwell._agents.barrier import ABSENT_AFTER, ReplyKind
from stepwell._agents.claim import Claim
from stepwell._agents.deadlock import DeadlockWatch, is_abandoned, is_only_thread
from stepwell._agents.fallbacks import play_fallback
from stepwell._agents.hub import MOST_EPISODES_UNHEARD, NEVER_DUE, Waiter
from stepwell._batch import Batch
from stepwell._errors import Error, Replaced, SeatError, StallWarning, warn
from stepwell._pool.faults import compose_error
from stepwell._pool.stalls import StallTimer
from stepwell._system import monotonic

_STALL_AFTER = 5.0  # A missing seat is most often a mistake, so it is named sooner than a slow env.
_LOOK_AT_THREADS_AFTER = 0.25  # Their stacks are too costly to read in every wait.
MOST_FALLBACK_MOVES = 100_000  # In one wait. An episode may never end once the seat is out of it.


class SeatWait:
    """Waits for `most` rows, or else for every world that can give some.

    With `or_more` it returns all that are ready by then. With `has_rows` the caller has rows of its
    own to show, so it may return with none. `until` ends it early, and is for a caller whose policy
    is still at work on some agents.
    """

    def __init__(
        self,
        claim: Claim,
        most: int | None = None,
        timeout: float | None = None,
        *,
        has_rows: bool = False,
        or_more: bool = False,
        until: Callable[[], bool] | None = None,
    ) -> None:
        self._claim, self._hub = claim, claim.hub
        self._waiter = Waiter(claim.owner)
        self._most, self._has_rows, self._or_more = most, has_rows, or_more
        self._until = until
        self._began = monotonic()
        self._deadline = math.inf if timeout is None else self._began + timeout
        self._ready: list[int] = []  # The worlds that had replies at the latest look.
        self._needs: dict[int, set[int]] = {}  # The roles that each remaining world needs.
        self._fallbacks: set[int] = set()  # Those of these roles that this thread is to play.
        self._fallback_moves = 0
        self._needed_since: dict[tuple[int, int], float] = {}  # By world and tick.
        self._missed_before: dict[int, int] = {}  # By world, at this wait's first count.
        self._is_absent = False  # All remaining worlds go on without this claim's agents.
        self._timer, self._deadlock = StallTimer(), DeadlockWatch(claim.hub, self._waiter)
        self.is_over = False

    def run(self, begin: Callable[[], None]) -> Batch:
        """Call `begin` in the hub's critical section, wait, and take the rows."""
        hub, claim = self._hub, self._claim
        try:
            with hub.critical:
                begin()
                claim.note_thread()
                hub.eager = self._most is not None
                hub.add_waiter(self._waiter)
                if len(hub.waits) > 1 and any(claim.role in b.needs() for b in hub.barriers):
                    hub.wake_others()  # Another may have been waiting for this seat.
            if self._most is not None or self._deadline < math.inf:
                hub.wait(lambda: False, 0.0)  # It listens once, even if there are rows already.
            while True:
                replies = hub.wait(self._look, self._deadline - monotonic())
                if self.is_over:
                    break
                if roles := self._fallbacks:
                    self._play_fallback(roles)
                if monotonic() >= self._deadline and (self._is_absent or not (replies or roles)):
                    break
            hub.flush()
            return self._take(look_again=bool(replies))
        finally:
            self._waiter.has_left = True

    def _play_fallback(self, roles: set[int]) -> None:
        self._fallbacks = set()
        if self._fallback_moves >= MOST_FALLBACK_MOVES and self._deadline == math.inf:
            raise Error(
                f"fallbacks have made {MOST_FALLBACK_MOVES:,} moves in "
                f"{self._name_worlds(sorted(self._needs))} with no row for the seat "
                f"{self._claim.name!r}. An agent's last row waits for the end of the episode, "
                "since the env may still pay it. Have the env end its episodes, or use "
                "autoreset=False and reset it yourself. This seat's request stands."
            )
        self._fallback_moves += 1
        play_fallback(self._hub, roles, self._needs)

    def _look(self) -> bool:
        """Return whether there is something to do: the wait is over, or a fallback is to play."""
        if self.is_over:
            return True
        hub, warning, is_time = self._hub, None, bool(self._until and self._until())
        with hub.critical:
            self._check_still_wanted()
            self._ready, remaining = self._claim.survey()
            self._needs = {world: hub.barriers[world].needs() for world in remaining}
            self._waiter.blocked_by = None
            if self._until and (is_time or self._claim.idle().any()):
                self.is_over = is_time or bool(self._ready)
            else:
                self.is_over = not remaining or self._has_enough() or self._can_expect_no_more()
            if not self.is_over and any(self._needs.values()):
                warning = self._mind_the_time()
                free = hub.seating.played_by_fallbacks() - hub.fallbacks_at_work
                self._fallbacks = free and free & set().union(*self._needs.values())
        if warning:
            warn(warning, StallWarning)
        return self.is_over or bool(self._fallbacks)

    def _check_still_wanted(self) -> None:
        claim = self._claim
        claim.check_open()
        if self._waiter.replaced:
            raise Replaced(
                f"another thread reset worlds of the seat {claim.name!r} while this one "
                "waited for their rows. The rows of the other worlds can be had from recv()."
            )
        if loss := self._hub.losses.pop(claim.role, None):
            raise Error(loss)

    def _has_enough(self) -> bool:
        if self._most is None and not self._hub.faults:
            return False
        replies = self._claim.replies(self._ready).values()
        return ReplyKind.ERROR in replies or len(replies) >= (self._most or math.inf)

    # Worlds that give no row

    def _can_expect_no_more(self) -> bool:
        """Return whether to end with what there is. Raise if that is nothing, and will stay so."""
        has_rows, needs = bool(self._ready) or self._has_rows, {}
        for world, roles in self._needs.items():
            barrier = self._hub.barriers[world]
            if barrier.missed and self._episodes_without(world) >= ABSENT_AFTER:
                if has_rows or not self._is_missing(roles):
                    continue
            if not self._is_missing(roles):
                self._is_absent = False
                return False
            needs[world] = roles
        self._is_absent = len(needs) < len(self._needs)
        if self._is_absent and not has_rows:
            self._check_not_absent_for_good(self._needs.keys() - needs.keys())
            return False
        return not needs or self._is_stuck(needs, has_rows)

    def _episodes_without(self, world: int) -> int:
        return self._hub.barriers[world].episodes_without(self._claim.owned[world])

    def _is_missing(self, roles: set[int]) -> bool:
        """Return whether a world needs seats, and no fallback has a move to make there first."""
        return bool(roles) and roles.isdisjoint(self._hub.seating.played_by_fallbacks())

    def _check_not_absent_for_good(self, worlds: set[int]) -> None:
        counts = {world: self._episodes_without(world) for world in worlds}
        missed = min(n - self._missed_before.setdefault(world, n) for world, n in counts.items())
        if missed >= MOST_EPISODES_UNHEARD and self._deadline == math.inf:
            raise Error(
                f"the seat {self._claim.name!r} has not been due for {MOST_EPISODES_UNHEARD:,} "
                f"episodes of {self._name_worlds(sorted(worlds))}. {NEVER_DUE}"
            )

    def _is_stuck(self, needs: dict[int, set[int]], has_rows: bool) -> bool:
        """Return whether to stop waiting for worlds that all need other seats, or raise."""
        hub, waiter = self._hub, self._waiter
        alone = is_only_thread()
        busy = {each.owner.role for each in hub.waits if each is not waiter} | {*hub.departures}
        needed, abandoned = set[int]().union(*needs.values()), set[int]()
        if self._deadline == math.inf and monotonic() - self._began > _LOOK_AT_THREADS_AFTER:
            busy |= (abandoned := {role for role in needed - busy if is_abandoned(hub, role)})
        if not has_rows and self._deadline == math.inf:
            waiter.blocked_by = needs
        if not (alone or waiter.deadlocked or all(roles & busy for roles in needs.values())):
            return False
        if has_rows:
            return True
        if gone := needed & hub.departures.keys():
            raise self._error(
                min(gone),
                f"which was {hub.departures[min(gone)]}. To play on without it, give the role a "
                "fallback with pool.set_fallback(), or take its seat again.",
            )
        if self._deadline < math.inf:
            return alone
        if alone and not waiter.deadlocked:
            raise self._error(
                min(needed),
                "and there is no other thread to drive it. From one thread, call send() or "
                "async_reset() on every seat, and only then recv(). This seat's request stands.",
            )
        self._deadlock.look()
        if waiter.deadlocked and abandoned:
            raise self._error(
                min(abandoned),
                "and no thread is left to drive it. Run each learner inside its seat's `with` "
                "block, which gives the seat up when it returns or raises. This seat's request "
                "stands.",
            )
        if waiter.deadlocked:
            raise self._error(
                min(needed & busy or needed),
                "which is itself waiting, so no world can go on. Have each seat ask in all its "
                "worlds before it waits, or give each env() a thread; and ask all seats for the "
                "same episodes. This seat's request stands.",
            )
        return False

    def _mind_the_time(self) -> str | None:
        """Raise at `seat_timeout`. Return a warning if one is due."""
        hub, now = self._hub, monotonic()
        missing = {w: roles for w, roles in self._needs.items() if self._is_missing(roles)}
        moments = [(world, hub.barriers[world].tick) for world in missing]
        self._needed_since = {moment: self._needed_since.get(moment, now) for moment in moments}
        if not missing:
            return None
        oldest = min(moments, key=self._needed_since.__getitem__)
        seconds = now - (since := self._needed_since[oldest])
        if hub.seat_timeout is not None and hub.clock.since(since) >= hub.seat_timeout:
            reason = f"which has not come within seat_timeout={hub.seat_timeout:g} s."
            raise self._error(min(missing[oldest[0]]), reason)
        stall_after = hub.driver.stall_after
        if stall_after < math.inf and self._timer.is_due(seconds, min(stall_after, _STALL_AFTER)):
            what = " and ".join(map(self._what_of, sorted(set().union(*missing.values()))))
            return f"still waiting for {what} after {seconds:.3g} s."
        return None

    def _error(self, role: int, reason: str) -> SeatError:
        message = f"the seat {self._claim.name!r} needs {self._what_of(role)}, {reason}"
        return SeatError(message, self._hub.roles[role].name)

    def _what_of(self, role: int) -> str:
        hub = self._hub
        worlds = [world for world, roles in self._needs.items() if role in roles]
        moves = sorted({"reset" if hub.barriers[world].over else "action" for world in worlds})
        untaken = role not in hub.seating.taken and role not in hub.departures
        who = f"{hub.roles[role].name!r}{' (not taken yet)' if untaken else ''}"
        return f"the {' or '.join(moves)} in {self._name_worlds(worlds)} of the seat {who}"

    def _name_worlds(self, worlds: list[int]) -> str:
        return self._hub.worlds.scope.names(worlds)

    # Taking the rows

    def _take(self, *, look_again: bool) -> Batch:
        with self._hub.critical.lock:  # So far nothing has changed: a signal leaves the rows.
            self._check_still_wanted()
            batch, ids = self._make_batch(self._claim.survey()[0] if look_again else self._ready)
            with self._hub.critical:
                self._claim.take(ids)
        return batch

    def _make_batch(self, worlds: list[int]) -> tuple[Batch, list[int]]:
        """Return the batch and the ids that it answers, some of which have no row."""
        claim = self._claim
        if self._most is not None:
            worlds.sort(key=self._hub.arrivals.__getitem__)
        replies, silent = claim.replies(worlds), []
        if max(replies.values(), default=ReplyKind.STEP) >= ReplyKind.NOTHING:
            self._raise_errors(replies, worlds)
            silent = [number for number, reply in replies.items() if reply is ReplyKind.NOTHING]
            for number in silent:
                del replies[number]
        ids = sorted(islice(replies, None if self._or_more else self._most))
        array = np.array(ids, np.int64)
        batch = claim.role_rows.batch(array, claim.rows[array], list(map(replies.__getitem__, ids)))
        return batch, ids + silent

    def _raise_errors(self, replies: dict[int, ReplyKind], worlds: list[int]) -> None:
        claim, hub = self._claim, self._hub
        if failed := [number for number, reply in replies.items() if reply is ReplyKind.ERROR]:
            faults = {world: hub.faults[world] for world in claim.by_world(failed)}
            # A neighbour whose reply was complete keeps it, but needs a reset all the same.
            lost = hub.driver.states.lost_with(faults.values())
            faults |= {world: fault for world, fault in lost.items() if world in worlds}
            with hub.critical:
                claim.take(failed)
            raise compose_error(faults, claim.ids_in, hub.worlds.scope.name, claim.advice)
