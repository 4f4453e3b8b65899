"""The arguments and options that several commands take."""

import json
import math
from typing import Annotated, Any

import typer

from stepwell._errors import UsageError

_LARGEST_COUNT = 10**15


def count_option(purpose: str) -> Any:
    return typer.Option(min=1, metavar="N", help=purpose, callback=_check_not_huge)


def _check_not_huge(count: int | None) -> int | None:
    """Refuse a huge count. Typer's own `max` would show the limit in each option's help."""
    if count is not None and count > _LARGEST_COUNT:
        raise typer.BadParameter(f"{count} is more than {_LARGEST_COUNT:,}.")
    return count


Env = Annotated[
    str,
    typer.Argument(
        metavar="ENV",
        help="An id such as CartPole-v1, or module:factory. The working directory is importable.",
    ),
]
PolicyName = Annotated[
    str | None,
    typer.Option(
        metavar="MODULE:FUNCTION", help="From a Batch to actions. By default they are random."
    ),
]
STEP_LIMIT = count_option("Truncate each episode at this length.")
Kwargs = Annotated[
    str | None,
    typer.Option("--kwargs", metavar="JSON", help="Keyword arguments of the env, as an object."),
]
AsJson = Annotated[
    bool, typer.Option("--json", help="Print one JSON object, and all else to stderr.")
]


def parse_kwargs(text: str | None) -> dict[str, Any]:
    example = """such as --kwargs '{"render_mode": "rgb_array"}'"""
    try:
        kwargs = {} if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        advice = f"Write an object, {example}."
        if text and ":" in text and '"' not in text:
            advice += ' If your shell has removed the double quotes, write each as \\".'
        raise UsageError(f"--kwargs is not JSON ({error}): {text:.80}. {advice}") from None
    if not isinstance(kwargs, dict):
        raise UsageError(f"--kwargs must be a JSON object, {example}, not {text!r:.80}.")
    return kwargs


def check_duration(seconds: float, option: str) -> None:
    if not 0 < seconds < math.inf:
        raise UsageError(f"{option} must be more than 0 seconds, not {seconds}.")
