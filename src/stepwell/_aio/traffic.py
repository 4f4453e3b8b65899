"""Takes coroutines' requests to the driver, and makes one reply for each. For the bridge's thread.

An env has one request in flight at most, and the others wait behind it. A request that was
cancelled after it was sent keeps its place until it is answered, so no reply can go astray.
"""

import copy
import traceback
import weakref
from asyncio import AbstractEventLoop, Future
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from stepwell._aio.leases import NO_ROW, Lease, Leases
from stepwell._aio.requests import (
    Acquire,
    CallRequest,
    LeaseRequest,
    RebuildRequest,
    Release,
    RowRequest,
)
from stepwell._aio.standstills import Standstills
from stepwell._errors import Closed, Replaced, StallWarning, warn
from stepwell._pool.driver import Driver, Replies
from stepwell._pool.faults import JUST_RESET, Fault, compose_error
from stepwell._pool.rows import VIEW_IS_CLOSED, Rows, Scope
from stepwell._system import monotonic
from stepwell._transport.messages import Op

Answer: TypeAlias = tuple[Future[Any], Any]  # A result or an exception.

_PATROL_INTERVAL = 0.1  # For closed views, and holders that will never give their envs back.
_UNHEARD = "No coroutine awaited that request. The env is built again by its next reset or holder."


