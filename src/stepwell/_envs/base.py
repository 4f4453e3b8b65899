"""The public interface of pools, views and seats."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Self

import gymnasium
from gymnasium import Space

from stepwell._batch import Batch
from stepwell._errors import UsageError
from stepwell._pool.arguments import ResetOptions
from stepwell._pool.rows import Ids
from stepwell._pool.snapshots import Snapshots
from stepwell._seeding import Seed

if TYPE_CHECKING:
    from stepwell._aio.env import AcquiredEnv

_NOT_ON_SEATS = (
    "a seat has no snapshots, since its worlds belong to the other seats too. "
    "Use the MultiAgentPool's own snapshot() and restore()."
)


class Envs(ABC):
    """Environments numbered from 0: a pool, a view or a seat. Only stepwell implements it.

    Every request to an env, a reset or an action, gets exactly one reply: a row, or an error.
    In every call, `ids` is a list or an array of distinct envs, and None means all. A call with bad
    arguments, or one that is not legal now, raises `UsageError` and changes nothing. All calls are
    thread-safe, and leaving a `with` block calls `close`.

    Attributes:
        num_envs: How many envs there are.
        observation_space: The first env's. The others' have the same shapes and dtypes.
        action_space: The first env's. Each env's actions are checked against its own.
        autoreset: Whether an env whose episode ends is reset in the same step.
        render_mode: The first env's.
        metadata: The first env's.
    """

    num_envs: int
    observation_space: Space[Any]
    action_space: Space[Any]
    autoreset: bool
    render_mode: str | None
    metadata: dict[str, Any]

    @abstractmethod
    def async_reset(
        self, ids: Ids | None = None, *, seed: Seed = None, options: ResetOptions = None
    ) -> None:
        """Ask for resets as `reset` does, and return at once. `recv` has the rows."""

    @abstractmethod
    def send(self, actions: Any, ids: Ids | None = None) -> None:
        """Ask for steps as `step` does, and return at once. `recv` has the rows."""

    @abstractmethod
    def recv(self, n: int | None = None, *, timeout: float | None = None) -> Batch:
        """Wait for replies to `send` and `async_reset`, and return their rows in id order.

        Args:
            n: How many of the oldest replies to take, at most. By default all that are in flight.
            timeout: Seconds. Then the batch is short, perhaps empty, and no reply is lost.

        Raises:
            UsageError: Nothing is in flight, and there is no `timeout`.
            EnvError: Envs failed, and `on_error` did not bring them back. Reset its `ids`. The next
                `recv` has the rows of the others.
        """

    @abstractmethod
    def reset(
        self, ids: Ids | None = None, *, seed: Seed = None, options: ResetOptions = None
    ) -> Batch:
        """Reset envs, wait for exactly those, and return their rows in the order of `ids`.

        This is legal at any time, and builds a failed env again. A request in flight still runs,
        but its row is dropped and its error becomes a warning.

        Args:
            ids: Which envs to reset. By default all.
            seed: An integer, from which each env gets a seed of its own, or a list with one per id.
            options: For the envs' own `reset`: a dict for all, or a list with one per id.

        Raises:
            EnvError: Envs failed, and `on_error` did not bring them back. Reset its `ids`. The next
                `recv` has the rows of the others.
        """

    @abstractmethod
    def step(self, actions: Any, ids: Ids | None = None) -> Batch:
        """Step envs, wait for exactly those, and return their rows in the order of `ids`.

        Args:
            actions: An array, a list or a CPU tensor with one action per id, which is copied. For
                a `Dict` or `Tuple` space it may also be that structure, with an array per leaf.
            ids: Which envs to step. By default all.

        Raises:
            UsageError: An action does not fit its space, or an env is busy or needs a reset.
            EnvError: Envs failed, and `on_error` did not bring them back. Reset its `ids`. The next
                `recv` has the rows of the others.
        """

    def snapshot(self, ids: Ids | None = None) -> list[bytes]:
        """Return, for each env, the bytes of all that decides its future. See `restore`.

        Raises:
            UsageError: An env is busy, has failed or was never reset; it cannot be copied, and the
                pool has no `journal`; or this is a seat, whose `MultiAgentPool` has the call.
        """
        raise UsageError(_NOT_ON_SEATS)

    def restore(self, snapshots: Snapshots, ids: Ids | None = None, *, seed: Seed = None) -> Batch:
        """Put envs where snapshots were taken, and return the rows that they last gave.

        This is legal at any time, as a reset is. A snapshot holds pickles: trust it as code.

        Args:
            snapshots: One for all ids, or a list with one per id, from any pool of the same env.
            ids: Which envs to restore. By default all.
            seed: New seeds for their generators, as for `reset`, so that branches differ.

        Raises:
            UsageError: A snapshot is damaged, too new or of another env; or this is a seat.
        """
        raise UsageError(_NOT_ON_SEATS)

    @abstractmethod
    def view(self, ids: Ids | None = None, *, autoreset: bool | None = None) -> "Envs":
        """Return some of these envs, numbered from 0, with replies of their own.

        Give one to each thread. `autoreset` is by default this object's.
        """

    @abstractmethod
    def close(self) -> None:
        """Close a pool's envs and workers. Closing a view leaves its pool open."""

    @abstractmethod
    def call(
        self, method: str | Callable[..., Any], /, *args: Any, ids: Ids | None = None, **kwargs: Any
    ) -> list[Any]:
        """Call a method of each env in its worker, and return a result per id.

        `method` is a name, other than "step", "reset" and "close", or a function that takes the
        env before `args` and `kwargs`. It runs after any step in flight. If it raises, so does
        this call, with the env's own exception, and the env needs no reset.
        """

    @abstractmethod
    def get_attr(self, name: str, ids: Ids | None = None) -> list[Any]:
        """Return an attribute of each env, from the outermost wrapper that has it.

        An env that lacks it raises `AttributeError`. To change it, use `set_attr`.
        """

    @abstractmethod
    def set_attr(self, name: str, values: Any, ids: Ids | None = None) -> None:
        """Set an attribute of each env, on the wrapper or env that has it.

        `values` has one entry per id. An env that is built again gets its value again.
        """

    @abstractmethod
    def render(self, ids: Ids | None = None) -> list[Any]:
        """Return what each env's `render` returns. Set `render_mode` in the pool's `env_kwargs`."""

    @abstractmethod
    def env(self, i: int) -> gymnasium.Env[Any, Any]:
        """Return env `i` as a `gymnasium.Env`, with no autoreset. Closing it leaves the pool open.

        Its other public attributes are read from the real env, and set there.
        """

    def acquire(self) -> AbstractAsyncContextManager["AcquiredEnv"]:
        """For `async with`: wait in line for a free env, and hold it until the block is left.

        The env has `id`, and the coroutines `reset`, `step`, `call`, `snapshot` and `restore`. One
        that is still busy with a cancelled call is not free, and one that failed is built again.

        Raises:
            UsageError: This is a seat, or the backend is "inline".
        """
        raise UsageError(
            "acquire() is for pools and views. The agents of a seat depend on each other: "
            "play them with stepwell.acollect(), or with the seat's own calls in a thread."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
