"""The interfaces that a backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from stepwell._transport.board import Board
from stepwell._transport.memory import SharedMemory
from stepwell._transport.messages import Reply, Request
from stepwell._transport.status import WorkerStatus


class Shared:
    """What the caller and all its workers on one machine have in common."""

    def __init__(self) -> None:
        self.memory = SharedMemory()

    def close(self) -> None:
        self.memory.close()


class Link(ABC):
    """The caller's end of one worker. Its methods run under the pool's lock and do not wait."""

    status: WorkerStatus
    # Becomes readable when `receive` has news. None where the caller itself does the work.
    read_descriptor: int | None = None
    # Becomes writable when `flush` can go on. None where `flush` does the work itself.
    write_descriptor: int | None = None

    @abstractmethod
    def post(self, request: Request) -> bool:
        """Pass a request on. Return False if some of it has to wait for `flush`."""

    def flush(self) -> bool:
        """Return whether all is passed on now."""
        return True

    @abstractmethod
    def receive(self) -> list[Reply] | None:
        """Return the replies that have arrived, or None if nothing at all was waiting.

        Raises EOFError once the worker has ended and all that it said has been received.
        """

    @abstractmethod
    def is_alive(self) -> bool: ...

    @abstractmethod
    def stack(self) -> str:
        """Where the worker stands, or stood when it crashed. Empty if that cannot be learned."""

    @abstractmethod
    def kill(self) -> str:
        """End the worker and all that it started. Return how it ended: "was killed by ..."."""

    @abstractmethod
    def close(self) -> None:
        """Release the descriptors, after `kill`."""


@dataclass(frozen=True)
class BackendOptions:
    variables: Sequence[Mapping[str, str]]  # One dict of environment variables per worker.
    ray_options: Mapping[str, Any] | None = None
    step_seconds: float | None = None  # See `Source`.


class Backend(ABC):
    # Workers are other processes: values are pickled for them, and they can be killed.
    remote: ClassVar[bool] = False
    # What each worker costs this machine, at the least.
    descriptors_per_worker: ClassVar[int] = 0
    bytes_per_worker: ClassVar[int] = 0

    board: Board  # The whole pool's. The pool sets it before it posts the first `Open`.

    def __init__(self, options: BackendOptions) -> None:
        self.options = options
        self.shared = Shared()

    @classmethod
    @abstractmethod
    def default_workers(cls, num_envs: int, step_seconds: float | None) -> int: ...

    @abstractmethod
    def start(self, index: int) -> Link:
        """Start worker `index`, or its successor, without waiting for it."""

    def disown(self) -> None:  # noqa: B027
        """In a forked child: let go of whatever would keep the parent's workers alive."""

    def close(self) -> None:
        self.shared.close()


class UnstartedLink(Link):
    """In place of a worker that could not be started, so that it is reported as any dead one."""

    def __init__(self, error: Exception) -> None:
        self.status = WorkerStatus()
        self._ending = f"could not be started ({type(error).__name__}: {error})"

    def post(self, request: Request) -> bool:
        return False

    def receive(self) -> list[Reply] | None:
        raise EOFError

    def is_alive(self) -> bool:
        return False

    def stack(self) -> str:
        return ""

    def kill(self) -> str:
        return self._ending

    def close(self) -> None:
        pass
