"""`stepwell run` on a multi-agent env: a thread plays each role, and each gets its own returns."""

import json
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from rich.console import Console

from stepwell._agents.pool import MultiAgentPool
from stepwell._agents.seat import Seat
from stepwell._cli.returns import evaluation_of, facts_of, print_fact, print_returns
from stepwell._envs.pool import EnvSource, Pool
from stepwell._episodes.collect import collect
from stepwell._episodes.evaluate import evaluate
from stepwell._episodes.evaluation import Evaluation
from stepwell._episodes.policy import Policy
from stepwell._errors import EnvError, SeatError, SeveralAgents, UsageError
from stepwell._store.survey import Survey
from stepwell._system.signals import LONGEST_SLEEP


class RoleResult(NamedTuple):
    name: str
    agents: list[Any]
    evaluation: Evaluation


def open_pool(
    source: EnvSource, num_envs: int, roles: str | None, **options: Any
) -> Pool | MultiAgentPool:
    """Only a built env can tell that it has several agents, unless `roles` says so."""
    if roles is not None:
        return MultiAgentPool(source, num_envs, roles=_parse_roles(roles), **options)
    try:
        return Pool(source, num_envs, **options)
    except (EnvError, SeveralAgents) as error:
        if not isinstance(error.__cause__ or error, SeveralAgents):
            raise
    return MultiAgentPool(source, num_envs, **options)


def _parse_roles(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        example = """--roles '{"red": ["player_0"], "blue": ["player_1"]}'"""
        raise UsageError(f"--roles is not JSON ({error}). Write, for example, {example}.") from None


def play_roles(
    pool: MultiAgentPool,
    policy: Policy | None,
    role: str | None,
    folder: Path | None,
    *,
    resume: bool,
    progress: bool,
    **arguments: Any,
) -> list[RoleResult]:
    """`policy` plays `role` against random actions, or else every role."""
    if role is not None and role not in pool.roles:
        raise UsageError(f"--role is {role!r}, but the roles are {pool.roles}.")
    if resume:
        raise UsageError(
            "--resume cannot be used with a multi-agent env: the roles' stores may lack different "
            "episodes. Use another folder."
        )

    def play(name: str, seat: Seat) -> Evaluation:
        own = policy if role in (None, name) else None
        shown = progress and name == next(iter(pool.roles))
        with seat:
            if folder is None:
                return evaluate(seat, own, progress=shown, **arguments)
            path = folder / _folder_name(name)
            collect(seat, own, store=path, progress=shown, **arguments)
        return evaluation_of(Survey.of_undamaged(path))

    with ThreadPoolExecutor(len(pool.roles)) as threads:
        try:
            futures = {name: threads.submit(play, name, pool.seat(name)) for name in pool.roles}
            while wait(futures.values(), LONGEST_SLEEP).not_done:
                pass
            errors = [error for future in futures.values() if (error := future.exception())]
        except BaseException:
            pool.close()  # On Ctrl-C, this is what ends the threads.
            raise
    if errors:  # A `SeatError` only tells that another role has failed.
        raise min(errors, key=lambda error: isinstance(error, SeatError))
    return [RoleResult(name, pool.roles[name], each.result()) for name, each in futures.items()]


def facts_of_roles(results: list[RoleResult]) -> dict[str, Any]:
    roles = {
        name: {"agents": [str(agent) for agent in agents]}
        | (facts_of(evaluation) if len(evaluation.returns) else {"episodes": 0})
        for name, agents, evaluation in results
    }
    returns = [each for result in results for each in result.evaluation.returns.tolist()]
    return {"mean_return": sum(returns) / len(returns) if returns else None, "roles": roles}


def print_roles(out: Console, results: list[RoleResult]) -> None:
    for name, agents, evaluation in results:
        print_fact(out, "Role", name, f"  ({', '.join(map(str, agents))})")
        if len(evaluation.returns):
            print_returns(out, evaluation)
        else:
            print_fact(out, "Return", "", "none: its agents never acted")
        out.print()


def _folder_name(role: str) -> str:
    return quote(role, safe="").replace(".", "%2E") or "%"
