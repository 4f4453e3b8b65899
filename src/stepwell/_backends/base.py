"""The interfaces that a backend implements."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from stepwell._system import mappings
from stepwell._system.launch import Bounds
from stepwell._transport.alarm import Bell
from stepwell._transport.board import Board
from stepwell._transport.messages import Reply, Request, Work
from stepwell._transport.status import WorkerStatus


class Shared:
    """What the caller and all its workers on one machine have in common."""

    def __init__(self) -> None:
        self.memory = mappings.SharedMemory()
        self.bell = Bell()  # The alarm rings it.

    def close(self) -> None:
        self.memory.close()
        self.bell.close()


class Link(ABC):
    """The caller's end of one worker. One thread at a time uses it. `stack` and `kill` may wait."""

    __slots__ = ("__dict__", "outbox")

    status: WorkerStatus
    # What waits for `flush`. The native hot path adds the bytes of a packed `Work` itself, or
    # passes them on, if nothing is waiting and the link is a `ProcessLink`.
    outbox: deque[Any]
    pipe: int | None = None
    read_descriptor: int | None = None  # Becomes readable when `receive` has news.
    write_descriptor: int | None = None  # Becomes writable when `flush` can go on.

    def post(self, request: Request) -> None:
        """Queue a request for `flush`."""
        self.outbox.append(request)

    def next_request(self) -> Request:
        request: Request | bytes = self.outbox[0]
        return Work.unpack(request) if isinstance(request, bytes) else request

    @abstractmethod
    def flush(self) -> bool:
        """Pass requests on, and return whether none is left."""

    def check_can_wait(self) -> None:  # noqa: B027
        """Raise if the calling thread is itself in the middle of this worker's work."""

    def flush_for_close(self) -> None:
        self.flush()

    @abstractmethod
    def receive(self) -> list[Reply] | None:
        """Return the replies that have arrived, or None if nothing at all was waiting.

        Raises EOFError once the worker has ended and all that it said has been received.
        """

    @abstractmethod
    def is_alive(self) -> bool: ...

    def needs_attention(self) -> bool:
        """Return whether to call `receive` and `is_alive`, though no descriptor may say so.

        This changes nothing, so any thread may ask at any time.
        """
        return not self.is_alive()

    def stack(self) -> str:
        """Return where the worker stands, or stood when it crashed, or else an empty string."""
        return ""

    @abstractmethod
    def kill(self) -> str:
        """End the worker and all that it started. Return how it ended: "was killed by ..."."""

    def close(self) -> None:  # noqa: B027
        """Release the descriptors, after `kill`."""


class LocalLink(Link):
    """A link to a worker in this process. Its `flush` may run envs, and any thread may call it."""

    def __init__(self) -> None:
        self.status, self.outbox = WorkerStatus(), deque()


@dataclass(frozen=True)
class BackendOptions:
    variables: Sequence[Mapping[str, str]]  # One dict of environment variables per worker.
    bounds: Bounds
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

    @classmethod
    def native_threads(cls, num_envs: int, step_seconds: float | None) -> int:
        """Return how many threads a single worker should use, or 0 to have `default_workers`."""
        return 0

    @abstractmethod
    def start(self, index: int) -> Link:
        """Start worker `index`, or its successor, without waiting for it."""

    def close(self) -> None:
        self.shared.close()


class UnstartedLink(LocalLink):
    """Stands in for a worker that could not be started, which is then reported as dead."""

    def __init__(self, error: Exception) -> None:
        super().__init__()
        self._ending = f"could not be started ({type(error).__name__}: {error})"

    def flush(self) -> bool:
        self.outbox.clear()
        return True

    def receive(self) -> list[Reply] | None:
        raise EOFError

    def is_alive(self) -> bool:
        return False

    def kill(self) -> str:
        return self._ending
