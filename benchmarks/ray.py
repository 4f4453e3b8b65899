"""The Ray backend beside the process backend and one actor per env, and what a message costs."""

import statistics
from contextlib import contextmanager
from time import perf_counter, thread_time

import gymnasium
import numpy as np

import stepwell
from benchmarks.local_ray import local_cluster
from benchmarks.tables import table
from stepwell._bench.contenders import pool_contender, random_actions
from stepwell._bench.race import abbreviate, lap_of, race

ENV, NUM_ENVS, WORKERS = "HalfCheetah-v5", 64, 2
SMALL_BLOCK, LARGE_BLOCK = 1, 256
CORES = 1000


@contextmanager
def one_actor_per_env():
    import ray

    @ray.remote(num_cpus=0)
    class Actor:
        def __init__(self, seed):
            self.env = gymnasium.wrappers.Autoreset(gymnasium.make(ENV))
            self.env.reset(seed=seed)

        def step(self, action):
            return self.env.step(action)

    actions, actors = random_actions(gymnasium.make(ENV).action_space), []
    while len(actors) < NUM_ENVS:  # A few at a time: Ray gives up on a worker that starts slowly.
        actors += [Actor.remote(len(actors) + number) for number in range(4)]
        ray.get([actor.__ray_ready__.remote() for actor in actors[-4:]])
    in_flight = {}

    def ask(actor):
        in_flight[actor.step.remote(next(actions))] = actor

    def advance():
        ready, _ = ray.wait(list(in_flight), num_returns=NUM_ENVS // 2)
        np.stack([result[0] for result in ray.get(ready)])
        for reference in ready:
            ask(in_flight.pop(reference))
        return len(ready)

    def lap(seconds):
        for actor in actors:
            ask(actor)
        rate = lap_of(advance)(seconds)
        ray.get(list(in_flight))
        in_flight.clear()
        return rate

    yield lap


def speeds():
    """Idle actors take CPU time too, so the 64 run after the others and not between them."""
    contenders = {
        (backend, use): pool_contender(ENV, NUM_ENVS, recv, backend=backend, workers=WORKERS)
        for use, recv in {"async": NUM_ENVS // 2, "lockstep": None}.items()
        for backend in ("process", "ray")
    }
    rates = race(contenders) | race({("one actor per env", "async"): one_actor_per_env()})
    rows = []
    for (backend, use), rate in rates.items():
        share = f"{rate.median / rates['process', use].median:.0%}"
        rows.append([backend, use, rate, share, "70%" * ((backend, use) == ("ray", "async"))])
    return table([f"{ENV} x {NUM_ENVS}", "Use", "Steps/s", "To process", "Goal"], rows)


class Idle(gymnasium.Env):
    """HalfCheetah's spaces, and no work."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (17,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (6,))
    obs = np.zeros(17)

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, 0.0, False, False, {}


def exchange(block):
    """The seconds that a step of one worker takes, and the caller's CPU seconds for it."""
    laps, actions = [], np.zeros((block, 6), np.float32)
    with stepwell.Pool(Idle, block, workers=1, backend="ray") as pool:
        pool.reset()
        for _ in range(7):
            wall, cpu = perf_counter(), thread_time()
            for _ in range(200):
                pool.step(actions)
            laps.append(((perf_counter() - wall) / 200, (thread_time() - cpu) / 200))
    return [statistics.median(column) for column in zip(*laps, strict=True)]


def estimate():
    (trip, small), (long_trip, large) = exchange(SMALL_BLOCK), exchange(LARGE_BLOCK)
    more_rows = LARGE_BLOCK - SMALL_BLOCK
    per_row, trip_per_row = max(large - small, 0) / more_rows, (long_trip - trip) / more_rows
    rows = []
    for step, block in [(50e-6, 256), (1e-3, 64), (1e-3, 256), (10e-3, 16), (100e-3, 4)]:
        workers = CORES * block / (block * (step + trip_per_row) + trip)
        caller = block / (small + block * per_row)
        rate, limit = min((workers, "the workers"), (caller, "the caller"))
        share = f"{rate * step / CORES:.0%}"
        rows.append([f"{step * 1000:g} ms", block, abbreviate(rate), share, limit])
    costs = (
        f"Measured: L = {trip * 1e6:.0f} µs and {trip_per_row * 1e6:.1f} µs a row, "
        f"c = {small * 1e6:.0f} µs, r = {per_row * 1e6:.2f} µs. "
        f"**Estimated** from these for {CORES:,} workers:"
    )
    header = ["Step", "Envs per worker", "Steps/s, estimated", "Of the cores' own", "Limit"]
    return f"{costs}\n\n{table(header, rows)}"


def report() -> str:
    with local_cluster(1, 1):
        estimated = estimate()
        return f"{speeds()}\n\n{estimated}"
