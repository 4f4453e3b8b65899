"""The env that `acquire` gives: it checks the arguments of each call, and asks the bridge."""

import copy
from asyncio import gather, get_running_loop, to_thread
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np

from stepwell._aio.bridge import Bridge, bridge_of
from stepwell._aio.leases import Lease
from stepwell._aio.requests import Acquire, CallRequest, LeaseRequest, Release, RowRequest
from stepwell._batch import columns_of, layout_of, step_result
from stepwell._errors import UsageError
from stepwell._pool.arguments import Options, ResetOptions, Seeds, check_type
from stepwell._pool.calls import PendingCall, function_of, open_result
from stepwell._pool.driver import Driver
from stepwell._pool.origin import Origin
from stepwell._pool.rows import Ids, Scope
from stepwell._pool.snapshots import PendingSnapshots, Snapshots
from stepwell._seeding import Seed
from stepwell._transport.messages import Op
from stepwell._values.pickling import seal

_UNCHANGING = int, float, str, np.number


class ViewState(Protocol):
    """The pool or view whose envs are acquired. A reference to it keeps its pool open."""

    driver: Driver
    scope: Scope
    origin: Origin
    num_envs: int

    def reset_arguments(
        self, ids: Ids | None, seed: Seed, options: ResetOptions
    ) -> tuple[Seeds, Options]: ...
    def restore_arguments(
        self, snapshots: Snapshots, ids: Ids | None, seed: Seed
    ) -> tuple[Seeds, Options]: ...


def check_not_inline(backend: str, what: str) -> None:
    if backend == "inline":
        raise UsageError(
            f"{what} cannot be used with backend='inline', whose envs run in the calling thread "
            "and would block the event loop. Use backend='thread' or 'process'."
        )


class Holding:
    """An `async with` block's claim to an env. Leaving never awaits, so it cannot be cancelled."""

    __slots__ = ("_bridge", "_request", "_view")

    def __init__(self, view: ViewState) -> None:
        self._view, self._bridge = view, bridge_of(view.driver)
        self._request: Acquire | None = None

    async def __aenter__(self) -> "AcquiredEnv":
        if self._request is not None:
            raise UsageError("this acquire() is in use already. Call it anew for each block.")
        self._request = request = _ask_for_env(self._view, self._bridge)
        try:
            await request.future
            return AcquiredEnv(self._view, self._bridge, request.lease)
        except BaseException:
            self._request = None
            _give_back(request, self._bridge)
            raise

    async def __aexit__(self, *exception: object) -> None:
        if (request := self._request) is not None:
            self._request = None
            _give_back(request, self._bridge)


@asynccontextmanager
async def holding_all(view: ViewState) -> AsyncIterator[None]:
    """Hold all envs. They are asked for in one turn, so two such blocks cannot deadlock."""
    bridge, requests = bridge_of(view.driver), []
    try:
        for _ in range(view.num_envs):
            requests.append(_ask_for_env(view, bridge))
        await gather(*(request.future for request in requests))
        yield
    finally:
        for request in requests:
            _give_back(request, bridge)


def _ask_for_env(view: ViewState, bridge: Bridge) -> Acquire:
    view.scope.check_open()
    request = Acquire(Lease(view.scope), get_running_loop().create_future())
    bridge.post(request, get_running_loop())
    return request


def _give_back(request: Acquire, bridge: Bridge) -> None:
    request.lease.is_over = True
    bridge.post(Release(request.lease), request.future.get_loop())


class AcquiredEnv:
    """One env, with no autoreset, for the length of an `async with` block.

    A call that is cancelled may still reach the env. Its reply reaches nobody, and the next call
    runs after it.

    Attributes:
        id: Its number in the pool or view that it came from.
    """

    def __init__(self, view: ViewState, bridge: Bridge, lease: Lease) -> None:
        self.id = view.scope.ids_by_row[lease.row]
        self._view, self._bridge, self._lease = view, bridge, lease
        self._takes_tuples = type(view.driver.action_layout.tree) is tuple
        self._awaits_row = False
        self._new_future = get_running_loop().create_future

    async def reset(
        self, *, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Begin an episode, and return its observation and info. A failed env is built again.

        `seed` and `options` reach the env's own `reset` as they are.
        """
        check_type(options, "options", Mapping, "a dict")
        arguments = self._view.reset_arguments([self.id], _listed(seed), options)
        return await self._begin(Op.RESET, *arguments)

    async def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Return `(obs, reward, terminated, truncated, info)` of one step. The action is copied.

        After an `EnvError` the env needs a reset. A step that `on_error` has cut sets
        `info["interrupted"]`.
        """
        action = copied(tuple(action) if self._takes_tuples else action)
        batch, place = await self._exchange(
            RowRequest(self._lease, self._new_future(), Op.STEP, action)
        )
        return layout_of(batch).copy_of_row(columns_of(batch), place), *step_result(batch, place)

    async def call(self, method: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a method by its name, or a function of the env, as the pool's `call` does."""
        function, what = function_of(method, args, kwargs)
        driver, rows = self._view.driver, self._lease.scope.select([self.id])
        post = partial(driver.queries.call, rows, [seal(function, what, remote=driver.remote)])
        call = await self._ask(CallRequest(self._lease, self._new_future(), post))
        return open_result(call.results[self._lease.row], self.id, what)

    async def snapshot(self) -> bytes:
        """Save all that decides the env's future, for `restore` here or in any other env."""
        posted: list[PendingSnapshots] = []
        scope = self._view.scope

        def post() -> PendingCall:
            posted.append(self._view.driver.queries.snapshot(scope, scope.select([self.id])))
            return posted[0].call

        await self._ask(CallRequest(self._lease, self._new_future(), post))
        return (await to_thread(posted[0].result))[0]

    async def restore(
        self, snapshot: bytes, *, seed: int | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Put the env where `snapshot` was taken, and return the observation and info there.

        `seed` gives its generators a new seed, so that branches differ.
        """
        read = partial(self._view.restore_arguments, snapshot, [self.id], _listed(seed))
        return await self._begin(Op.RESTORE, *await to_thread(read))

    def __repr__(self) -> str:
        return f"<env {self.id} of {self._view.num_envs} x {self._view.origin.env!r:.80}>"

    async def _begin(self, op: Op, seeds: Seeds, options: Options) -> tuple[Any, dict[str, Any]]:
        seed, own = seeds[0] if seeds else None, options[0] if options else None
        request = RowRequest(self._lease, self._new_future(), op, None, seed, own)
        batch, place = await self._exchange(request)
        return layout_of(batch).copy_of_row(columns_of(batch), place), batch.infos[place]

    async def _exchange(self, request: RowRequest) -> Any:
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

    def _ask(self, request: LeaseRequest) -> Any:
        if self._lease.is_over:
            raise UsageError(
                f"env {self.id} was given back when its `async with` block ended. "
                "Use it within the block, or acquire another."
            )
        self._view.scope.check_open()
        self._bridge.post(request, request.future.get_loop())
        return request.future


def copied(action: Any) -> Any:
    """Copy an action, since another coroutine may refill its array before it is sent."""
    if isinstance(action, _UNCHANGING):
        return action
    if type(action) is list:
        return list(map(copied, action))
    try:
        return copy.deepcopy(action)
    except Exception:  # If the pool cannot send it either, it says why.
        return action


def _listed(seed: int | None) -> list[int | None] | None:
    """Put a seed in a list, so that it reaches the env unchanged."""
    return None if seed is None else [seed]
