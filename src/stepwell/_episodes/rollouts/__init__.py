"""`rollouts`: a fixed number of steps of every env at a time, for on-policy learning."""

from collections.abc import Generator, Iterable, Iterator

from stepwell._envs.base import Envs
from stepwell._envs.internals import internals
from stepwell._episodes.arguments import check_players, check_run_seed
from stepwell._episodes.policy import Policy
from stepwell._episodes.rollouts.in_caller import InCaller, start
from stepwell._episodes.rollouts.in_workers import InWorkers
from stepwell._episodes.rollouts.rollout import Rollout
from stepwell._episodes.rollouts.tasks import Tasks, tasks_of
from stepwell._episodes.tasks import Task
from stepwell._episodes.worlds import own_view
from stepwell._errors import UsageError
from stepwell._pool.arguments import check_count, check_flag
from stepwell._seeding import spread_seed

__all__ = ["Rollout", "rollouts"]


def rollouts(
    envs: Envs,
    policy: Policy | None,
    *,
    steps: int,
    seed: int | None = None,
    reset: bool = True,
    tasks: Iterable[Task] | None = None,
    in_workers: bool = False,
) -> Generator[Rollout, None, None]:
    """Reset the envs once, then yield `Rollout`s of `steps` steps without end.

    While the caller holds one, nothing is in flight and the policy has not been called ahead:
    an update of the policy applies to the whole of the next rollout. The envs may be used
    meanwhile: it goes on from where they stand, and resets those that cannot be stepped.

    Args:
        envs: A pool, a view or a seat.
        policy: From a `Batch` to one action per row, or to a `Decision`. None acts at random.
        steps: How many each rollout has of every env.
        seed: For the first reset, and for what a policy draws in the workers.
        reset: False starts from where the envs stand, as after a `restore`.
        tasks: Dicts, each the `options` of an episode's reset. Of a sequence, env i's kth episode
            gets number `(i + k * num_envs) % len(tasks)`. An iterator is read an episode ahead.
        in_workers: Whether each worker plays its own envs, with a new copy of the policy for each
            rollout. `tasks` must then be a sequence.

    Raises:
        EnvError: From the generator, if an env fails under `on_error="raise"`. That ends it.
    """
    check_players(envs, policy)
    steps, seed = check_count(steps, "steps"), check_run_seed(envs, seed)
    reset, in_workers = check_flag(reset, "reset"), check_flag(in_workers, "in_workers")
    if internals(envs).seat and (in_workers or tasks is not None):
        raise UsageError(
            f"rollouts on a seat takes no {'in_workers' if in_workers else 'tasks'}, since its "
            "worlds also wait for the other seats. Leave it out, or use a pool."
        )
    if in_workers and isinstance(tasks, Iterator):
        raise UsageError(
            "with in_workers=True tasks must be a sequence, since the workers cannot read your "
            "iterator. Pass a list, which you may change between rollouts."
        )
    envs, own_tasks = own_view(envs, autoreset=True), tasks_of(tasks, envs.num_envs)
    action_seeds = []
    if policy is None:
        own_seed = internals(envs).origin.next_seed() if seed is None else seed
        action_seeds = spread_seed(own_seed, range(envs.num_envs))
    player: InCaller | InWorkers
    if in_workers:
        player = InWorkers(envs, policy, action_seeds, steps, own_tasks, seed)
    else:
        player = InCaller(envs, policy, action_seeds, steps, own_tasks)
    return _roll(envs, player, own_tasks, seed, reset)


def _roll(
    envs: Envs, player: InCaller | InWorkers, tasks: Tasks, seed: int | None, reset: bool
) -> Generator[Rollout, None, None]:
    player.go_on_from(*start(envs, tasks, seed, reset=reset))
    while True:
        rollout = player.play()
        usage = internals(envs).usage()
        yield rollout
        if internals(envs).usage() != usage:
            # Somebody else's episodes have none of our tasks.
            player.go_on_from(*start(envs, tasks, None, reset=tasks.running is not None))
