"""The caller's side of a pool of `Host`s: it starts calls, and hears how each has ended."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stepwell._envs.internals import internals
from stepwell._envs.pool import Pool
from stepwell._errors import EnvError, EnvTimeout, Error, UsageError, WorkerDied
from stepwell._parallel.host import ROOM, HostSource, Outcome, hand_over
from stepwell._system.signals import DeferredSignals, pass_on_if_from_handler
from stepwell._transport.messages import Unsendable
from stepwell._transport.status import Limit
from stepwell._values.pickling import Sealed, dump_by_value


class Death(NamedTuple):
    """The end of the process that was to make a call."""

    ending: str  # Such as "was killed by SIGSEGV".
    stack: str = ""
    timed_out: bool = False
    had_begun: bool = True

    def error(self, message: str) -> EnvError:
        error = (CallTimeout if self.timed_out else WorkerDied)(message)
        if self.stack:
            error.add_note(self.stack)
        return error


class CallTimeout(EnvTimeout, TimeoutError):
    """Is caught as a pool's timeout is, and as that of `Executor.map`."""


class Hosts:
    """Worker processes that each make one call at a time. One thread at a time uses them."""

    def __init__(self, count: int, **options: Any) -> None:
        source: Any = HostSource()
        self.count = count
        self._pool = Pool(source, count, workers=count, stall_after=None, **options)
        view = internals(self._pool)
        self._driver, self._scope = view.driver, view.scope
        self._limit: float | None = None
        self.running: set[int] = set()
        self._ready: set[int] = set()  # The others need a reset, which starts a dead one again.
        self._after_reset: dict[int, bytes] = {}

    def limit_calls(self, seconds: float | None) -> None:
        """Set how long each call may take. None may be running."""
        if seconds != self._limit:
            with DeferredSignals():
                limit = None if seconds is None else Limit("timeout", seconds)
                self._driver.workers.limit(self._scope.all, limit)
                self._limit = seconds

    def start(self, host: int, prepare: Callable[..., Callable[[], Any]], *arguments: Any) -> None:
        """Begin a call on a host that is not running one. The arguments are plain data."""
        request = pickle.dumps((prepare, *arguments), pickle.HIGHEST_PROTOCOL)
        self.running.add(host)
        if host in self._ready:
            self._send(host, request)
        else:
            self._after_reset[host] = request
            self._pool.async_reset([host])

    def _send(self, host: int, request: bytes) -> None:
        if len(request) > ROOM:
            function: Any = Sealed(partial(hand_over, request), remote=True)
            self._driver.queries.call(self._scope.select([host]), [function])
            request = b""
        self._pool.send(np.frombuffer(request.ljust(ROOM), np.uint8)[None], [host])

    def wait(self, timeout: float | None = None) -> dict[int, Outcome | Death]:
        """Return the calls that have ended, by their hosts. There may be none."""
        batch, faults = self._driver.wait(self._scope, bool, timeout=timeout)
        ended: dict[int, Outcome | Death] = {}
        for host, fault in faults.items():
            fault.reported = True
            self._ready.discard(host)
            had_begun = self._after_reset.pop(host, None) is None and fault.culprit is not None
            ending = fault.ending or f"failed ({fault.tell()})"
            ended[host] = Death(ending, fault.detail, fault.kind is EnvTimeout, had_begun)
        for place, host in enumerate(batch.ids.tolist()) if batch else ():
            assert batch is not None
            if host in self._after_reset:
                self._ready.add(host)
                self._send(host, self._after_reset.pop(host))
                continue
            reply = batch.obs[place].tobytes()
            reply = reply if reply[0] else batch.infos[place]["reply"]
            ended[host] = pickle.loads(reply) if batch.rewards[place] else reply
        self.running.difference_update(ended)
        return ended

    def stop(self) -> None:
        """Kill the hosts that are running a call."""
        if self.running:
            with DeferredSignals():
                self.kill(list(self.running))
                self._after_reset.clear()
                self.running.clear()

    def kill(self, hosts: list[int]) -> None:
        """The next call on each of these starts a new process."""
        with DeferredSignals():
            self._driver.workers.kill(self._scope.select(hosts))
            self._ready.difference_update(hosts)

    def close(self) -> None:
        self._pool.close()


def pack(value: Any, what: str) -> bytes:
    try:
        return dump_by_value(value)
    except Exception as error:
        pass_on_if_from_handler(error)
        raise UsageError(
            f"{what} cannot be pickled ({type(error).__name__}: {error}). "
            "Pass only the data that is needed: a bound method takes its whole object along."
        ) from error


def error_of(outcome: Outcome, what: str) -> Exception:
    """Return the exception for an outcome that is no result. `what` names the call."""
    assert not isinstance(outcome, bytes)
    if isinstance(outcome, Unsendable):
        return UsageError(f"the result of {what} cannot be pickled: {outcome.reason}")
    error = outcome.exception()
    if not isinstance(error, Exception):  # A `SystemExit` must not end the caller.
        error = Error(f"{what} failed: {outcome.summary}")
    error.add_note(f"Raised by {what}. In the worker:\n{outcome.traceback}")
    return error
