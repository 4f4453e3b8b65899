"""The least that a lockstep pool of Python processes can do, as a bound on what tuning can reach.

It has no checks, infos, final observations, episode totals or clocks, and any fault hangs it.
Like stepwell it uses shared memory, one wake-up each way, and workers that stay awake briefly.
"""

import mmap
import multiprocessing
import os
import select
from collections.abc import Iterator
from contextlib import closing, contextmanager
from time import monotonic

import numpy as np

from stepwell._bench.contenders import Factory, random_actions
from stepwell._bench.race import Lap, lap_of
from stepwell._platform import usable_cores, yield_to_the_caller


def shared(shape: tuple[int, ...], dtype) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size), dtype).reshape(shape)


class BarePool:
    def __init__(self, factory: Factory, count: int) -> None:
        with closing(factory()) as env:
            seen, self.action_space = env.observation_space, env.action_space
        self.obs = shared((count, *seen.shape), seen.dtype)
        self.actions = shared((count, *self.action_space.shape), self.action_space.dtype)
        self.rewards, self.done = shared((count,), np.float64), shared((count,), np.bool_)
        shares = np.array_split(np.arange(count), usable_cores())
        self.rounds = shared((len(shares),), np.int64).data
        self.replies, self.requests = os.pipe(), [os.pipe() for _ in shares]
        self.poll = select.poll()
        self.poll.register(self.replies[0], select.POLLIN)
        self.round = 0
        fork = multiprocessing.get_context("fork")
        self.workers = [
            fork.Process(target=self.serve, args=(index, factory, share.tolist()), daemon=True)
            for index, share in enumerate(shares)
        ]
        for worker in self.workers:
            worker.start()

    def serve(self, index: int, factory: Factory, rows: list[int]) -> None:
        yield_to_the_caller()
        envs = [factory() for _ in rows]
        for row, env in zip(rows, envs, strict=True):
            env.reset(seed=row)
        requests, poll = self.requests[index][0], select.poll()
        poll.register(requests, select.POLLIN)
        obs, rewards, done, rounds = self.obs, self.rewards.data, self.done.data, self.rounds
        actions = self.actions[rows[0] : rows[-1] + 1]
        while True:
            until = monotonic() + 400e-6
            while not poll.poll(0) and monotonic() < until:
                os.sched_yield()
            os.read(requests, 1)
            for row, env, action in zip(rows, envs, actions.copy(), strict=False):
                seen, rewards[row], terminated, truncated, _ = env.step(action)
                done[row] = ended = terminated or truncated
                obs[row] = env.reset()[0] if ended else seen
            rounds[index] += 1
            if min(rounds) == rounds[index]:
                os.write(self.replies[1], b"!")

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        self.actions[:] = actions
        self.round += 1
        for _, requests in self.requests:
            os.write(requests, b"!")
        while min(self.rounds) < self.round:
            if self.poll.poll(20):
                os.read(self.replies[0], 64)
        return self.obs.copy(), self.rewards.copy(), self.done.copy()

    def close(self) -> None:
        for worker in self.workers:
            worker.kill()
            worker.join()
        for pipe in (self.replies, *self.requests):
            os.close(pipe[0])
            os.close(pipe[1])


@contextmanager
def bare_contender(factory: Factory, count: int) -> Iterator[Lap]:
    with closing(BarePool(factory, count)) as pool:
        actions = random_actions(pool.action_space, count)
        yield lap_of(lambda: len(pool.step(next(actions))[1]))
