"""Runs functions on envs inside their workers: `call`, `get_attr`, `set_attr` and `render`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepwell._errors import EnvError
from stepwell._pool.crew import Crew
from stepwell._pool.faults import Fault, Loss
from stepwell._pool.recovery import Recovery
from stepwell._pool.rows import Rows, Scope
from stepwell._pool.turn import Turn
from stepwell._transport.messages import Call, Called, Failure, Setter, Unsendable
from stepwell._transport.pickling import Sealed

Function = Sealed[Callable[[Any], Any]]


@dataclass
class _Pending:
    requests: dict[int, Call]  # By worker, until it has answered.
    results: dict[int, Sealed[Any] | Failure | Unsendable] = field(default_factory=dict)
    faults: dict[int, Fault] = field(default_factory=dict)


class Calls:
    def __init__(self, crew: Crew, recovery: Recovery) -> None:
        # What `set_attr` gave each worker's envs, for that worker's successor.
        self.setters: list[dict[int, dict[str, Setter]]] = [{} for _ in crew.blocks.ranges]
        self._crew, self._recovery = crew, recovery
        self._pending: dict[int, _Pending] = {}

    def run(
        self,
        turn: Turn,
        scope: Scope,
        rows: Rows,
        functions: Sequence[Function],
        ticket: int,
        sets: str | None,
    ) -> list[Sealed[Any] | Failure | Unsendable]:
        self._recovery.check_reachable(rows, scope)
        numbers, pending = rows.numbers.tolist(), _Pending({})
        for row, function in zip(numbers, functions, strict=True):
            worker, local = self._crew.blocks.locate(row)
            pending.requests.setdefault(worker, Call(ticket, {}, sets)).functions[local] = function
        if not numbers:
            return []
        # It stays pending if the wait is left, so that a `set_attr` is still remembered.
        self._pending[ticket] = pending
        for worker, request in pending.requests.items():
            self._crew.post(worker, request)

        def unfinished() -> bool:
            scope.check_open()
            return bool(pending.requests) and not pending.faults

        def missing() -> list[int]:
            return [row for row in numbers if row not in pending.results]

        self._crew.wait(turn, unfinished, scope.awaiting(missing))
        if pending.faults:
            raise self._recovery.error_for_call(pending.faults, scope)
        return [pending.results[row] for row in numbers]

    def awaits(self, worker: int) -> bool:
        return any(worker in pending.requests for pending in self._pending.values())

    def on_called(self, worker: int, reply: Called) -> None:
        pending = self._pending[reply.ticket]
        request = self._strike_off(reply.ticket, worker)
        for local, result in reply.results.items():
            pending.results[self._crew.blocks.ranges[worker][local]] = result
            if request.sets is not None and not isinstance(result, Failure):
                self.setters[worker].setdefault(local, {})[request.sets] = request.functions[local]

    def on_loss(self, loss: Loss, fault: Fault) -> None:
        for ticket, pending in list(self._pending.items()):
            if loss.worker in pending.requests:
                request = self._strike_off(ticket, loss.worker)
                pending.faults |= {loss.rows[local]: fault for local in request.functions}

    def _strike_off(self, ticket: int, worker: int) -> Call:
        requests = self._pending[ticket].requests
        if len(requests) == 1:
            del self._pending[ticket]
        return requests.pop(worker)


def open_result(result: Sealed[Any] | Failure | Unsendable, env_id: int, what: str) -> Any:
    """Return what a call returned, or raise what it raised. The env needs no reset for that."""
    if isinstance(result, Unsendable):
        raise EnvError(f"the result of {what} in env {env_id} cannot be pickled: {result.reason}")
    if isinstance(result, Sealed):
        return result.open()
    error = result.exception()
    if not isinstance(error, Exception):
        raise EnvError(f"env {env_id} failed in {what}: {result.summary}\n\n{result.traceback}")
    error.add_note(f"Raised by env {env_id} in {what}. In the worker:\n{result.traceback}")
    raise error


# What the calls do to an env. These run in the worker.


def call_method(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], env: Any) -> Any:
    found = env.get_wrapper_attr(name)
    return found(*args, **kwargs) if callable(found) or args or kwargs else found


def call_function(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], env: Any
) -> Any:
    return function(env, *args, **kwargs)


def get_attribute(name: str, env: Any) -> Any:
    return env.get_wrapper_attr(name)


def set_attribute(name: str, value: Any, env: Any) -> None:
    env.set_wrapper_attr(name, value)
