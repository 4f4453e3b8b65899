"""The interface of an engine."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from stepwell._transport.inbox import Inbox, TakeUp
from stepwell._transport.messages import (
    Description,
    Failure,
    Setter,
    Spaces,
    Work,
)
from stepwell._transport.row_writer import RowWriter


class Server(Protocol):
    def serve(
        self, outbox: deque[Any], lock: Any, few_steps: int, few_resets: int, awaited: int, /
    ) -> bool:
        """Carry out the usual requests at the front of `outbox`, all within C, if `lock` is free.

        It stops at one with more rows than `few_steps` or `few_resets`, unless that is not eager
        and has no more than `awaited`. Return whether it stopped for another reason.
        """


class Engine(ABC):
    """Steps the rows of one block. All methods of one engine are called by one thread at a time.

    `reset` and `step` answer every row through the writer. The other methods just raise.
    """

    def __init__(self, writer: RowWriter, setters: Mapping[int, Mapping[str, Setter]]) -> None:
        self.writer = writer
        self.setters = setters  # To apply to an env that is built again.

    @abstractmethod
    def describe(self) -> Description:
        """Build no more than is needed to know the spaces."""

    @abstractmethod
    def open(self, num_envs: int, *, build: bool) -> None:
        """`writer.board` is there now. Without `build`, an env may be built at its first use."""

    def own_spaces(self) -> dict[int, Spaces]:
        """Return the spaces of the envs where they are not env 0's. The engine must be open."""
        return {}

    @abstractmethod
    def reset(self, rows: Sequence[int], work: Work) -> None: ...

    @abstractmethod
    def step(self, rows: Sequence[int], work: Work) -> None: ...

    def serve(self, inbox: Inbox, take_up: TakeUp) -> bytes | None:
        """Wait for requests, and return the bytes of those that are left to do, if any.

        Usual work may be carried out meanwhile, its resets by `take_up`.
        """
        return inbox.read()

    def native_server(self) -> Server | None:
        """Return what serves usual requests in C, for an open worker in the caller's process."""
        return None

    @abstractmethod
    def env(self, row: int) -> Any:
        """Return what `call`, `get_attr`, `set_attr` and `render` act on."""

    def as_call_of(self, row: int, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wrap `function` to run under the same conditions as that env's steps."""
        return function

    @abstractmethod
    def identity(self, row: int) -> str:
        """Say which env this is, in any process. Only an equal one can load its state."""

    @abstractmethod
    def save(self, row: int, *, partly: bool = False) -> bytes:
        """Return all that decides the env's future, or raise `Uncopyable`. It changes nothing.

        `partly` leaves out what cannot be copied. That serves only if a reset comes next.
        """

    @abstractmethod
    def load(self, row: int, state: bytes) -> None:
        """Put the env in a saved state, whatever has become of it. No row is written."""

    @abstractmethod
    def reseed(self, row: int, seed: int) -> None:
        """Give all of the env's generators new seeds, and change nothing else."""

    @abstractmethod
    def discard(self, row: int) -> None:
        """Have the env's next reset or `load` begin with a new env."""

    def rebuild(self, row: int) -> None:  # noqa: B027
        """Build the env now, if its next reset would."""

    def save_before_resets(self, row: int, keep: Callable[[bytes], None]) -> None:  # noqa: B027
        """Save the env `partly` before its next reset, and before later ones while that is cheap.

        Autoresets count too. `keep` gets a state only if the reset has made up for what it lacks.
        """

    def give_tasks(
        self,
        rows: Sequence[int],
        tasks: Sequence[Mapping[str, Any]] | None,
        places: Sequence[int],
        stride: int,
    ) -> bool:
        """Have autoresets take their options from `tasks`, or with None no longer.

        Each row begins at its entry of `places`, and moves on by `stride` in a cycle. Return
        whether this engine can do that. The tasks are no part of an env's saved state.
        """
        return False

    def follow_next_tasks(self, rows: Sequence[int]) -> bool:
        """Have autoresets take their options from the board, until `give_tasks` ends that.

        Return whether this engine can do that.
        """
        return False

    def is_awaiting(self, row: int) -> bool:
        return False

    @abstractmethod
    def close(self) -> dict[int, Failure]:
        """Close every env, and return what went wrong."""
