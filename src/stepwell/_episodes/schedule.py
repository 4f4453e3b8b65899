"""Which env plays which episode. No I/O."""

from collections import Counter, deque
from collections.abc import Iterable

from stepwell._errors import EnvError

MOST_REPLAYS = 3


class Schedule:
    """Hands out episodes in order: to any free env, or if `pinned` episode k to env k % count."""

    def __init__(self, indices: Iterable[int], num_envs: int, *, pinned: bool) -> None:
        self.playing: dict[int, int] = {}  # The episode of each env that has one.
        self._replays: Counter[int] = Counter()
        self._queues: list[deque[int]] = [deque() for _ in range(num_envs if pinned else 1)]
        self._unqueued = iter(indices)

    def assign(self, free: Iterable[int]) -> dict[int, int]:
        """The next episode of each of these envs, for those that get one."""
        assigned = {env: queue.popleft() for env in free if (queue := self._filled(env))}
        self.playing |= assigned
        return assigned

    def finish(self, env: int) -> int:
        return self.playing.pop(env)

    def interrupt(self, env: int) -> None:
        """Put the env's episode back, to be played next."""
        index = self.finish(env)
        self._replays[index] += 1
        if self._replays[index] > MOST_REPLAYS:
            raise EnvError(
                f"episode {index} was interrupted {MOST_REPLAYS + 1} times, last in env {env}, and "
                "is not played again. The warnings before this error say why.",
                [env],
            )
        self._queue(index).appendleft(index)

    def _filled(self, env: int) -> deque[int]:
        queue = self._queue(env)
        while not queue and (index := next(self._unqueued, None)) is not None:
            self._queue(index).append(index)
        return queue

    def _queue(self, number: int) -> deque[int]:
        return self._queues[number % len(self._queues)]
