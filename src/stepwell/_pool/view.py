"""The public calls on some of a pool's envs: check the arguments, take a turn, ask the exchange."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

from stepwell._batch import Batch
from stepwell._errors import UsageError
from stepwell._pool.arguments import check_count, check_seconds, check_view, seal_options
from stepwell._pool.calls import open_result
from stepwell._pool.envs import Envs
from stepwell._pool.exchange import Actions, Exchange
from stepwell._pool.origin import Origin
from stepwell._pool.rows import Ids, Rows, Scope
from stepwell._seeding import Seed, seeds_for
from stepwell._transport.actions import ActionChecker
from stepwell._transport.messages import Description
from stepwell._transport.pickling import Sealed, seal
from stepwell._transport.spaces import Array, Layout, count_nonzero


class View(Envs):
    # For adapters with next-step autoreset: the action for an env that has ended resets it.
    _resets_ended = False

    def __init__(
        self,
        exchange: Exchange,
        numbers: Array,
        description: Description,
        origin: Origin,
        autoreset: bool,
        parent: "View | None",
    ) -> None:
        self.num_envs = len(numbers)
        self.observation_space = description.observation_space
        self.action_space = description.action_space
        self.render_mode, self.metadata = description.render_mode, description.metadata
        self.autoreset = autoreset
        self._exchange, self._crew = exchange, exchange.crew
        self._description, self._origin = description, origin
        self._parent = parent  # A pool that nobody refers to is closed.
        self._remote = exchange.crew.backend.remote
        self._action_layout = Layout(description.action_space)
        self._checker = ActionChecker(self._action_layout)
        with self._crew.turn():
            self._crew.check_open()
            self._scope = Scope(numbers, self._crew.blocks, exchange.ledger.new_number())

    def async_reset(
        self, ids: Ids | None = None, *, seed: Seed = None, options: dict[str, Any] | None = None
    ) -> None:
        rows = self._scope.select(ids)
        seeds, sealed = self._reset_arguments(rows, seed, options)
        with self._crew.turn() as turn:
            self._crew.check_open()
            self._exchange.post_reset(rows, self._scope.owner, seeds, sealed, True)
            self._exchange.flush(turn, self._scope, rows)

    def send(self, actions: Any, ids: Ids | None = None) -> None:
        rows = self._scope.select(ids)
        checked = self._check_actions(rows, actions)
        with self._crew.turn() as turn:
            self._crew.check_open()
            self._post_step(rows, self._scope.owner, checked, True)
            self._exchange.flush(turn, self._scope, rows)

    def recv(self, n: int | None = None, *, timeout: float | None = None) -> Batch:
        self._scope.check_open()
        most = None if n is None else check_count(n, "n")
        seconds = check_seconds(timeout, "timeout", zero_allowed=True)
        with self._crew.turn() as turn:
            self._crew.check_open()
            return self._exchange.receive(turn, self._scope, most, seconds)

    def reset(
        self, ids: Ids | None = None, *, seed: Seed = None, options: dict[str, Any] | None = None
    ) -> Batch:
        rows, exchange = self._scope.select(ids), self._exchange
        seeds, sealed = self._reset_arguments(rows, seed, options)
        with self._crew.turn() as turn:
            self._crew.check_open()
            owner = exchange.ledger.new_number()
            exchange.post_reset(rows, owner, seeds, sealed, False)
            return exchange.await_rows(turn, self._scope, rows, owner)

    def step(self, actions: Any, ids: Ids | None = None) -> Batch:
        rows, exchange = self._scope.select(ids), self._exchange
        checked = self._check_actions(rows, actions)
        with self._crew.turn() as turn:
            self._crew.check_open()
            owner = exchange.ledger.new_number()
            self._post_step(rows, owner, checked, False)
            return exchange.await_rows(turn, self._scope, rows, owner)

    def view(self, ids: Ids | None = None, *, autoreset: bool | None = None) -> Envs:
        numbers = self._scope.select(ids).numbers
        autoreset = check_view(len(numbers), autoreset, self.autoreset)
        return View(self._exchange, numbers, self._description, self._origin, autoreset, self)

    def close(self) -> None:
        with self._crew.turn():
            self._scope.closed = True
            self._crew.switchboard.wake_all()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.num_envs} x {self._origin.env!r:.80}>"

    def __reduce__(self) -> Any:
        raise UsageError(
            "a pool cannot be pickled or copied: its workers belong to this process. "
            "Make the pool where it is used."
        )

    def _apply(
        self,
        functions: Callable[[Any], Any] | Sequence[Callable[[Any], Any]],
        ids: Ids | None,
        what: str,
        sets: str | None = None,
    ) -> list[Any]:
        rows, exchange = self._scope.select(ids), self._exchange
        if callable(functions):
            sealed = [seal(functions, what, remote=self._remote)] * len(rows.ids)
        else:
            sealed = [seal(function, what, remote=self._remote) for function in functions]
        with self._crew.turn() as turn:
            self._crew.check_open()
            ticket = exchange.ledger.new_number()
            results = exchange.calls.run(turn, self._scope, rows, sealed, ticket, sets)
        return [
            open_result(result, env_id, what)
            for result, env_id in zip(results, rows.ids.tolist(), strict=True)
        ]

    def _advising(self, advice: str) -> Self:
        self._scope.advice = advice
        return self

    def _reset_arguments(
        self, rows: Rows, seed: Seed, options: dict[str, Any] | None
    ) -> tuple[Sequence[int | None], Sealed[dict[str, Any]] | None]:
        seeds = seeds_for(seed, rows.numbers.tolist())
        if not self._origin.source.takes_seeds and any(each is not None for each in seeds):
            raise UsageError(
                f"{self._origin.env!r} takes no seed at a reset. "
                "Pass the seed to the pool, and seed=None here."
            )
        return seeds, seal_options(options, remote=self._remote)

    def _post_step(self, rows: Rows, owner: int, actions: Actions, eager: bool) -> None:
        exchange = self._exchange
        if self._resets_ended and count_nonzero(ended := exchange.ledger.ended(rows.index)):
            exchange.post_steps_and_resets(rows, owner, rows, actions, ended, None, eager)
        else:
            exchange.post_step(rows, owner, actions, self.autoreset, eager)

    def _send_or_reset(
        self, ids: Array, actions: Any, resetting: Array, seeds: Sequence[int] | None
    ) -> None:
        """For collectors: `send` for some rows of a batch and `async_reset` for the others.

        The view has no autoreset. `actions` leave out the rows of the mask `resetting`.
        """
        rows, acting = self._scope.select(ids), self._scope.unchecked(ids[~resetting])
        checked = self._check_actions(acting, actions)
        with self._crew.turn() as turn:
            self._crew.check_open()
            self._exchange.post_steps_and_resets(
                rows, self._scope.owner, acting, checked, resetting, seeds, True
            )
            self._exchange.flush(turn, self._scope, rows)

    def _check_actions(self, rows: Rows, actions: Any) -> Actions:
        columns = self._checker.columns(actions, rows.ids)
        if not self._action_layout.has_pickled:
            return columns, None
        by_row = zip(*(column for column in columns if column.dtype.kind == "O"), strict=True)
        objects = [list(row) if self._remote else copy.deepcopy(list(row)) for row in by_row]
        return (
            [column for column in columns if column.dtype.kind != "O"],
            [seal(row, "an action", remote=self._remote) for row in objects],
        )
