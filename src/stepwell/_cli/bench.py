"""`stepwell bench`: how fast an env runs here and under Gymnasium, and with which settings."""

import json
import math
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table

from stepwell._bench.comparison import CEILING, compare
from stepwell._bench.race import Rate, abbreviate
from stepwell._bench.search import Findings, Trial, search
from stepwell._cli import options
from stepwell._cli.loading import building, load_env
from stepwell._cli.output import (
    console,
    count_of,
    print_json,
    print_table,
    status,
    stdout_kept_clean,
)
from stepwell._errors import UsageError
from stepwell._system import machine

_COMPARISON_SHARE = 0.2  # Of the time. Starting the contenders takes some more.


def bench(
    env: options.Env,
    policy_ms: Annotated[
        float,
        typer.Option(metavar="T", help="CPU milliseconds that one call of your policy takes."),
    ] = 0.0,
    num_envs: Annotated[int, options.count_option("How many envs the comparison uses.")] = 16,
    max_envs: Annotated[int, options.count_option("The most envs that the search may use.")] = 256,
    seconds: Annotated[float, typer.Option(metavar="T", help="The time to spend, roughly.")] = 30.0,
    kwargs: options.Kwargs = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare stepwell with Gymnasium's vector envs, and search for the fastest settings."""
    if not 0 <= policy_ms < math.inf:
        raise UsageError(f"--policy-ms must be 0 or more milliseconds, not {policy_ms}.")
    options.check_duration(seconds, "--seconds")
    env_kwargs, policy_seconds = options.parse_kwargs(kwargs), policy_ms / 1000
    with stdout_kept_clean(as_json):
        source = load_env(env)
        with building(env), status("Comparing"):
            rates = compare(
                source, num_envs, env_kwargs, policy_seconds, seconds * _COMPARISON_SHARE
            )
        if not as_json:
            _print_comparison(console(), env, num_envs, policy_ms, rates)
        with status("Searching") as update:
            findings = search(
                source,
                env_kwargs,
                policy_seconds=policy_seconds,
                max_envs=max_envs,
                seconds=seconds * (1 - _COMPARISON_SHARE),
                on_trial=lambda trial: update(f"Searching: tried {_keywords(trial)}"),
            )
    code = _code(env, isinstance(source, str), env_kwargs, findings.best)
    if not as_json:
        _print_findings(console(), findings, code, max_envs)
        return
    print_json(
        {
            "env": env,
            "cores": machine.usable_cores(),
            "num_envs": num_envs,
            "policy_ms": policy_ms,
            "comparison": {
                name: rate.median if isinstance(rate, Rate) else None
                for name, rate in rates.items()
            },
            "trials": [_facts_of(trial) for trial in findings.trials],
            "best": _facts_of(findings.best),
            "code": code,
        }
    )


def _facts_of(trial: Trial) -> dict[str, Any]:
    rate = None if trial.failure else trial.steps_per_second
    return {**trial.shape._asdict(), "recv": trial.recv, "steps_per_second": rate}


def _keywords(trial: Trial) -> str:
    backend, workers, num_envs = trial.shape
    count = "" if backend == "inline" or workers is None else f"workers={workers}, "
    return f'num_envs={num_envs}, {count}backend="{backend}"'


def _code(name: str, is_id: bool, env_kwargs: dict[str, Any], best: Trial) -> str:
    env = json.dumps(name, ensure_ascii=False) if is_id else name.replace(":", ".")
    given = f", env_kwargs={env_kwargs!r}" if env_kwargs else ""
    return f"stepwell.Pool({env}, {_keywords(best)}{given})"


def _table(*headers: str) -> Table:
    first, *numbers = headers
    return Table(
        first, *(Column(name, justify="right") for name in numbers), box=None, pad_edge=False
    )


def _print_comparison(
    out: Console, env: str, num_envs: int, policy_ms: float, rates: dict[str, Rate | str]
) -> None:
    policy = f", with a policy of {policy_ms:g} ms" if policy_ms else ""
    cores = count_of(machine.usable_cores(), "core")
    out.print(f"{env}: {count_of(num_envs, 'env')} on {cores}{policy}\n", soft_wrap=True)
    ceiling = rates.get(CEILING)
    table = _table("", "steps/s", "spread", *["of ceiling"] * isinstance(ceiling, Rate))
    for name, rate in rates.items():
        if isinstance(rate, Rate):
            share = [f"{rate.median / ceiling.median:.0%}"] if isinstance(ceiling, Rate) else []
            table.add_row(name, abbreviate(rate.median), f"{rate.spread:.0%}", *share)
    print_table(out, table)
    for name, rate in rates.items():
        if isinstance(rate, str):
            out.print(f"{name} could not start: {rate}", soft_wrap=True)
    if ceiling is None:
        out.print("These envs are stepped as one block, so Gymnasium cannot run them.\n")
    else:
        out.print("The ceiling is one process per core that steps bare envs, with no policy.\n")


def _print_findings(out: Console, findings: Findings, code: str, max_envs: int) -> None:
    best, table = findings.best, _table("backend", "workers", "num_envs", "recv", "steps/s")
    for trial in sorted(findings.trials, key=lambda trial: -trial.steps_per_second):
        if not trial.failure:
            shape = (each or "default" for each in trial.shape)
            cells = *shape, trial.recv or "all", abbreviate(trial.steps_per_second)
            table.add_row(*map(str, cells), style="bold" if trial is best else None)
    print_table(out, table)
    notes = [
        f"Not run: {_keywords(each)}: {each.failure}" for each in findings.trials if each.failure
    ]
    if not findings.complete:
        notes.append("The time ran out with settings left to try. Raise --seconds.")
    if best.shape.num_envs == max_envs:
        notes.append("More envs may be faster still. Raise --max-envs if you can use them.")
    if best.shape.backend != "process":
        notes.append("With this backend the envs run in your process: a crash of theirs ends it.")
    for note in notes:
        out.print(note, soft_wrap=True)
    use = (
        f"pool.recv({best.recv}) and pool.send(actions, batch.ids)" if best.recv else "pool.step()"
    )
    if notes:
        out.print()
    out.print(f"Use this, with {use}:\n", soft_wrap=True)
    out.print(f"pool = {code}", style="bold", soft_wrap=True)
