"""Refuses a pool that cannot fit, at once and with the numbers."""

import math

from stepwell._backends import Backend
from stepwell._errors import UsageError
from stepwell._system import machine, pipes
from stepwell._values.spaces import Layout

MAX_ENVS = 2**20
MAX_WORKERS = pipes.MOST_WORKERS
_DESCRIPTORS_PER_POOL = 16  # Its own, and those that starting a worker needs for a moment.


def check_workers_fit(backend: type[Backend], num_envs: int, workers: int) -> None:
    if num_envs > MAX_ENVS:
        raise UsageError(f"num_envs={num_envs:,} is more than the limit of {MAX_ENVS:,}.")
    if workers > MAX_WORKERS:
        raise UsageError(
            f"workers={workers:,} is more than the limit of {MAX_WORKERS:,}. "
            "A worker can host many envs."
        )
    _check_memory(workers * backend.bytes_per_worker, f"{workers:,} workers", "fewer workers")
    needed = workers * backend.descriptors_per_worker + _DESCRIPTORS_PER_POOL
    if (in_use := pipes.open_descriptors()) + needed > (limit := pipes.allow_descriptors(needed)):
        raise UsageError(
            f"{workers} workers need {needed} file descriptors, but {in_use} of this process's "
            f"limit of {limit} are open, and its hard limit leaves no room. Use fewer workers, or "
            "raise both with `ulimit -n`."
        )


def check_board_fits(observations: Layout, actions: Layout, num_envs: int) -> None:
    # An observation exists three times: current, final, and in the caller's batch.
    row = 3 * _bytes(observations) + _bytes(actions)
    what = f"the observations and actions of {num_envs:,} envs"
    _check_memory(row * num_envs, what, "fewer envs or smaller observations")


def _bytes(layout: Layout) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in layout.leaves)


def _check_memory(needed: int, what: str, remedy: str) -> None:
    if needed > (usable := machine.usable_memory()):
        raise UsageError(
            f"{what} need {needed / 1e9:,.1f} GB of memory, and there are {usable / 1e9:,.1f} GB. "
            f"Use {remedy}."
        )
