"""`stepwell run`: play episodes, and print their returns and the speed."""

import secrets
import sys
from time import perf_counter
from typing import Annotated, Any

import typer

from stepwell._cli import options
from stepwell._cli.loading import building, load_env, load_policy
from stepwell._cli.output import console, count_of, figure, print_json, stdout_kept_clean
from stepwell._cli.returns import facts_of, print_fact, print_returns
from stepwell._episodes.evaluate import evaluate
from stepwell._episodes.evaluation import Evaluation
from stepwell._platform import usable_cores
from stepwell._pool.pool import Pool

_ENVS_PER_WORKER = 8


def run(
    env: options.Env,
    episodes: Annotated[int, options.count_option("How many episodes to play.")] = 100,
    policy: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:FUNCTION", help="From a Batch to actions. By default they are random."
        ),
    ] = None,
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
    max_episode_steps: Annotated[
        int | None, options.count_option("Truncate each episode at this length.")
    ] = None,
    kwargs: options.Kwargs = None,
    as_json: options.AsJson = False,
) -> None:
    """Play episodes, and print their returns, their lengths and the speed."""
    env_kwargs = options.parse_kwargs(kwargs)
    if num_envs is None:
        num_envs = min(episodes, _ENVS_PER_WORKER * (workers or usable_cores()))
    if seed is None:
        seed = secrets.randbelow(1_000_000)
    with stdout_kept_clean(as_json):
        source, act = load_env(env), load_policy(policy)
        with building(env):
            pool = Pool(
                source, num_envs, env_kwargs=env_kwargs, seed=seed, workers=workers, backend=backend
            )
        with pool:
            started = perf_counter()
            evaluation = evaluate(
                pool,
                act,
                episodes=episodes,
                seed=seed if pool._origin.source.takes_seeds else None,
                max_episode_steps=max_episode_steps,
                progress=sys.stderr.isatty(),
            )
            seconds = perf_counter() - started
    facts = {
        "env": env,
        "seed": seed,
        "num_envs": num_envs,
        "workers": pool._origin.workers,
        "backend": pool._origin.backend,
        **facts_of(evaluation),
        "seconds": seconds,
        "steps_per_second": int(evaluation.lengths.sum()) / seconds,
    }
    if as_json:
        print_json(facts)
    else:
        _print_report(facts, evaluation, policy)


def _print_report(facts: dict[str, Any], evaluation: Evaluation, policy: str | None) -> None:
    out = console()
    played = f"{count_of(facts['episodes'], 'episode')} of {policy or 'random actions'}"
    out.print(f"{facts['env']}: {played}, seed {facts['seed']}\n", soft_wrap=True)
    print_returns(out, evaluation)
    print_fact(
        out,
        "Speed",
        f"{figure(facts['steps_per_second'])} steps/s",
        f"  ({count_of(facts['steps'], 'step')} in {facts['seconds']:.2f} s)",
    )
    workers = count_of(facts["workers"], f"{facts['backend']} worker")
    print_fact(out, "Pool", "", f"{count_of(facts['num_envs'], 'env')} on {workers}")
