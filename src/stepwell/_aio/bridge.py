"""The thread that drives a pool for its coroutines, and how requests and replies get across.

Any call of the driver may be slow: it steps compiled envs, starts a worker, or waits for a late
one's stack. So an event loop makes none, and never waits for the pool's lock. It only hands over
the requests of each turn, and is handed the replies of each round.
"""

import threading
import weakref
from asyncio import AbstractEventLoop, get_running_loop
from collections import defaultdict
from contextlib import suppress
from queue import Empty, SimpleQueue

from stepwell._aio.requests import LeaseRequest, Release
from stepwell._aio.traffic import Answer, Traffic
from stepwell._pool.driver import Driver

_LOOK_EVERY = 0.05  # How often an idle thread checks whether the pool has been closed.
_MOST_IN_A_TURN = 64  # Each reply wakes a coroutine, and the loop has other things to run too.


class Bridge:
    """Serves all of a pool's views and event loops. Its thread runs while any env is held."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._scope = driver, driver.scope.part()
        self._turns: dict[AbstractEventLoop, list[LeaseRequest | Release]] = {}
        self._inbox: SimpleQueue[list[LeaseRequest | Release]] = SimpleQueue()
        self._is_running = self._is_in_driver = False
        self._lock = threading.Lock()  # For `_is_running`.

    # In an event loop

    def post(self, request: LeaseRequest | Release, loop: AbstractEventLoop) -> None:
        if loop.is_closed():  # The thread notices that, and takes the loop's envs back.
            self._turns.pop(loop, None)
        elif loop in self._turns:
            self._turns[loop].append(request)
        else:
            self._turns[loop] = [request]
            loop.call_soon(self._hand_over, loop)

    def _hand_over(self, loop: AbstractEventLoop) -> None:
        with self._lock:
            requests = self._turns.pop(loop)
            if not self._is_running:
                try:
                    threading.Thread(target=self._run, name="stepwell-asyncio", daemon=True).start()
                except RuntimeError as error:  # The system allows no more threads.
                    _settle(
                        [
                            (each.future, error)
                            for each in requests
                            if isinstance(each, LeaseRequest)
                        ]
                    )
                    return
                self._is_running = True
            self._inbox.put(requests)
        if self._is_in_driver:
            self._driver.wake()

    # In the thread

    def _run(self) -> None:
        traffic, inbox = Traffic(self._driver, self._scope), self._inbox
        while self._goes_on(traffic):
            if not traffic.expects_replies():
                with suppress(Empty):
                    traffic.accept(inbox.get(timeout=_LOOK_EVERY))
            while not inbox.empty():
                traffic.accept(inbox.get())
            _deliver(traffic.send())
            self._is_in_driver = traffic.expects_replies()
            replies = traffic.receive(until=lambda: not inbox.empty())
            self._is_in_driver = False
            _deliver(replies)

    def _goes_on(self, traffic: Traffic) -> bool:
        with self._lock:
            self._is_running = traffic.is_needed() or not self._inbox.empty()
            return self._is_running


def _deliver(replies: list[Answer]) -> None:
    by_loop = defaultdict(list)
    for reply in replies:
        by_loop[reply[0].get_loop()].append(reply)
    for loop, own in by_loop.items():
        with suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(_settle, own)


def _settle(replies: list[Answer]) -> None:
    if len(replies) > _MOST_IN_A_TURN:
        get_running_loop().call_soon(_settle, replies[_MOST_IN_A_TURN:])
    for future, reply in replies[:_MOST_IN_A_TURN]:
        if future.done():
            continue
        if isinstance(reply, BaseException):
            future.set_exception(reply)
        else:
            future.set_result(reply)


_BRIDGES: "weakref.WeakValueDictionary[Driver, Bridge]" = weakref.WeakValueDictionary()
_BRIDGES_LOCK = threading.Lock()


def bridge_of(driver: Driver) -> Bridge:
    if (bridge := _BRIDGES.get(driver)) is None:
        with _BRIDGES_LOCK:
            bridge = _BRIDGES.setdefault(driver, Bridge(driver))
    return bridge
