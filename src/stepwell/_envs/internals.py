"""What the rest of stepwell may ask of an `Envs`, besides its public calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeAlias, TypeVar, overload

from gymnasium import Space

from stepwell._batch import Batch
from stepwell._envs.base import Envs
from stepwell._pool.arguments import Options, ResetOptions, Seeds
from stepwell._pool.driver import Driver
from stepwell._pool.faults import Fault
from stepwell._pool.origin import Origin
from stepwell._pool.rows import Ids, Scope
from stepwell._pool.snapshots import Snapshots
from stepwell._seeding import Seed
from stepwell._transport.messages import Description, Op
from stepwell._values.spaces import Array

Functions: TypeAlias = Callable[[Any], Any] | Sequence[Callable[[Any], Any]]


class Outline(ABC):
    """What one needs to know of some envs to choose their actions and to record their episodes.

    Attributes:
        own_action_spaces: By id, where an env's action space may not be the first env's.
        agents: On a seat, the (world, agent) pair of each row.
    """

    num_envs: int
    observation_space: Space[Any]
    action_space: Space[Any]
    own_action_spaces: Mapping[int, Space[Any]]
    metadata: dict[str, Any]
    origin: Origin
    agents: Sequence[tuple[int, Any]] | None = None

    @abstractmethod
    def apply(
        self, functions: Functions, ids: Ids | None, what: str, sets: str | None = None
    ) -> list[Any]:
        """Run one function, or one each, on envs in their workers.

        `what` names the call in messages, and `sets` the attribute that it sets.
        """


class Internals(Outline):
    """All that collectors and adapters may use of an `Envs`, besides its public calls.

    A world is what plays an episode: one env of a pool, or one game with several rows of a seat.
    """

    @property
    def seat(self) -> "SeatInternals | None":
        """Return this object if it belongs to a seat, and otherwise None."""
        return None

    @property
    @abstractmethod
    def base(self) -> "PoolInternals":
        """Return the internals of the pool or view whose envs are the worlds."""

    @abstractmethod
    def fixed_view(self, op: Op, ids: Ids | None = None) -> Envs:
        """Return a view that steps by `op`, and has a row for every request."""

    @abstractmethod
    def set_advice(self, advice: str) -> None:
        """Set how errors say to go on, for a user who has other calls than ours."""

    @abstractmethod
    def recv_at_least(self, n: int) -> Batch:
        """Do as `recv(n)` does, but also take all other rows that are ready by then."""

    @abstractmethod
    def recv_unless(self, until: Callable[[], bool]) -> Batch:
        """Return the rows that come before `until`, perhaps none. None need be in flight."""

    @abstractmethod
    def fault_of(self, world: int) -> tuple[Fault, bool]:
        """Return a world's latest fault, and whether it may be to blame."""

    def rolling(self) -> AbstractContextManager[None]:
        """Mark the time in which one rollout is taken."""
        return nullcontext()

    @abstractmethod
    def usage(self) -> object:
        """Return a value that stays equal until a request is made of these envs, by any view."""

    @abstractmethod
    def standing(self) -> tuple[Batch, Array]:
        """Return the last rows of the envs that await an action, and the ids that need a reset."""


class PoolInternals(Internals):
    """What a pool or a view has besides: the driver, and the scope by which that knows its envs."""

    driver: Driver
    scope: Scope
    description: Description

    @property
    def base(self) -> Self:
        return self

    @abstractmethod
    def reset_arguments(
        self, ids: Ids | None, seed: Seed, options: ResetOptions
    ) -> tuple[Seeds, Options]:
        """Check a reset's arguments, and return them as the driver takes them."""

    @abstractmethod
    def restore_arguments(
        self, snapshots: Snapshots, ids: Ids | None, seed: Seed
    ) -> tuple[Seeds, Options]:
        """Do the same for a restore."""

    @abstractmethod
    def send_or_reset(
        self,
        ids: Array,
        actions: Any,
        resetting: Array,
        seeds: Sequence[int | None] | None,
        options: Sequence[Mapping[str, Any] | None] | None = None,
    ) -> None:
        """Do `async_reset` for the ids of the mask `resetting`, and `send` for the others."""


class Spoiled(NamedTuple):
    """Why no collector may count an episode. Those of all seats see the same, and stay in step.

    A fault or a seat's reset has cut it; a collector has asked for another try; or it began within
    a rollout that was already under way when a collector began. That rollout's learner may be about
    to collect too, and must not miss episodes.
    """

    by: Literal["fault", "reset", "rollout", "collector", "failure"]
    role: str = ""  # Whose reset it was, or whose collector has given the episode up as failed.


class SeatInternals(Internals):
    """What a collector needs besides, where the worlds are shared with other seats."""

    agents: Sequence[tuple[int, Any]]

    @property
    def seat(self) -> "SeatInternals":
        return self

    @abstractmethod
    def quit(self, world: int) -> None:
        """Play no more of this world's episode, and leave the next one to a later reset."""

    @abstractmethod
    def totals_at_cut(self, row: int) -> tuple[Any, int]:
        """Return an agent's earnings, and how many of its actions ran, in an episode now cut."""

    @abstractmethod
    def finished_worlds(self) -> list[int]:
        """Return the worlds in which every agent of this seat has had its last reply."""

    @abstractmethod
    def has_failed(self, world: int) -> bool:
        """Return whether this seat's last reply from the world was an error."""

    @abstractmethod
    def begin_collecting(self) -> None:
        """From now on an agent gets its last row when its world's episode ends, and not before."""

    @abstractmethod
    def seed_of(self, world: int) -> int | None:
        """Return the seed of the world's latest reset, which may be another seat's."""

    @abstractmethod
    def spoil(self, world: int) -> None:
        """Have every collector play the episode again. An agent of this seat must be due in it."""

    @abstractmethod
    def give_up(self, world: int) -> None:
        """Have every collector count the episode as failed, and go on to its next."""

    @abstractmethod
    def spoiled(self, world: int) -> Spoiled | None:
        """Return why the world's latest episode must not count, if it must not."""


_T_co = TypeVar("_T_co", bound=Internals, covariant=True)


class _HasInternals(Protocol[_T_co]):
    @property
    def _internals(self) -> _T_co: ...


@overload
def internals(envs: _HasInternals[_T_co]) -> _T_co: ...
@overload
def internals(envs: Envs) -> Internals: ...
def internals(envs: Any) -> Any:
    """Return an `Envs`' internals. It is a function so that `Envs` gains no public name."""
    return envs._internals  # noqa: SLF001
