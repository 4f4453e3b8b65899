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
    A call that is refused with `UsageError` changes nothing. All calls are thread-safe.

    Attributes:
        num_envs: How many envs there are.
        observation_space: The first env's. The others' have the same shapes and dtypes.
        action_space: Likewise. Each env's actions are checked against its own.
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
        """Ask for resets, of all envs by default, and return. This is legal at any time.

        A request in flight still runs, but its row is dropped and its error becomes a warning.
        An integer `seed` is spread over the envs. A list, of seeds or of `options`, has one
        entry per id.
        """

    @abstractmethod
    def send(self, actions: Any, ids: Ids | None = None) -> None:
        """Ask for steps and return. The actions, one per id, are copied."""

    @abstractmethod
    def recv(self, n: int | None = None, *, timeout: float | None = None) -> Batch:
        """Return the `n` oldest replies, or all that are in flight, in id order.

        When `timeout` runs out the batch is short, perhaps empty, and nothing is lost.
        """

    @abstractmethod
    def reset(
        self, ids: Ids | None = None, *, seed: Seed = None, options: ResetOptions = None
    ) -> Batch:
        """Reset envs and wait for exactly those. The rows are in the order of `ids`."""

    @abstractmethod
    def step(self, actions: Any, ids: Ids | None = None) -> Batch:
        """Step envs and wait for exactly those. The rows are in the order of `ids`.

        If the wait is left by an exception, `recv` has the rows of the healthy envs.
        """

    def snapshot(self, ids: Ids | None = None) -> list[bytes]:
        """Save all that decides each env's future, for `restore`. They must be idle or ended."""
        raise UsageError(_NOT_ON_SEATS)

    def restore(self, snapshots: Snapshots, ids: Ids | None = None, *, seed: Seed = None) -> Batch:
        """Put envs where snapshots were taken, and return the rows that they last gave.

        This is legal at any time, as a reset is. Pass one snapshot for all ids, or a list with one
        each. `seed` gives their generators new seeds. A snapshot holds pickles: trust it as code.
        """
        raise UsageError(_NOT_ON_SEATS)

    @abstractmethod
    def view(self, ids: Ids | None = None, *, autoreset: bool | None = None) -> "Envs":
        """Return some of these envs, numbered from 0, with replies of their own."""

    @abstractmethod
    def close(self) -> None:
        """Close a pool's envs and workers. Closing a view leaves its pool open."""

    @abstractmethod
    def call(
        self, method: str | Callable[..., Any], /, *args: Any, ids: Ids | None = None, **kwargs: Any
    ) -> list[Any]:
        """Call a method by its name, or a function of the env, and return a result per id.

        It runs after any step in flight. A failure fails this call alone, with the env's own
        exception.
        """

    @abstractmethod
    def get_attr(self, name: str, ids: Ids | None = None) -> list[Any]:
        """Return an attribute of each env, from the outermost wrapper that has it."""

    @abstractmethod
    def set_attr(self, name: str, values: Any, ids: Ids | None = None) -> None:
        """Set an attribute where it is, to one of `values` per id. It survives a rebuild."""

    @abstractmethod
    def render(self, ids: Ids | None = None) -> list[Any]:
        """Return what each env's `render` returns."""

    @abstractmethod
    def env(self, i: int) -> gymnasium.Env[Any, Any]:
        """Return one env as a plain `gymnasium.Env`, with no autoreset."""

    def acquire(self) -> AbstractAsyncContextManager["AcquiredEnv"]:
        """For `async with`: wait in line for a free env, and hold it until the block is left.

        An env that is still busy with a cancelled call is not free. One that failed is rebuilt.
        """
        raise UsageError(
            "acquire() is for pools and views. The agents of a seat depend on each other: "
            "play them with stepwell.acollect(), or with the seat's own calls in a thread."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
