"""An env whose step makes one call, so that calls get a pool's time limits and its hot path.

The action is a pickled request, and the observation the pickled reply. Both lie on the board, and
only what is too long for that travels as a message.
"""

import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import gymnasium
import numpy as np

from stepwell._engines.base import Engine
from stepwell._engines.python.engine import PythonEngine
from stepwell._engines.python.roster import Block
from stepwell._parallel.import_credit import ImportCredit
from stepwell._sources.base import Recipe, Source
from stepwell._transport.messages import Failure, Setter, Unsendable
from stepwell._transport.row_writer import RowWriter
from stepwell._transport.status import Doing
from stepwell._values.pickling import Sealed, dump_result
from stepwell._values.spaces import Array

Outcome: TypeAlias = bytes | Failure | Unsendable  # The bytes are a pickled result.

ROOM = 8192


def outcome_of(call: Callable[[], Any], describe: Callable[[BaseException], Failure]) -> Outcome:
    try:
        result = call()
    except BaseException as error:
        return _made_faithful(describe(error), error)
    try:
        return dump_result(result)
    except Exception as error:
        return Unsendable(f"{type(error).__name__}: {error}")


def _made_faithful(failure: Failure, error: BaseException) -> Failure:
    """Unpickling calls the exception's constructor with `args`, which it may refuse or reword."""
    with suppress(Exception):
        if (copy := failure.exception()) is None or str(copy) != str(error):
            return replace(failure, pickled=dump_result(_WithoutConstructor(error)))
    return failure


class _WithoutConstructor:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> Any:
        return _make_exception, (type(self._error), self._error.args, vars(self._error))


def _make_exception(kind: type[BaseException], args: Any, fields: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(fields)
    return error


class Host(gymnasium.Env[Array, Array]):
    """A request is `(prepare, *arguments)`. `prepare(host, *arguments)` returns the call to make.

    Only that call is timed, less its imports.

    Attributes:
        kept: What one request leaves for the next.
        long_request: Is set by a `call` ahead of the step, where the action has no room for it.
    """

    observation_space = action_space = gymnasium.spaces.Box(0, 255, (ROOM,), np.uint8)

    def __init__(self, writer: RowWriter) -> None:
        self.kept: Any = None
        self.long_request = b""
        self.awaited = writer.awaited
        self._writer, self._imports = writer, ImportCredit(writer)
        self._reply = np.zeros(ROOM, np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, Any]:
        return self._reply, {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """The reward is 0 for a result, and 1 for another outcome. No pickle begins with a 0."""
        request, self.long_request = self.long_request or action.data, b""
        outcome = outcome_of(partial(self._carry_out, request), self._writer.failure)
        reply = outcome if isinstance(outcome, bytes) else pickle.dumps(outcome)
        info = {"reply": reply} if len(reply) > ROOM else {}
        shown = b"\0" if info else reply
        self._reply.data[: len(shown)] = shown
        # Otherwise a death just after this reply would be blamed on the next call.
        self._writer.rest()
        return self._reply, float(reply is not outcome), False, False, info

    def close(self) -> None:
        self.kept = None

    def _carry_out(self, request: bytes | memoryview) -> Any:
        self._writer.begin(Doing.IMPORTING, 0)
        prepare, *arguments = pickle.loads(request)
        call = prepare(self, *arguments)
        self._writer.begin(Doing.STEPPING, 0)
        self._imports.renew()
        try:
            return call()
        finally:
            self._imports.revoke()


def hand_over(request: bytes, host: Host) -> None:
    host.long_request = request


class HostSource(Source):
    """For a pool with one env in each worker."""

    def engine_maker(
        self, rows: range, recipe: Recipe, seeds: Sequence[int | None], *, remote: bool
    ) -> Callable[..., Engine]:
        return _make_engine


def _make_engine(writer: RowWriter, setters: Mapping[int, Mapping[str, Setter]]) -> Engine:
    block = Block([Sealed(partial(Host, writer), remote=False)], seeds=[None], instances={})
    return PythonEngine(block, {}, writer, setters)
