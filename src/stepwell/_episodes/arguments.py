"""Checks of the arguments that `collect`, `acollect`, `evaluate` and `rollouts` share."""

import sys
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stepwell._envs.base import Envs
from stepwell._envs.internals import internals
from stepwell._episodes.padding import Padded
from stepwell._episodes.play import Rules
from stepwell._episodes.policy import Policy
from stepwell._episodes.tasks import NO_TASKS, Task, TaskStream, check_task
from stepwell._errors import UsageError
from stepwell._pool.arguments import check_count, check_flag
from stepwell._seeding import as_python, check_seed

_UNLIMITED = sys.maxsize  # As a count of episodes: as many as the tasks make.


def check_players(envs: Any, policy: Any) -> None:
    if not isinstance(envs, Envs):
        raise UsageError(
            f"envs must be a pool, a view or a seat, not {envs!r:.80}. "
            "Make one with stepwell.Pool(env, num_envs=8)."
        )
    if policy is not None and not callable(policy):
        raise UsageError(
            f"policy must be a function from a Batch to actions, or None, not {policy!r:.80}."
        )


def check_pad(envs: Envs, policy: Policy | None, pad: Any) -> Policy | None:
    """Return the policy to play with."""
    is_padded = check_flag(pad, "pad")
    return Padded(policy, internals(envs)) if is_padded and policy is not None else policy


def check_rules(
    envs: Envs, max_episode_steps: Any, on_failure: Any, min_batch: Any, in_workers: Any
) -> Rules:
    if check_flag(in_workers, "in_workers") and internals(envs).seat:
        raise UsageError(
            "in_workers=True needs a pool or a view. The worlds of a seat wait for the other seats "
            "and the fallbacks, which act in this process. Leave in_workers out."
        )
    if not isinstance(on_failure, str) or on_failure not in ("raise", "record"):
        raise UsageError(f"on_failure must be 'raise' or 'record', not {on_failure!r:.80}.")
    return Rules(
        None if max_episode_steps is None else check_count(max_episode_steps, "max_episode_steps"),
        on_failure == "record",
        None if min_batch is None else check_count(min_batch, "min_batch"),
        bool(in_workers),
    )


def check_run_seed(envs: Envs, seed: Any) -> int | None:
    if seed is None:
        return None
    origin = internals(envs).origin
    if not origin.source.takes_seeds:
        raise UsageError(
            f"{origin.env!r} takes no seed at a reset, so its episodes cannot be seeded one "
            "by one. Pass the seed to the pool, and seed=None here."
        )
    return check_seed(seed)


class Wanted(NamedTuple):
    """The episodes that were asked for. With no `seed`, one is still to be drawn or read."""

    episodes: int
    seed: int | Sequence[int] | None
    group_size: int
    tasks: Sequence[Task] | TaskStream | None

    def total(self, missing: Sequence[int]) -> int | None:
        """Count the episodes to play, if that is known in advance."""
        return None if self.episodes == _UNLIMITED else len(missing)


def check_wanted(
    envs: Envs,
    episodes: Any,
    seed: Any,
    group_size: Any,
    tasks: Any,
    stream_of: Callable[..., TaskStream] | None = None,
) -> Wanted:
    """Check which episodes are asked for. `stream_of` reads async tasks, where those are legal."""
    size = check_count(group_size, "group_size")
    seed = as_python(seed)
    is_listed = isinstance(seed, Sequence) and not isinstance(seed, str | bytes)
    is_iterator = isinstance(tasks, Iterator)
    cycles = episodes is not None or is_listed
    if is_iterator and is_listed and episodes is None:  # To refuse a surplus before any is played.
        tasks = TaskStream(tasks, cycles=True).first(len(seed) + 1)
    elif is_iterator:
        tasks = TaskStream(tasks, cycles=cycles)
    elif stream_of and isinstance(tasks, AsyncIterable):
        tasks = stream_of(tasks, cycles=cycles)
    elif tasks is not None:
        tasks = check_tasks(tasks)
    is_stream = isinstance(tasks, TaskStream)
    if not is_listed:
        if episodes is not None:
            count = check_count(episodes, "episodes")
        elif tasks is None:
            raise UsageError("episodes is required, unless tasks or a list of seeds says how many.")
        else:
            count = _UNLIMITED if is_stream else len(tasks) * size
        return Wanted(count, check_run_seed(envs, seed), size, tasks)

    seeds = [check_seed(each) for each in seed]
    if not seeds:
        raise UsageError("seed is an empty list. Pass one seed per group, or one integer.")
    check_run_seed(envs, seeds[0])
    count = len(seeds) * size if episodes is None else check_count(episodes, "episodes")
    if len(seeds) != -(-count // size):
        groups = f" in groups of {size}" * (size > 1)
        raise UsageError(
            f"got {len(seeds)} seeds for {count} episodes{groups}. A list has one seed per "
            f"{'group' if size > 1 else 'episode'}: leave episodes out, or pass one integer."
        )
    if episodes is None and tasks is not None and not is_stream and len(tasks) > len(seeds):
        raise UsageError(
            f"got {len(seeds)} seeds for {len(tasks)} tasks{' or more' * is_iterator}, so some "
            "tasks would not be played. Pass a seed for each, or one integer."
        )
    return Wanted(count, seeds, size, tasks)


def check_tasks(tasks: Any) -> Any:
    """Return the tasks as a sequence. One is not copied, since it may read them from a file."""
    if isinstance(tasks, str | bytes | Mapping) or not isinstance(tasks, Iterable):
        raise UsageError(f"tasks must be a list of dicts, not {tasks!r:.80}.")
    if not isinstance(tasks, Sequence):
        tasks = list(tasks)
    if not len(tasks):
        raise UsageError(NO_TASKS)
    for place, task in enumerate(tasks):
        check_task(task, place)
    return tasks
