"""Lets plain code call an env's `async def` methods.

An ordinary wrapper, such as the time limit of `gymnasium.make`, needs the result of the call
beneath it and cannot await one. So each such method is replaced by one that waits for its result.
"""

import inspect
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from stepwell._errors import UsageError
from stepwell._state.attributes import own_attribute

if TYPE_CHECKING:  # Few envs need these, and every worker would pay for the import.
    import asyncio
    from concurrent.futures import Future

Work: TypeAlias = Coroutine[Any, Any, Any]

_METHODS = ("reset", "step", "seed", "state", "last", "observe")  # Adapters call the last four.
_LIBRARIES = ("gymnasium", "gym", "pettingzoo", "gem", "textarena")
_STRETCHES = 4  # A stream may await a thousand times in one call.

_wait: ContextVar[Callable[[Work], Any] | None] = ContextVar("wait", default=None)


class waiting_by:
    """Within this block, `wait` gets the result of a method that was made to block.

    It is no generator, whose finalizer could swallow a Ctrl-C.
    """

    def __init__(self, wait: Callable[[Work], Any] | None) -> None:
        self._waiter = wait

    def __enter__(self) -> None:
        self._token = _wait.set(self._waiter)

    def __exit__(self, *exception: object) -> None:
        _wait.reset(self._token)


class _Blocking:
    """In place of an `async def` method. To the env's own coroutines it still is one."""

    def __init__(self, method: Callable[..., Work]) -> None:
        self.__wrapped__ = method

    @property
    def __func__(self) -> Any:
        return getattr(self.__wrapped__, "__func__", None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        work, wait = self.__wrapped__(*args, **kwargs), _wait.get()
        with waiting_by(None):
            return wait(work) if wait else work


def between_awaits(run: Callable[[Callable[[], Any]], Any], call: Callable[[], Any]) -> Any:
    """Make a call of an async env, and have `run` run its first stretches between two awaits."""
    wait = _wait.get()

    async def in_stretches(work: Work) -> Any:
        return await _Stretches(work, run)

    with waiting_by(wait and (lambda work: wait(in_stretches(work)))):
        return call()


class _Stretches:
    """Stands in for a coroutine, also to whoever takes its stack."""

    def __init__(self, work: Work, run: Callable[[Callable[[], Any]], Any]) -> None:
        self._work, self._runs = work, [run] * _STRETCHES

    def __await__(self) -> Any:
        return self

    def __next__(self) -> Any:
        resume = partial(self._work.send, None)
        return self._runs.pop()(resume) if self._runs else resume()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def make_blocking(env: Any) -> bool:
    """Let plain code call the env's `async def` methods. Return whether it has any."""
    is_async, all_layers = False, list(layers(env))
    for name in _METHODS:
        for layer in all_layers:
            method = own_attribute(layer, name)
            method = getattr(type(layer), name, None) if method is None else method
            if isinstance(method, _Blocking) or inspect.iscoroutinefunction(method):
                is_async = True
                if not isinstance(method, _Blocking):
                    _replace(layer, name)
                break
    return is_async


def _replace(layer: Any, name: str) -> None:
    if not hasattr(layer, "__dict__"):
        kind = type(layer).__name__
        raise UsageError(f"{kind}.{name} is `async def`, so {kind} cannot have __slots__.")
    vars(layer)[name] = _Blocking(getattr(layer, name))


def layers(env: Any) -> Iterator[Any]:
    """Yield an env and what it wraps. Stop at other holders, which may await it themselves."""
    while env is not None:
        yield env
        names = ("_real", "env", "aec_env") if _is_wrapper(type(env)) else ("_real",)
        inner = [own_attribute(env, name) for name in names]
        env = next((each for each in inner if each is not None), None)


def _is_wrapper(kind: type) -> bool:
    return any(
        "wrapper" in base.__name__.lower() and base.__module__.partition(".")[0] in _LIBRARIES
        for base in kind.__mro__
    )


def run_for(over: "asyncio.Future[Future[Any]]", work: Callable[[], Any]) -> None:
    """Work in this thread for another's event loop. `over` gets the outcome, as a finished future.

    Passed on bare, a `StopIteration` would never arrive, and a `TimeoutError` lose its traceback.
    """
    from concurrent.futures import Future

    outcome: Future[Any] = Future()
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)
    with suppress(RuntimeError):  # The loop is closed.
        over.get_loop().call_soon_threadsafe(over.set_result, outcome)


async def settled(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result
