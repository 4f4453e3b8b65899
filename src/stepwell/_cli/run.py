"""`stepwell run`: play episodes, and print their returns and the speed."""

import os
import secrets
import sys
from enum import Enum
from time import perf_counter
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from stepwell._agents.pool import MultiAgentPool
from stepwell._cli import options
from stepwell._cli.loading import building, load_env, load_policy
from stepwell._cli.output import console, count_of, figure, print_json, stdout_kept_clean
from stepwell._cli.returns import evaluation_of, facts_of, print_fact, print_returns
from stepwell._cli.roles import RoleResult, facts_of_roles, open_pool, play_roles, print_roles
from stepwell._cli.tasks import read_tasks
from stepwell._envs.internals import internals
from stepwell._episodes.collect import collect
from stepwell._episodes.evaluate import evaluate
from stepwell._episodes.evaluation import Evaluation
from stepwell._errors import UsageError
from stepwell._store.folder import MANIFEST, check_folder
from stepwell._store.manifest import Manifest
from stepwell._store.survey import Survey
from stepwell._system import machine

_EPISODES = 100
_ENVS_PER_WORKER = 8
_OnFailure = Enum("_OnFailure", {"raise": "raise", "record": "record"})


def run(
    env: options.Env,
    episodes: Annotated[
        int | None, options.count_option(f"By default {_EPISODES}, or a group for each task.")
    ] = None,
    policy: options.PolicyName = None,
    tasks: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="JSON Lines: each is the options of a group's resets."),
    ] = None,
    group_size: Annotated[
        int, options.count_option("How many episodes in a row share a seed and a task.")
    ] = 1,
    on_failure: Annotated[
        _OnFailure, typer.Option(help="Whether a failing episode ends the run, or is recorded.")
    ] = _OnFailure["raise"],
    in_workers: Annotated[
        bool, typer.Option("--in-workers", help="Call the policy in each worker, on its own envs.")
    ] = False,
    num_envs: Annotated[
        int | None, options.count_option(f"By default {_ENVS_PER_WORKER} per worker.")
    ] = None,
    workers: Annotated[int | None, options.count_option("By default one per core.")] = None,
    backend: Annotated[
        str | None, typer.Option(metavar="NAME", help="process, thread, inline or ray.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="By default one is drawn, and printed.")
    ] = None,
    max_episode_steps: Annotated[int | None, options.STEP_LIMIT] = None,
    kwargs: options.Kwargs = None,
    roles: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="The agents of each role, for a multi-agent env."),
    ] = None,
    role: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The one role that --policy plays. By default all."),
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Store each episode here as it ends.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Play only what DIR lacks, with its seed.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Play episodes, and print their returns, their lengths and the speed."""
    env_kwargs = options.parse_kwargs(kwargs)
    task_list = None if tasks is None else read_tasks(tasks)
    if episodes is None:
        episodes = _EPISODES if task_list is None else len(task_list) * group_size
    if num_envs is None:
        num_envs = min(episodes, _ENVS_PER_WORKER * (workers or machine.usable_cores()))
    if resume and out is None:
        raise UsageError("--resume needs --out DIR, the store to resume.")
    folder = None if out is None else check_folder(out)
    if seed is None and resume and folder and os.path.exists(folder / MANIFEST):
        stored_seed = Manifest.read(folder).seed
        if isinstance(stored_seed, list):
            raise UsageError(f"{out} was begun with a list of seeds. Resume it with collect().")
        seed = stored_seed
    if seed is None:
        seed = secrets.randbelow(1_000_000)
    with stdout_kept_clean(as_json):
        source, act = load_env(env), load_policy(policy)
        with building(env):
            pool = open_pool(
                source, num_envs, roles, env_kwargs=env_kwargs, seed=seed, workers=workers,
                backend=backend,
            )  # fmt: skip
        origin = internals(pool).origin
        by_role = None
        with pool:
            arguments: dict[str, Any] = {
                "episodes": episodes,
                "seed": seed if origin.source.takes_seeds else None,
                "tasks": task_list,
                "group_size": group_size,
                "on_failure": on_failure.value,
                "in_workers": in_workers,
                "max_episode_steps": max_episode_steps,
                "progress": sys.stderr.isatty(),
            }
            started = perf_counter()
            if isinstance(pool, MultiAgentPool):
                by_role = play_roles(pool, act, role, folder, resume=resume, **arguments)
            elif role is not None:
                raise UsageError(f"--role is for multi-agent envs, and {env!r} has one agent.")
            elif folder is None:
                evaluation = evaluate(pool, act, **arguments)
            else:
                collect(pool, act, store=folder, resume=resume, **arguments)
            seconds = perf_counter() - started
            steps_played = int(pool.stats().steps.sum())
    stored = {} if folder is None else {"store": out, "steps_played": steps_played}
    if by_role is not None:
        results = {"episodes": episodes, "steps": steps_played, **facts_of_roles(by_role)}
    else:
        if folder is not None:
            survey = Survey.of_undamaged(folder)
            evaluation, stored["bytes"] = evaluation_of(survey), survey.size
        results = facts_of(evaluation)
    facts = {
        "env": env,
        "seed": seed,
        "num_envs": num_envs,
        "workers": origin.workers,
        "backend": origin.backend,
        **results,
        "seconds": seconds,
        "steps_per_second": steps_played / seconds,
        **stored,
    }
    if as_json:
        print_json(facts)
    else:
        _print_report(facts, by_role or evaluation, policy)


def _print_report(
    facts: dict[str, Any], returns: Evaluation | list[RoleResult], policy: str | None
) -> None:
    out = console()
    played = f"{count_of(facts['episodes'], 'episode')} of {policy or 'random actions'}"
    out.print(f"{facts['env']}: {played}, seed {facts['seed']}\n", soft_wrap=True)
    if isinstance(returns, Evaluation):
        print_returns(out, returns)
    else:
        print_roles(out, returns)
    steps = facts.get("steps_played", facts["steps"])  # A resumed store has more than were played.
    print_fact(
        out,
        "Speed",
        f"{figure(facts['steps_per_second'])} steps/s",
        f"  ({count_of(steps, 'step')} in {facts['seconds']:.2f} s)",
    )
    workers = count_of(facts["workers"], f"{facts['backend']} worker")
    print_fact(out, "Pool", "", f"{count_of(facts['num_envs'], 'env')} on {workers}")
    if "store" in facts:
        size = decimal(facts["bytes"]) if "bytes" in facts else "a folder per role"
        print_fact(out, "Store", facts["store"], f"  ({size})")