class Traffic:
    def __init__(self, driver: Driver, scope: Scope) -> None:
        self._driver, blocks = driver, driver.blocks
        self._scope = scope  # Of all envs.
        # The workers take turns, so that a few coroutines do not all share the first.
        self._leases = Leases(sorted(range(blocks.num_envs), key=lambda row: blocks.locate(row)[1]))
        self._acquiring: dict[Lease, LeaseRequest] = {}
        self._loops: dict[Lease, weakref.ref[AbstractEventLoop]] = {}  # Until it is released.
        self._standstills, self._next_patrol = Standstills(driver), monotonic() + _PATROL_INTERVAL
        self._unsent: list[LeaseRequest | Release] = []
        self._in_flight: dict[int, LeaseRequest] = {}  # By row.
        self._calls: dict[int, CallRequest] = {}  # Some of those.
        self._answers: list[Answer] = []
        self._is_closed = False

    def is_needed(self) -> bool:
        return self._leases.any_held() and not self._is_closed

    def expects_replies(self) -> bool:
        """Return whether any request is in flight, or is queued behind one that was."""
        return bool(self._in_flight or self._unsent)

    # Requests

    def accept(self, requests: list[LeaseRequest | Release]) -> None:
        for request in requests:
            lease = request.lease
            if type(request) is Acquire:
                self._acquiring[lease] = request
                self._loops[lease] = weakref.ref(request.future.get_loop())
                if self._leases.ask(lease):
                    self._grant(lease)
            elif isinstance(request, Release):
                self._release(lease)
            elif not request.future.get_loop().is_closed():  # Its env may be another's by now.
                self._unsent.append(request)

    def _release(self, lease: Lease) -> None:
        if self._loops.pop(lease, None) is None:
            return
        lease.is_over = True
        self._acquiring.pop(lease, None)
        if lease.row != NO_ROW:
            self._unsent.append(Release(lease))

    def send(self) -> list[Answer]:
        """Send what can be, in one request to the driver for each op."""
        requests, self._unsent = self._unsent, []
        by_op: defaultdict[Op, list[RowRequest]] = defaultdict(list)
        for request in requests:
            row = request.lease.row
            if row in self._in_flight:
                self._unsent.append(request)
            elif isinstance(request, Release):
                if lease := self._leases.give_back(row):
                    self._grant(lease)
            elif not request.future.cancelled():
                if self._has_lost_its_episode(request):
                    self._answers.append((request.future, _moved(request.lease)))
                elif type(request) is RowRequest:
                    self._in_flight[row] = request
                    by_op[request.op].append(request)
                elif type(request) is CallRequest:
                    self._call(request)
        for op, alike in by_op.items():
            self._submit_together(op, alike)
        return self._take_answers()

    def _has_lost_its_episode(self, request: LeaseRequest) -> bool:
        """Return whether it goes on with an episode that somebody else has stepped or replaced."""
        lease = request.lease
        if lease.ticket in (0, self._driver.states.tickets.item(lease.row)):
            return False
        return type(request) is not RowRequest or request.op is Op.STEP

    def _grant(self, lease: Lease) -> None:
        future = self._acquiring.pop(lease).future
        self._standstills.note_use(lease.row)
        if self._driver.states.is_broken(lease.row):
            self._call(
                RebuildRequest(lease, future, partial(self._driver.queries.rebuild, lease.row))
            )
        else:
            self._answers.append((future, Closed(VIEW_IS_CLOSED) if lease.scope.closed else None))

    def _call(self, request: CallRequest) -> None:
        self._in_flight[request.lease.row] = request
        self._standstills.note_use(request.lease.row)
        try:
            request.pending = request.post()
        except Exception as error:
            self._end(request.lease.row, error)
        else:
            self._calls[request.lease.row] = request

    def _submit_together(self, op: Op, requests: list[RowRequest]) -> None:
        try:
            self._submit(self._scope, op, requests)
        except Exception:  # Nothing was sent. Each may now be refused in its own view's words.
            for request in requests:
                try:
                    self._submit(request.lease.scope, op, [request])
                except Exception as error:
                    self._end(request.lease.row, error)

    def _submit(self, scope: Scope, op: Op, requests: list[RowRequest]) -> None:
        ids = np.array([scope.ids_by_row[each.lease.row] for each in requests])
        actions = seeds = options = None
        if op is Op.STEP:
            actions = [each.action for each in requests]
        else:
            seeds = [each.seed for each in requests]
            if any(each.options for each in requests):
                options = [each.options for each in requests]
        self._driver.submit(scope, ids, op, actions, None, seeds, options, self._scope.owner, True)

    # Answers

    def receive(self, until: Callable[[], bool]) -> list[Answer]:
        """Wait for a reply, if any is expected, or for `until`, which each `wake` asks."""
        try:
            self._scope.check_open()
            if monotonic() >= self._next_patrol:
                self._patrol()
            # One that is unsent need not wait if the request ahead of it was refused.
            if self._in_flight and all(each.lease.row in self._in_flight for each in self._unsent):
                numbers = np.array(sorted(self._in_flight))
                rows = Rows(numbers, numbers, numbers)
                is_done = partial(self._has_news, until, rows)
                replies = self._driver.wait(self._scope, is_done, rows, catch=self._raise_in_call)
                self._answer(replies, rows)
        except Exception as error:
            self._is_closed = isinstance(error, Closed)
            self._refuse(self._loops, error)
        return self._take_answers()

    def _patrol(self) -> None:
        self._next_patrol = monotonic() + _PATROL_INTERVAL
        of_closed_views = set()
        for lease, reference in list(self._loops.items()):
            if (loop := reference()) is None or loop.is_closed():
                self._release(lease)
            elif lease.scope.closed:
                of_closed_views.add(lease)
        if of_closed_views:
            self._refuse(of_closed_views, Closed(VIEW_IS_CLOSED))
        for lease, message in self._standstills.find(self._leases.first_in_line(), self._in_flight):
            try:
                warn(message, StallWarning)
            except Warning as error:
                self._answers.append((self._acquiring[lease].future, error))

    def _has_news(self, until: Callable[[], bool], rows: Rows) -> bool:
        return (
            until()
            or any(call.pending.is_over() for call in self._calls.values())
            or bool(self._replaced(rows))
            or bool(self._answers)
            or monotonic() >= self._next_patrol
        )

    def _replaced(self, rows: Rows) -> list[int]:
        others = rows.numbers[~self._driver.states.in_flight(rows.index, self._scope.owner)]
        return [row for row in others.tolist() if type(self._in_flight.get(row)) is RowRequest]

    def _answer(self, replies: Replies, rows: Rows) -> None:
        tickets = self._driver.states.tickets
        if batch := replies.batch:
            for place, row in enumerate(batch.ids.tolist()):
                self._in_flight[row].lease.ticket = tickets.item(row)
                self._end(row, (batch, place))
        for row, fault in replies.faults.items():
            self._in_flight[row].lease.ticket = tickets.item(row)
            self._fail(row, fault)
        for row in [row for row, call in self._calls.items() if call.pending.is_over()]:
            if (call := self._calls[row].pending).faults:
                self._fail(row, call.faults[row])
            else:
                self._end(row, call)
        for row in self._replaced(rows):
            self._end(row, _moved(self._in_flight[row].lease))

    def _fail(self, row: int, fault: Fault) -> None:
        request = self._in_flight[row]
        scope = request.lease.scope
        compose = partial(compose_error, {row: fault}, scope.ids_of, scope.name)
        if type(request) is not RebuildRequest and not request.future.cancelled():
            self._end(row, compose(JUST_RESET))
            return
        self._end(row, None)
        if not fault.reported:
            try:
                warn(str(compose(_UNHEARD)))
            except Warning as error:  # The env's next holder is not the one to get it.
                traceback.print_exception(error)

    def _end(self, row: int, reply: Any) -> None:
        self._calls.pop(row, None)
        request = self._in_flight.pop(row)
        is_closed = request.lease.scope.closed
        self._answers.append((request.future, Closed(VIEW_IS_CLOSED) if is_closed else reply))

    # These two answer a coroutine early. Its request then runs on, as a cancelled one does.

    def _refuse(self, leases: Container[Lease], error: Exception) -> None:
        for request in (*self._acquiring.values(), *self._unsent, *self._in_flight.values()):
            if request.lease in leases and not isinstance(request, Release):
                self._answers.append((request.future, copy.copy(error)))

    def _raise_in_call(self, rows: Sequence[int], error: Exception) -> None:
        """Pass on the error that a filter has made of a warning about these envs."""
        for request in filter(None, map(self._in_flight.get, rows)):
            if type(request) is not RebuildRequest and not request.future.done():
                self._answers.append((request.future, error))
                return
        traceback.print_exception(error)

    def _take_answers(self) -> list[Answer]:
        answers, self._answers = self._answers, []
        return answers


def _moved(lease: Lease) -> Replaced:
    return Replaced(
        f"{lease.scope.name(lease.row)} was reset or stepped through its pool while it was held. "
        "Reset to go on. To use a pool in both ways at once, give each a view of its own."
    )
