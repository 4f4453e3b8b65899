"""The pool itself: from its arguments to running workers, and back to nothing."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from gymnasium import Space

from stepwell import kernels
from stepwell._backends import Backend, BackendOptions, backend_class
from stepwell._envs.view import View, ViewInternals
from stepwell._errors import UsageError
from stepwell._pool.arguments import (
    WorkerEnv,
    check_bounds,
    check_count,
    check_flag,
    check_reward_shape,
    check_seconds,
    check_type,
    variables_by_worker,
)
from stepwell._pool.deadlines import Deadlines
from stepwell._pool.driver import Driver
from stepwell._pool.limits import check_workers_fit
from stepwell._pool.origin import Origin
from stepwell._pool.rows import Blocks
from stepwell._pool.startup import Startup
from stepwell._pool.stats import Stats, read_stats
from stepwell._seeding import Seed, seeds_for
from stepwell._sources import resolve
from stepwell._sources.base import Recipe, Source
from stepwell._system import monotonic
from stepwell._transport.messages import Assignment, step_op
from stepwell._values.pickling import seal

EnvSource = str | Callable[..., Any]
BackendName = Literal["process", "thread", "inline", "ray"]
OnError = Literal["raise", "restart", "replay"]


class Pool(View):
    """Many environments, stepped together or as they become ready. `Envs` has its calls.

    It returns once every env is built. Use it in a `with` block, or call `close`.

    Args:
        env: An id, a class or other factory, a list with one of those per env, or a `kernels.Env`.
        num_envs: How many envs there are. It is required unless `env` is a list.
        env_kwargs: Keyword arguments for `gymnasium.make` or the factory.
        wrappers: Functions from an env to a wrapped one, which are applied in order.
        observation_space: A space to use in place of the env's own.
        action_space: A space to use in place of the env's own.
        reward_shape: `(k,)` for rewards with k objectives. Returns then have that last axis too.
        seed: For each env's first reset. An integer is spread over the envs; a list is passed on.
        workers: How many share the envs. By default the usable cores, and at most `num_envs`.
        backend: Where the envs run. By default in processes, or threads for most compiled envs.
            "inline" runs them in the calling thread, where a debugger works.
        autoreset: Whether an env whose episode ends is reset in the same step.
        on_error: What an env's failure does. "raise" gives an `EnvError`; "restart" builds the env
            again and cuts its episode; "replay" brings it back to where it stood, by a `journal`.
        step_timeout: Seconds that one env's step may take. Then it fails with `EnvTimeout`: its
            worker is killed, or the step alone is cancelled if it is `async def`.
        reset_timeout: Seconds for one env's construction, reset, snapshot or restore.
        call_timeout: Seconds for one env's share of `call`, `get_attr`, `set_attr` or `render`.
        stall_after: Seconds that an env may stand still before a `StallWarning`. None is silent.
        isolate_rng: Whether each env has its own `random`, `numpy.random` and torch generator.
            By default it has, except on threads.
        initializer: Called with no arguments in each worker process, before any env is built.
        worker_env: Environment variables for workers, or a function from a worker's index to them.
        ray_options: Options of each Ray actor, such as `num_cpus`.
        journal: Whether to keep each env's latest checkpoint and the requests since, so that an
            env that cannot be copied has snapshots too, and an `EnvError` has one.
        scratch: Whether each worker has a temporary directory of its own, as `tempfile`'s default.
            It is removed when the worker ends, in whatever way.
        memory_limit: Bytes for a worker and its descendants. Past that it is killed.

    Raises:
        UsageError: The id is unknown, or an argument is wrong or does not suit the backend. Time
            limits and the options for worker processes need "process" or "ray".
        EnvError: An env's constructor, or the `initializer`, failed.
    """

    def __init__(
        self,
        env: EnvSource | Sequence[EnvSource] | kernels.Env,
        num_envs: int | None = None,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Callable[[Any], Any]] = (),
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
        reward_shape: tuple[int, ...] = (),
        seed: Seed = None,
        workers: int | None = None,
        backend: BackendName | None = None,
        autoreset: bool = True,
        on_error: OnError = "raise",
        step_timeout: float | None = None,
        reset_timeout: float | None = None,
        call_timeout: float | None = None,
        stall_after: float | None = 60,
        isolate_rng: bool | None = None,
        initializer: Callable[[], object] | None = None,
        worker_env: WorkerEnv | None = None,
        ray_options: Mapping[str, Any] | None = None,
        journal: bool = False,
        scratch: bool = False,
        memory_limit: float | None = None,
    ) -> None:
        check_type(env_kwargs, "env_kwargs", Mapping, "a dict")
        check_type(wrappers, "wrappers", Sequence, "a list of callables")
        check_type(observation_space, "observation_space", Space, "a Gymnasium space")
        check_type(action_space, "action_space", Space, "a Gymnasium space")
        check_type(initializer, "initializer", Callable, "a function that takes no arguments")
        reward_shape = check_reward_shape(reward_shape)
        autoreset = check_flag(autoreset, "autoreset")
        isolate_rng = None if isolate_rng is None else check_flag(isolate_rng, "isolate_rng")
        if on_error not in ("raise", "restart", "replay"):
            raise UsageError(f"on_error must be 'raise', 'restart' or 'replay', not {on_error!r}.")
        journal = check_flag(journal, "journal") or on_error == "replay"
        deadlines = Deadlines(
            step_timeout=step_timeout, reset_timeout=reset_timeout, call_timeout=call_timeout
        )
        stall_after = check_seconds(stall_after, "stall_after")
        bounds = check_bounds(scratch, memory_limit)
        is_list = isinstance(env, Sequence) and not isinstance(env, str)
        recipe = Recipe(
            dict(env_kwargs or {}),
            tuple(wrappers or ()),
            observation_space,
            action_space,
            isolate_rng,
            reward_shape,
            deadlines.by_doing,
        )
        source = resolve(env, recipe)
        if journal and not source.takes_seeds:
            raise UsageError(
                f"{env!r} can be neither copied nor seeded again, so it has no journal. "
                "Use on_error='restart'."
            )
        count = _count_envs(len(env) if is_list else None, num_envs)  # type: ignore[arg-type]

        name = source.default_backend if backend is None else backend
        kind = backend_class(name)
        _check_backend(
            name,
            kind,
            source,
            deadlines,
            recipe,
            ray_options,
            worker_env=worker_env,
            initializer=initializer,
            scratch=bounds.scratch or None,
            memory_limit=bounds.memory_limit,
        )
        if name == "thread":
            recipe = recipe.for_threads()
        elif name == "process":
            recipe = replace(recipe, on_this_machine=True)
        recipe = replace(recipe, watches_modules=kind.remote and workers is None)
        threads = kind.native_threads(count, source.step_seconds) if workers is None else 0
        if threads and (claiming := source.on_threads(threads)):
            source, workers = claiming, 1
        if workers is None:
            workers = kind.default_workers(count, source.step_seconds)
        workers = min(check_count(workers, "workers"), count)
        check_workers_fit(kind, count, workers)

        blocks, seeds = Blocks(count, workers), seeds_for(seed, range(count))
        prepare = None if initializer is None else seal(initializer, "initializer", remote=True)
        assignments = []
        for worker, rows in enumerate(blocks.ranges):
            own_seeds = seeds[rows.start : rows.stop]
            maker = source.engine_maker(rows, recipe, own_seeds, remote=kind.remote)
            assignments.append(
                Assignment(
                    maker,
                    rows,
                    count,
                    own_seeds[0],
                    {},
                    (worker, workers),
                    reward_shape,
                    initializer=prepare,
                )
            )
        options = BackendOptions(
            variables_by_worker(worker_env, workers), bounds, ray_options, source.step_seconds
        )
        origin = Origin(
            env, recipe.env_kwargs, source, is_list, name, workers, seeds[0], reward_shape,
            restarts=on_error != "raise",
        )  # fmt: skip

        startup = Startup(kind(options), blocks, assignments, deadlines, stall_after)
        try:
            description, board = startup.run(seeds, reward_shape)
            driver = Driver(
                startup.supervisor,
                board,
                description,
                startup.own_spaces,
                startup.identities,
                seeds if source.takes_seeds else (),
                on_error=on_error,
                journal=journal,
                stall_after=stall_after,
            )
            op = step_op(autoreset)
            internals = ViewInternals(driver, driver.scope, description.open(), origin, op)
            weakref.finalize(internals, driver.close)  # When the pool is dropped, or at exit.
        except BaseException:
            startup.abandon()
            raise
        super().__init__(internals)
        self._started = monotonic()

    def stats(self) -> Stats:
        """Return each env's steps, episodes, time and restarts, and how busy the workers were."""
        return read_stats(self._driver, monotonic() - self._started)

    def close(self) -> None:
        """Close every env and end the workers. A second call does nothing.

        A step in progress gets 2 s and each env's own `close` 10 s; then the workers are killed.
        """
        self._driver.close()


