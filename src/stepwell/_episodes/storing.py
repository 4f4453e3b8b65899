"""Describes a collection to the store, and checks that a resumed one is the same."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from stepwell._envs.base import Envs
from stepwell._envs.internals import internals
from stepwell._episodes.arguments import Wanted
from stepwell._episodes.identity import describe_envs, gymnasium_spec
from stepwell._episodes.plan import Plan
from stepwell._episodes.tasks import Task, TaskStream
from stepwell._errors import warn
from stepwell._store.manifest import Manifest, describe_tasks
from stepwell._store.spaces import describe_space
from stepwell._store.values import Encoder, Json
from stepwell._store.writer import Writer, open_writer


@contextlib.contextmanager
def open_store(
    folder: Path, envs: Envs, wanted: Wanted, max_episode_steps: int | None, *, resume: bool
) -> Iterator[Writer]:
    """Open a store for writing. With no seed in `wanted`, take the stored one or draw a new one."""
    origin, pairs, tasks = internals(envs).origin, internals(envs).agents, wanted.tasks

    def describe(resumed: Manifest | None) -> Manifest:
        if (seed := wanted.seed) is None:
            seed = resumed.seed if resumed else origin.next_seed()
        described = {
            "agents": pairs and list(dict.fromkeys(agent for _, agent in pairs)),
            "observation_space": describe_space(envs.observation_space),
            "action_space": describe_space(envs.action_space),
        }
        return Manifest(
            seed if isinstance(seed, int) else list(seed),
            max_episode_steps,
            describe_envs(envs, by_name=resumed is not None and resumed.format == 1),
            **{name: Encoder().encode(value, name) for name, value in described.items()},
            group_size=wanted.group_size,
            tasks=None if tasks is None else _describe_tasks(tasks, resumed),
            reward_shape=list(origin.reward_shape) or None,
            gymnasium_spec=None if resumed else gymnasium_spec(envs),
        )

    with open_writer(folder, describe, resume=resume) as writer:
        if isinstance(tasks, TaskStream) or writer.manifest.streams_tasks:
            plan = Plan(writer.seed, wanted.group_size, tasks)
            writer.check_tasks(plan.peek_task)
        if writer.holds_episodes and origin.seed is not None and not origin.source.takes_seeds:
            warn(
                f"{origin.env!r} takes no seed at a reset, so a new pool with the seed that began "
                "this store starts the same episodes again. Resume it on a pool with another seed."
            )
        yield writer


def _describe_tasks(tasks: Sequence[Task] | TaskStream, resumed: Manifest | None) -> Json:
    """Describe the tasks for the manifest: only the first, if the store began with an iterator."""
    is_streamed = resumed.streams_tasks if resumed else isinstance(tasks, TaskStream)
    if not isinstance(tasks, TaskStream):
        known = [tasks[0]] if is_streamed else tasks
    else:
        known = tasks.first(resumed.tasks["count"] if resumed and resumed.tasks else 1)
    return describe_tasks(known, is_streamed=is_streamed)
