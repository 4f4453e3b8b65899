"""`stepwell check`: whether an env is fit for a pool, with a fix for each fault."""

from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from stepwell._cli import options
from stepwell._cli.checkup import Checkup, Finding
from stepwell._cli.loading import load_env, load_policy
from stepwell._cli.output import (
    console,
    count_of,
    print_json,
    print_table,
    status,
    stdout_kept_clean,
)

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}


def check(
    env: options.Env,
    policy: options.PolicyName = None,
    max_episode_steps: Annotated[int, options.STEP_LIMIT] = 200,
    timeout: Annotated[
        float, typer.Option(metavar="T", help="Seconds that a step, reset or build may take.")
    ] = 60.0,
    kwargs: options.Kwargs = None,
    as_json: options.AsJson = False,
) -> None:
    """Say whether an env is fit for a pool, and how to mend what is not."""
    options.check_duration(timeout, "--timeout")
    env_kwargs = options.parse_kwargs(kwargs)
    with stdout_kept_clean(as_json):
        source, act = load_env(env), load_policy(policy)
        with status(f"Checking {env}"):
            checkup = Checkup(env, source, env_kwargs, act, max_episode_steps, timeout)
            findings = list(checkup.findings())
    fit = all(finding.status != "failed" for finding in findings)
    if as_json:
        print_json({"env": env, "fit": fit, "findings": [each._asdict() for each in findings]})
    else:
        _print_findings(console(), env, findings, fit)
    raise typer.Exit(0 if fit else 1)


def _print_findings(out: Console, env: str, findings: list[Finding], fit: bool) -> None:
    table = Table.grid(Column(), Column(), Column(overflow="fold"), padding=(0, 2))
    for finding in findings:
        table.add_row(Text(finding.status, _STYLES[finding.status]), finding.check, finding.message)
        if finding.fix:
            table.add_row("", "", f"{'Tip' if finding.status == 'ok' else 'Fix'}: {finding.fix}")
    print_table(out, table)
    for finding in findings:
        if finding.detail:
            out.print(f"{finding.detail}\n", soft_wrap=True)
    warnings = sum(finding.status == "warning" for finding in findings)
    verdict = "is fit for a pool" if fit else "is not fit for a pool yet"
    but = f", with {count_of(warnings, 'warning')}" if fit and warnings else ""
    out.print(f"{env} {verdict}{but}.", style="bold", soft_wrap=True)