def _count_envs(listed: int | None, num_envs: int | None) -> int:
    if listed is None:
        if num_envs is None:
            raise UsageError("num_envs is required unless env is a list: Pool(env, num_envs=8).")
        return check_count(num_envs, "num_envs")
    if num_envs is not None and num_envs != listed:
        raise UsageError(f"num_envs is {num_envs}, but the list has {listed} envs. Leave it out.")
    return check_count(listed, "the length of the list of envs")


def _check_backend(
    name: str,
    kind: type[Backend],
    source: Source,
    deadlines: Deadlines,
    recipe: Recipe,
    ray_options: Mapping[str, Any] | None,
    **for_processes: object,
) -> None:
    """Refuse what a backend cannot do, rather than ignore it."""
    if ray_options is not None and name != "ray":
        raise UsageError(f"ray_options needs backend='ray', not {name!r}.")
    reason = None
    given = [option for option, value in for_processes.items() if value is not None]
    if deadlines.limits and not kind.remote:
        reason = f"{next(iter(deadlines.limits))} needs a worker that can be killed"
    elif given and not kind.remote:
        reason = f"{given[0]} needs workers that are processes"
    elif name == "thread" and recipe.isolate_rng:
        reason = "isolate_rng swaps generators that all threads share"
    elif name == "thread":
        reason = source.unsafe_in_threads
    if reason:
        raise UsageError(f"backend={name!r} cannot be used: {reason}. Use backend='process'.")
