"""The public calls on some of a pool's envs: they check their arguments, and ask the driver."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from stepwell._batch import Batch
from stepwell._envs.base import Envs
from stepwell._envs.common import CommonCalls
from stepwell._envs.internals import Functions, PoolInternals
from stepwell._errors import UsageError
from stepwell._pool.arguments import (
    Options,
    ResetOptions,
    Seeds,
    check_count,
    check_seconds,
    check_view,
    seal_options,
)
from stepwell._pool.calls import Reading, open_result
from stepwell._pool.driver import Driver
from stepwell._pool.faults import Fault
from stepwell._pool.origin import Origin
from stepwell._pool.rows import Ids, Scope
from stepwell._pool.snapshots import Snapshots
from stepwell._pool.standing import standing_rows
from stepwell._seeding import Seed, seeds_for
from stepwell._transport.messages import Description, Op, Spaces, step_op
from stepwell._values.pickling import seal
from stepwell._values.spaces import Array

if TYPE_CHECKING:
    from stepwell._aio.env import AcquiredEnv

NOT_PICKLED = (
    "a pool cannot be pickled or copied: its workers belong to this process. "
    "Make the pool where it is used."
)


class View(CommonCalls):
    _internals: "ViewInternals"

    def __init__(self, internals: "ViewInternals") -> None:
        self._internals, self._driver, self._scope = internals, internals.driver, internals.scope
        self.num_envs = internals.num_envs
        self.observation_space = internals.observation_space
        self.action_space = internals.action_space
        self.render_mode, self.metadata = internals.description.render_mode, internals.metadata

    @property
    def autoreset(self) -> bool:
        return self._internals.op is Op.STEP_WITH_AUTORESET

    @autoreset.setter
    def autoreset(self, autoreset: bool) -> None:
        self._internals.op = step_op(autoreset)

    def async_reset(
        self, ids: Ids | None = None, *, seed: Seed = None, options: ResetOptions = None
    ) -> None:
        arguments = self._internals.reset_arguments(ids, seed, options)
        self._internals.submit(ids, Op.RESET, None, None, *arguments)

    def send(self, actions: Any, ids: Ids | None = None) -> None:
        self._internals.submit(ids, self._internals.op, actions, None, None, None)

    def recv(self, n: int | None = None, *, timeout: float | None = None) -> Batch:
        most = None if n is None else check_count(n, "n")
        seconds = None if timeout is None else check_seconds(timeout, "timeout", zero_allowed=True)
        return self._driver.receive(self._scope, most, seconds)

    def reset(
        self, ids: Ids | None = None, *, seed: Seed = None, options: ResetOptions = None
    ) -> Batch:
        arguments = self._internals.reset_arguments(ids, seed, options)
        return self._driver.exchange(self._scope, ids, Op.RESET, None, *arguments)

    def step(self, actions: Any, ids: Ids | None = None) -> Batch:
        return self._driver.exchange(self._scope, ids, self._internals.op, actions, None, None)

    def snapshot(self, ids: Ids | None = None) -> list[bytes]:
        pending = self._driver.queries.snapshot(self._scope, self._scope.select(ids))
        self._driver.queries.wait(self._scope, pending.call, pending.rows)
        return pending.result()

    def restore(self, snapshots: Snapshots, ids: Ids | None = None, *, seed: Seed = None) -> Batch:
        arguments = self._internals.restore_arguments(snapshots, ids, seed)
        return self._driver.exchange(self._scope, ids, Op.RESTORE, None, *arguments)

    def view(self, ids: Ids | None = None, *, autoreset: bool | None = None) -> Envs:
        numbers = self._scope.select(ids).numbers
        op = step_op(check_view(len(numbers), autoreset, self.autoreset))
        return self._internals.fixed_view(op, ids)

    def acquire(self) -> AbstractAsyncContextManager["AcquiredEnv"]:
        # Importing asyncio would slow the start of every program that has no use for it.
        from stepwell._aio.env import Holding, check_not_inline

        check_not_inline(self._internals.origin.backend, "acquire()")
        return Holding(self._internals)

    def close(self) -> None:
        self._scope.closed = True
        self._driver.wake()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.num_envs} x {self._internals.origin.env!r:.80}>"

    def __reduce__(self) -> Any:
        raise UsageError(NOT_PICKLED)


class ViewInternals(PoolInternals):
    """The state of a pool or a view. `op` is what its `step` and `send` ask of an env."""

    def __init__(
        self,
        driver: Driver,
        scope: Scope,
        description: Description,
        origin: Origin,
        op: Op,
        parent: "ViewInternals | None" = None,
    ) -> None:
        numbers = scope.all.numbers
        self.num_envs = len(numbers)
        usual = Spaces(description.observation_space, description.action_space)
        own = driver.own_spaces
        self.observation_space, self.action_space = first = own.get(int(numbers[0]), usual)
        spaces = (own.get(number, usual) for number in (numbers.tolist() if own else ()))
        self.own_action_spaces = {
            i: each.action_space for i, each in enumerate(spaces) if each is not first
        }
        self.driver, self.scope, self.op = driver, scope, op
        self.description, self.metadata, self.origin = description, description.metadata, origin
        self._parent = parent  # A pool is closed when nothing refers to its internals any more.

    def apply(
        self, functions: Functions, ids: Ids | None, what: str, sets: str | None = None
    ) -> list[Any]:
        rows, remote = self.scope.select(ids), self.driver.remote
        if callable(functions):
            sealed = [seal(functions, what, remote=remote)] * len(rows.ids)
        else:
            sealed = [seal(function, what, remote=remote) for function in functions]
        call = self.driver.queries.call(rows, sealed, sets, isinstance(functions, Reading))
        self.driver.queries.wait(self.scope, call, rows)
        call.raise_faults(self.scope)
        return [
            open_result(call.results[row], env_id, what)
            for row, env_id in zip(rows.numbers.tolist(), rows.ids.tolist(), strict=True)
        ]

    def set_advice(self, advice: str) -> None:
        self.scope.advice = advice
        self.scope.advice_if_replaced = "Reset to go on."

    def fixed_view(self, op: Op, ids: Ids | None = None) -> View:
        scope = self.scope.part(ids)
        return View(ViewInternals(self.driver, scope, self.description, self.origin, op, self))

    def send_or_reset(
        self,
        ids: Array,
        actions: Any,
        resetting: Array,
        seeds: Seeds,
        options: Sequence[Mapping[str, Any] | None] | None = None,
    ) -> None:
        sealed = options and seal_options(list(options), len(options), remote=self.driver.remote)
        self.submit(ids, self.op, actions, resetting, seeds, sealed or None)

    def submit(
        self,
        ids: Ids | None,
        op: Op,
        actions: Any,
        resetting: Array | None,
        seeds: Seeds,
        options: Options,
    ) -> None:
        driver, scope = self.driver, self.scope
        rows = driver.submit(scope, ids, op, actions, resetting, seeds, options, scope.owner, True)
        driver.flush(scope, rows)

    def reset_arguments(
        self, ids: Ids | None, seed: Seed, options: ResetOptions
    ) -> tuple[Seeds, Options]:
        if seed is None and options is None:
            return None, None
        numbers = self.scope.select(ids).numbers.tolist()
        seeds = seeds_for(seed, numbers)
        if not self.origin.source.takes_seeds and any(each is not None for each in seeds):
            raise UsageError(
                f"{self.origin.env!r} takes no seed at a reset. "
                "Pass the seed to the pool, and seed=None here."
            )
        return seeds, seal_options(options, len(numbers), remote=self.driver.remote)

    def restore_arguments(
        self, snapshots: Snapshots, ids: Ids | None, seed: Seed
    ) -> tuple[Seeds, Options]:
        rows = self.scope.select(ids)
        saved = self.driver.queries.codec.decode_all(snapshots, rows, with_seed=seed is not None)
        return self.reset_arguments(ids, seed, None)[0], saved

    def recv_at_least(self, n: int) -> Batch:
        return self.driver.receive(self.scope, n, None, or_more=True)

    def recv_unless(self, until: Callable[[], bool]) -> Batch:
        return self.driver.receive(self.scope, None, None, or_more=True, until=until)

    def fault_of(self, world: int) -> tuple[Fault, bool]:
        numbers = self.scope.all.numbers
        fault = self.driver.states.faults[numbers.item(world)]
        # A culprit in another view could strike for ever, so its victims count as if they were it.
        is_bystander = fault.failure is None and fault.culprit in np.delete(numbers, world).tolist()
        return fault, not is_bystander

    def usage(self) -> object:
        return self.driver.states.tickets[self.scope.all.index].tobytes()

    def standing(self) -> tuple[Batch, Array]:
        batch = standing_rows(self.driver, self.scope)
        return batch, np.setdiff1d(self.scope.all.ids, batch.ids)
