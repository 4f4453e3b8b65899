"""The env that `acquire` gives: it checks the arguments of each call, and asks the relay."""

import copy
from asyncio import get_running_loop
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from stepwell._batch import Batch
from stepwell._errors import UsageError
from stepwell._pool.aio.leases import Lease
from stepwell._pool.aio.relay import relay_of
from stepwell._pool.aio.requests import Acquire, Apply, Release, Request, Row
from stepwell._pool.calls import function_of, open_result
from stepwell._pool.envs import as_batch, step_result
from stepwell._transport.messages import Op
from stepwell._transport.pickling import seal

if TYPE_CHECKING:
    from stepwell._pool.view import View


def check_not_inline(backend: str, what: str) -> None:
    if backend == "inline":
        raise UsageError(
            f"{what} cannot be used with backend='inline', whose envs run in the calling thread "
            "and would block the event loop. Use backend='thread' or 'process'."
        )


@asynccontextmanager
async def holding(view: "View", count: int) -> AsyncIterator[list[Lease]]:
    """So many envs. They are asked for in one turn, so two holders never wait for each other."""
    view._driver.check_open()
    view._scope.check_open()
    relay, loop = relay_of(view._driver), get_running_loop()
    requests = [Acquire(Lease(view._scope), loop.create_future()) for _ in range(count)]
    try:
        for request in requests:
            relay.post(request)
        for request in requests:
            await request.future
        yield [request.lease for request in requests]
    finally:  # Nothing here awaits, so no cancellation can keep an env from going back.
        for request in requests:
            request.lease.is_over = True
            relay.post(Release(request.lease, request.future))


@asynccontextmanager
async def acquiring(view: "View") -> AsyncIterator["AcquiredEnv"]:
    async with holding(view, 1) as (lease,):
        yield AcquiredEnv(view, lease)


class AcquiredEnv:
    """One env, with no autoreset, for the length of an `async with` block.

    A call that is cancelled may still reach the env. Its reply reaches nobody, and the next call
    runs after it.

    Attributes:
        id: Its number in the pool or view that it came from.
    """

    def __init__(self, view: "View", lease: Lease) -> None:
        self.id = view._scope.ids_by_row[lease.row]
        self._view, self._relay, self._lease = view, relay_of(view._driver), lease
        self._rows = view._scope.select([self.id])
        self._awaits_row = False
        self._new_future = get_running_loop().create_future

    async def reset(
        self, *, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Begin an episode, and return its observation and info. A failed env is built again."""
        seeds, sealed = self._view._reset_arguments([self.id], [seed], [options])
        assert seeds and sealed  # noqa: PT018
        return await self._begin(Op.RESET, seeds[0], sealed[0])

    async def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """As Gymnasium's. The action is copied."""
        view, rows = self._view, self._rows
        actions = as_batch(view.action_space, action)
        columns = view._driver.checker.columns(actions, rows.ids, None, rows.numbers)
        if view._driver.board.action_layout.has_pickled:
            with suppress(Exception):  # What cannot be copied is refused when it is sent.
                columns = copy.deepcopy(columns)
        batch, place = await self._exchange(Row(self._lease, self._new_future(), Op.STEP, columns))
        return _observation(batch, place), *step_result(batch, place)

    async def call(self, method: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a method by its name, or a function of the env, as the pool's `call` does."""
        function, what = function_of(method, args, kwargs)
        sealed = seal(function, what, remote=self._view._driver.remote)
        result = await self._ask(Apply(self._lease, self._new_future(), sealed))
        return open_result(result, self.id, what)

    def __repr__(self) -> str:
        return f"<env {self.id} of {self._view!r}>"

    async def _begin(self, op: Op, seed: int | None, options: Any) -> tuple[Any, dict[str, Any]]:
        request = Row(self._lease, self._new_future(), op, None, seed, options)
        batch, place = await self._exchange(request)
        return _observation(batch, place), batch.infos[place]

    async def _exchange(self, request: Row) -> Any:
        if self._awaits_row:
            raise UsageError(
                f"env {self.id} is busy: another coroutine awaits its step or reset. "
                "Give each coroutine its own env, from acquire()."
            )
        try:
            self._awaits_row = True
            return await self._ask(request)
        finally:
            self._awaits_row = False

    def _ask(self, request: Request) -> Any:
        if self._lease.is_over:
            raise UsageError(
                f"env {self.id} was given back when its `async with` block ended. "
                "Use it within the block, or acquire another."
            )
        self._view._driver.check_open()
        self._lease.scope.check_open()
        self._relay.post(request)
        return request.future


def _observation(batch: Batch, place: int) -> Any:
    """A copy, or whoever keeps it would keep the other envs' too."""
    return batch._layout.row([column[place : place + 1].copy() for column in batch._columns], 0)
