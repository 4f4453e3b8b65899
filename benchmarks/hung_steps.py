"""Tasks under asyncio when one step in a hundred never returns: in a pool, and on threads."""

import asyncio
import ctypes
import multiprocessing
import os
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

import gymnasium

import stepwell
from benchmarks.coroutines import Stopwatch
from benchmarks.tables import table

TASKS, STEPS, ENVS, WORKERS, LIMIT = 80, 5, 4, 2, 0.2
HUNG = range(3, TASKS, 100 // STEPS)  # These tasks' third step hangs, each time it is tried.
PATIENCE = 2.0  # The threads are given up when no task has ended for so long.


class Counting(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(TASKS * STEPS + 1)

    def reset(self, *, seed=None, options=None):
        self.task, self.t = options["task"], 0
        return self.task * STEPS, {}

    def step(self, action):
        if self.is_to_hang():
            self.hang()
        self.t += 1
        return self.task * STEPS + self.t, 1.0, self.t == STEPS, False, {}

    def is_to_hang(self):
        return self.task in HUNG and self.t == 2


class InPython(Counting):
    def hang(self):
        while True:
            pass


class InC(Counting):
    def hang(self):
        while True:
            ctypes.PyDLL(None).sleep(1000)


class InAwait(Counting):
    async def step(self, action):
        if self.is_to_hang():
            await asyncio.Event().wait()
        return super().step(action)


async def outcome(task, reset, step):
    try:
        await reset(options={"task": task})
        for t in range(1, STEPS + 1):
            obs, _, _, truncated, _ = await step(0)
            if truncated:
                raise TimeoutError
            assert obs == task * STEPS + t
    except (stepwell.EnvTimeout, TimeoutError):
        return "hung" if task in HUNG else "touched"
    return "whole"


def in_a_pool(env, on_error):
    async def play(pool, task):
        async with pool.acquire() as own:
            return await outcome(task, own.reset, own.step)

    async def main(pool):
        watching = asyncio.create_task(stopwatch.watch())
        outcomes = await asyncio.gather(*(play(pool, task) for task in range(TASKS)))
        watching.cancel()
        return outcomes

    stopwatch = Stopwatch()
    pool = stepwell.Pool(env, ENVS, workers=WORKERS, step_timeout=LIMIT, on_error=on_error)
    with pool, warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        started = perf_counter()
        outcomes = asyncio.run(main(pool))
        seconds = perf_counter() - started
    return cells(outcomes, f"{seconds:.1f} s, loop held {stopwatch.longest * 1e3:.0f} ms")


def play_on_threads(env, pipe):
    """Each call has the same limit, by `asyncio.timeout`. An `async def` step needs no thread."""

    async def play(task):
        own = env()

        async def step(action):
            async with asyncio.timeout(LIMIT):
                if env is InAwait:
                    return await own.step(action)
                return await asyncio.to_thread(own.step, action)

        async def reset(options):
            return own.reset(options=options)

        async with places:
            pipe.send(await outcome(task, reset, step))

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(ENVS))
        pipe.send("ready")
        await asyncio.gather(*map(play, range(TASKS)))
        os._exit(0)  # The threads that hang would be waited for.

    places = asyncio.Semaphore(ENVS)
    asyncio.run(main())


def on_threads(env):
    """In a process of their own, which they may freeze."""
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=play_on_threads, args=(env, theirs))
    process.start()
    try:
        ours.recv()
        outcomes, started = [], perf_counter()
        while len(outcomes) < TASKS and ours.poll(PATIENCE):
            outcomes.append(ours.recv())
        seconds = perf_counter() - started
    finally:
        process.kill()
        process.join()
    return cells(outcomes, f"{seconds:.1f} s" if len(outcomes) == TASKS else "frozen")


def cells(outcomes, time):
    counts = Counter(outcomes)
    return f"{counts['whole']} / {counts['hung']} / {counts['touched']}; {time}"


def report() -> str:
    hangs = {"In Python": InPython, "In C, with the GIL": InC, "In an `await`": InAwait}
    return table(
        [
            "Tasks whole / hung / lost beside those",
            '`on_error="raise"`',
            '`on_error="replay"`',
            "Thread pool",
        ],
        (
            [name, in_a_pool(env, "raise"), in_a_pool(env, "replay"), on_threads(env)]
            for name, env in hangs.items()
        ),
    )
