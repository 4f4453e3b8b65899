"""Calls an env whose `reset` or `step` is `async def`, through whatever wrappers it has.

An ordinary wrapper, such as the time limit of `gymnasium.make`, needs the result of the call
beneath it and cannot await one. So such wrappers run in a thread of their own, which sleeps while
the env's coroutine runs in the worker's event loop.
"""

import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import gymnasium

if TYPE_CHECKING:  # Few envs need these, and every worker would pay for the import.
    from asyncio import AbstractEventLoop
    from concurrent.futures import Future

_METHODS = ("reset", "step")


def _layers(env: Any) -> Iterator[Any]:
    yield env
    while isinstance(env, gymnasium.Wrapper):
        env = env.env
        yield env


def _outermost_async_layer(env: Any, name: str) -> Any:
    layers = (each for each in _layers(env) if inspect.iscoroutinefunction(getattr(each, name)))
    return next(layers, None)


def is_async(env: Any) -> bool:
    return any(_outermost_async_layer(env, name) is not None for name in _METHODS)


class AsyncEnv:
    """`watch` is put around each coroutine of the env's."""

    def __init__(
        self,
        env: Any,
        loop: "AbstractEventLoop",
        watch: Callable[[Awaitable[Any]], Awaitable[Any]],
    ) -> None:
        from concurrent.futures import ThreadPoolExecutor

        self.latest: Awaitable[Any] | None = None
        self._env, self._loop, self._watch = env, loop, watch
        self._worker_thread = threading.get_ident()
        self._wrapped: set[str] = set()
        self._thread = ThreadPoolExecutor(1, "stepwell-wrappers")  # Starts when it is first used.
        for name in _METHODS:
            layer = _outermost_async_layer(env, name)
            if layer is not None and layer is not env:
                setattr(layer, name, partial(self._block_on, getattr(layer, name)))
                self._wrapped.add(name)

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        method = partial(getattr(self._env, name), *args, **kwargs)
        if name in self._wrapped:
            return await self._loop.run_in_executor(self._thread, method)
        return await self._watched(method)

    def release(self) -> None:
        self._thread.shutdown(wait=False)

    async def _watched(self, method: Callable[[], Any]) -> Any:
        self.latest = _result_of(method)
        return await self._watch(self.latest)

    def _block_on(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        from asyncio import run_coroutine_threadsafe
        from concurrent.futures import Future

        work = self._watched(partial(method, *args, **kwargs))
        if threading.get_ident() == self._worker_thread:  # The caller's own `call` has led here.
            return self._loop.run_until_complete(work)
        outcome: Future[Any] = Future()
        run_coroutine_threadsafe(_deliver(work, outcome), self._loop)
        return outcome.result()


async def _result_of(method: Callable[[], Any]) -> Any:
    result = method()
    return await result if inspect.isawaitable(result) else result


async def _deliver(work: Awaitable[Any], outcome: "Future[Any]") -> None:
    try:
        outcome.set_result(await work)
    except BaseException as error:  # Left to its task, a SystemExit would stop the event loop.
        outcome.set_exception(error)
