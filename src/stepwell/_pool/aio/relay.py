"""The thread that drives a pool for its coroutines, and how requests and replies get across.

Any call of the driver may be slow: it steps compiled envs, starts a worker, or waits for a late
one's stack. So an event loop makes none, and never waits for the pool's lock. It only hands over
the requests of each turn, and is handed the replies of each round.
"""

import threading
import weakref
from asyncio import AbstractEventLoop, Future
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

from stepwell._pool.aio.requests import Request
from stepwell._pool.aio.traffic import Reply, Traffic
from stepwell._pool.driver import Driver

_RETRY_SECONDS = 1e-3


class Relay:
    """One for a pool, whatever views and event loops there are. It runs while an env is held."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._turns: dict[AbstractEventLoop, list[Request]] = {}
        self._inbox: deque[list[Request]] = deque()
        self._is_running = False
        self._lock = threading.RLock()  # For `_is_running`. The garbage collector may post too.

    # In an event loop

    def post(self, request: Request) -> None:
        loop = request.future.get_loop()
        if loop.is_closed():  # A coroutine that was left behind gives its env back.
            self._hand_over([*self._turns.pop(loop, ()), request])
        elif loop in self._turns:
            self._turns[loop].append(request)
        else:
            self._turns[loop] = [request]
            loop.call_soon(self._end_turn, loop)

    def _end_turn(self, loop: AbstractEventLoop) -> None:
        self._hand_over(self._turns.pop(loop))
        wake(self._driver, loop)

    def _hand_over(self, requests: list[Request]) -> None:
        with self._lock:
            self._inbox.append(requests)
            if not self._is_running:
                threading.Thread(target=self._run, name="stepwell-asyncio", daemon=True).start()
                self._is_running = True

    # In the thread

    def _run(self) -> None:
        traffic = Traffic(self._driver)
        while self._goes_on(traffic):
            news = self._driver.news
            while self._inbox:
                traffic.accept(self._inbox.popleft())
            _deliver(traffic.send())
            _deliver(traffic.receive(news, until=self._inbox.__len__))

    def _goes_on(self, traffic: Traffic) -> bool:
        with self._lock:
            self._is_running = bool(self._inbox or traffic)
            return self._is_running


def wake(driver: Driver, loop: AbstractEventLoop) -> None:
    """From an event loop, have every wait ask its `until` again."""
    if not driver.try_to_announce():
        loop.call_later(_RETRY_SECONDS, wake, driver, loop)


def _deliver(replies: list[Reply]) -> None:
    by_loop = defaultdict(list)
    for reply in replies:
        by_loop[reply[0].get_loop()].append(reply)
    for loop, own in by_loop.items():
        with suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(_settle, own)


def _settle(replies: list[tuple[Future[Any], Any]]) -> None:
    for future, reply in replies:
        if future.done():
            continue
        if isinstance(reply, BaseException):
            future.set_exception(reply)
        else:
            future.set_result(reply)


_RELAYS: "weakref.WeakValueDictionary[Driver, Relay]" = weakref.WeakValueDictionary()
_RELAYS_LOCK = threading.Lock()


def relay_of(driver: Driver) -> Relay:
    with _RELAYS_LOCK:
        return _RELAYS.get(driver) or _RELAYS.setdefault(driver, Relay(driver))
