"""Runs functions on envs inside their workers: `call`, `get_attr`, `set_attr` and `render`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, cast

from stepwell._errors import EnvError, UsageError, did_you_mean, warn
from stepwell._pool.faults import Fault, compose_error
from stepwell._pool.rows import Blocks, Scope
from stepwell._state.copying.copier import layers
from stepwell._transport.messages import Called, Failure, Query, Unsendable
from stepwell._values.pickling import Sealed, Unloadable

Function: TypeAlias = Sealed[Callable[..., Any]]
Result: TypeAlias = Sealed[Any] | Failure | Unsendable

_MISSING = object()


@dataclass
class PendingCall:
    """A query that has been sent to some envs, with the results and faults so far, by row."""

    requests: dict[int, Query] = field(default_factory=dict)  # By worker, until it has answered.
    results: dict[int, Result] = field(default_factory=dict)
    faults: dict[int, Fault] = field(default_factory=dict)

    def is_over(self) -> bool:
        return bool(self.faults) or not self.requests

    def raise_faults(self, scope: Scope) -> None:
        if self.faults:
            raise compose_error(self.faults, scope.ids_of, scope.name, scope.advice)


class PendingCalls:
    """Keeps the queries that workers have yet to answer, as the ledger does for rows. No I/O.

    A call stays here if its wait is left, so that a `set_attr` is still remembered.
    """

    def __init__(self, blocks: Blocks) -> None:
        self._ranges = blocks.ranges
        self.by_ticket: dict[int, PendingCall] = {}  # The oldest first.

    def add(self, call: PendingCall, by_worker: Mapping[int, Query]) -> None:
        for worker, query in by_worker.items():
            call.requests[worker], self.by_ticket[query.ticket] = query, call

    def query(self, worker: int, ticket: int) -> Query:
        return self.by_ticket[ticket].requests[worker]

    def queries_to(self, worker: int) -> list[Query]:
        return [c.requests[worker] for c in self.by_ticket.values() if worker in c.requests]

    def unanswered(self) -> Iterator[tuple[list[int], int]]:
        """Yield the rows and the ticket of each query."""
        for ticket, call in self.by_ticket.items():
            for worker, query in call.requests.items():
                yield [self._ranges[worker][row] for row in query.rows], ticket

    def answer(self, worker: int, reply: Called) -> None:
        call, block = self.by_ticket[reply.ticket], self._ranges[worker]
        call.results |= {block[row]: result for row, result in reply.results.items()}
        query = call.requests[worker]
        if left := [row for row in query.rows if row not in reply.results]:
            call.requests[worker] = query._replace(rows=left)
        else:
            self._remove(worker, reply.ticket)

    def fail(self, worker: int, query: Query, fault: Fault) -> None:
        block = self._ranges[worker]
        self.by_ticket[query.ticket].faults |= {block[row]: fault for row in query.rows}
        self._remove(worker, query.ticket)

    def _remove(self, worker: int, ticket: int) -> None:
        requests = self.by_ticket[ticket].requests
        del requests[worker]
        if not requests:
            del self.by_ticket[ticket]


def function_of(
    method: str | Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[[Any], Any], str]:
    """Return the function that `call` applies to an env, and its name in messages."""
    if callable(method):
        what = f"call({getattr(method, '__name__', 'function')})"
        return partial(call_function, method, args, kwargs), what
    if method in ("step", "reset", "close"):
        raise UsageError(f"call({method!r}) would bypass the pool. Use its own {method}().")
    kind = Reading if method == "render" else partial  # A replay must not draw again.
    return kind(call_method, method, args, kwargs), f"call({method!r})"


def open_result(result: Result, env_id: int, what: str) -> Any:
    """Return what a call returned, or raise what it raised. The env needs no reset for that."""
    if isinstance(result, Unsendable):
        raise EnvError(f"the result of {what} in env {env_id} cannot be pickled: {result.reason}")
    if isinstance(result, Sealed):
        try:
            return result.open(result_of=what)
        except Unloadable as unloadable:
            raise EnvError(f"env {env_id} returned {unloadable}") from unloadable.__cause__
    if result.timed_out:
        fault = Fault.raised(env_id, result)
        raise compose_error({env_id: fault}, list, "env {}".format, "")
    error = result.exception()
    if not isinstance(error, Exception):
        raise EnvError(f"env {env_id} failed in {what}: {result.summary}\n\n{result.traceback}")
    error.add_note(f"Raised by env {env_id} in {what}. In the worker:\n{result.traceback}")
    raise error


def warn_of_near_names(name: str, guesses: list[str]) -> None:
    if guess := next(filter(None, guesses), None):
        warn(f"set_attr has added {name!r}, which the env did not have. {guess}")


# What the calls do to an env. These run in the worker, and stored recipes name them.


class Reading(partial[Any]):
    """A function that changes no env, and so needs no entry in a journal."""


def call_method(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], env: Any) -> Any:
    found = env.get_wrapper_attr(name)
    with _around_call(env):
        return found(*args, **kwargs) if callable(found) or args or kwargs else found


def call_function(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], env: Any
) -> Any:
    with _around_call(env):
        return function(env, *args, **kwargs)


def _around_call(env: Any) -> AbstractContextManager[None]:
    """Let an adapter that builds its game anew for each episode see what a call changes."""
    for layer in layers(env):
        if keeping_edits := getattr(type(layer), "_keeping_edits", None):
            return cast(AbstractContextManager[None], keeping_edits(layer))
    return nullcontext()


def get_attribute(name: str, env: Any) -> Any:
    return env.get_wrapper_attr(name)


def set_attribute(name: str, value: Any, env: Any) -> str:
    guess = near_name(name, env)
    env.set_wrapper_attr(name, value)
    return guess


def near_name(name: str, env: Any) -> str:
    """Return "Did you mean ...?" if the env lacks this attribute but has a similar one."""
    if any(inspect.getattr_static(layer, name, _MISSING) is not _MISSING for layer in layers(env)):
        return ""
    known = {each for layer in layers(env) for each in dir(layer)}
    return did_you_mean(name, (each for each in known if each.lstrip("_") != name), cutoff=0.75)
