"""`stepwell show`: what is in an episode store, as a table, a plot or a video."""

import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from stepwell._cli import options
from stepwell._cli.output import (
    console,
    count_of,
    figure,
    print_error,
    print_json,
    stdout_kept_clean,
)
from stepwell._cli.plot import draw_plot, plot_format
from stepwell._cli.returns import evaluation_of, facts_of, print_errors, print_fact, print_returns
from stepwell._cli.transcript import print_entry, print_transcript
from stepwell._cli.video import check_video, encode_gif, film
from stepwell._episodes.progress import counted
from stepwell._errors import StoreError, UsageError
from stepwell._store.archive import read_episode, read_summaries
from stepwell._store.episode import Episode
from stepwell._store.folder import check_path, open_when_free
from stepwell._store.manifest import Manifest
from stepwell._store.reader import EpisodeStore, files_of
from stepwell._store.survey import Survey
from stepwell._values.spaces import Array

_MOST_ROWS = 12
_MOST_FAILURES = 10
_FILES_WORTH_A_BAR = 2000


def show(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="An episode store.")],
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw returns and lengths: png, svg or pdf.")
    ] = None,
    episode: Annotated[
        int | None,
        typer.Option(min=0, metavar="K", help="Only this episode; text as a transcript."),
    ] = None,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a GIF of that episode.")
    ] = None,
    agent: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose transcript or video.")
    ] = None,
    env: Annotated[
        str | None,
        typer.Option("--env", metavar="ENV", help="Replay the video on this id or module:factory."),
    ] = None,
    kwargs: options.Kwargs = None,
    as_json: options.AsJson = False,
) -> None:
    """Summarise an episode store, and check its files for damage."""
    if video is None and (env, kwargs) != (None, None):
        raise UsageError("--env and --kwargs are about the video. Add --video FILE.")
    if episode is None and agent is not None:
        raise UsageError("--agent is about one episode. Add --episode K.")
    if video is not None:
        if episode is None:
            raise UsageError("--video needs --episode K, the index of the episode to film.")
        check_video(video)
    kind = plot and plot_format(plot)
    env_kwargs = None if kwargs is None else options.parse_kwargs(kwargs)

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Reported below.
        store = EpisodeStore(folder)
    failures, manifest = [], None
    try:
        manifest = Manifest.read(store.path)
    except StoreError as error:
        failures.append(error)
    chosen = files_of(store) if episode is None else _file_of(store, episode)
    whole = episode is None or plot is not None  # One point would make no plot.
    files = files_of(store) if whole else chosen
    shown = sys.stderr.isatty() and len(files) >= _FILES_WORTH_A_BAR
    with counted(files, len(files), shown=shown) as each_file:
        survey = Survey.of(store.path, each_file)
    failures += survey.failures
    name = ", ".join(manifest.env_names()) if manifest else "unknown env"

    notes: list[Sequence[str]] = []
    if not len(survey.rows) and (plot or video):
        raise failures[-1] if failures else UsageError(f"{folder} has no episodes to draw yet.")
    if plot and kind:
        notes.append(_save(plot, draw_plot(survey, name, kind), "Plot"))
    if video:
        with stdout_kept_clean(True):
            if not (played := _episodes_of(store.path, chosen[0], agent)):
                raise UsageError(f"no agent of this seat took part in episode {episode}.")
            with film(played[0], manifest, env, env_kwargs) as footage:
                notes.append(_save(video, encode_gif(footage), "Video", footage.about))

    with np.errstate(invalid="ignore", over="ignore"):  # Returns may be infinite.
        if as_json:
            print_json(_facts(store, manifest, survey, failures))
        else:
            in_full = not (whole or video or survey.failures)
            episodes = _episodes_of(store.path, chosen[0], agent) if in_full else []
            _print_report(name, manifest, survey, files[:, 0] if whole else None, episodes, notes)
    for failure in failures[:_MOST_FAILURES]:
        print_error(str(failure))
    if len(failures) > _MOST_FAILURES:
        more = count_of(len(failures) - _MOST_FAILURES, "more file")
        print_error(f"{more} cannot be read. --json lists them all.")
    if failures:
        raise typer.Exit(1)


def _file_of(store: EpisodeStore, index: int) -> Array:
    indices = files_of(store)[:, 0]
    if index not in indices:
        span = f", from {indices[0]} to {indices[-1]}" if len(indices) else ""
        raise UsageError(f"there is no episode {index}: the store has {len(indices):,}{span}.")
    found: Array = files_of(store)[indices == index]
    return found


def _episodes_of(folder: Path, file: Array, agent: str | None) -> list[Episode]:
    """Those in one file: of all its agents, unless one is named."""
    index, count = file.tolist()
    names = [str(summary.agent) for summary in read_summaries(folder, index, count)]
    if agent is not None and agent not in names:
        known = "no agents" if names == ["None"] else f"the agents {', '.join(names)}"
        raise UsageError(f"episode {index} has no agent {agent!r}. It has {known}.")
    positions = range(count) if agent is None else [names.index(agent)]
    return [read_episode(folder, index, count, position) for position in positions]


def _save(path: Path, content: bytes, label: str, about: str = "") -> Sequence[str]:
    target = check_path(path, f"the {label.lower()} needs the path of a file")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open_when_free(target, "wb") as file:
            file.write(content)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from None
    return label, str(path), about and f"  ({about})"


def _facts(
    store: EpisodeStore, manifest: Manifest | None, survey: Survey, failures: list[StoreError]
) -> dict[str, Any]:
    return {
        "path": str(store.path),
        "env": manifest and ", ".join(manifest.env_names()),
        "seed": manifest and manifest.seed,
        **(facts_of(evaluation_of(survey)) if len(survey.rows) else {"episodes": 0, "steps": 0}),
        "bytes": survey.size,
        "errors": [str(failure) for failure in failures],
    }


def _print_report(
    name: str,
    manifest: Manifest | None,
    survey: Survey,
    indices: Array | None,
    episodes: list[Episode],
    notes: list[Sequence[str]],
) -> None:
    """`indices` are those of the whole store, or None if one was asked for: that of `episodes`."""
    out, rows = console(), survey.rows
    played = count_of(len(np.unique(rows["index"])), "episode")
    agents = f" of {count_of(len(survey.agents), 'agent')}" * _has_agents(survey)
    out.print(
        f"{name}: {played}{agents}{f', {manifest.seed_in_words()}' if manifest else ''}",
        soft_wrap=True,
    )
    if len(rows):
        out.print(
            _agent_table(survey) if indices is not None and agents else _episode_table(survey)
        )
    if len(rows) > 1 and indices is not None:
        print_returns(out, evaluation_of(survey))
    elif indices is not None:
        print_errors(out, survey.errors)
    _print_episodes(out, episodes, manifest)
    if manifest:
        for label, space in zip(("Obs", "Actions"), manifest.spaces(), strict=True):
            print_fact(out, label, "", _shortened(" ".join(str(space).split()), out))
    print_fact(out, "Size", decimal(survey.size), f"  ({count_of(rows['length'].sum(), 'step')})")
    if indices is not None and len(indices) and (gaps := indices[-1] + 1 - len(indices)):
        print_fact(
            out, "Missing", f"{gaps:,}", f"  (below index {indices[-1]}; resume to play them)"
        )
    for note in notes:
        print_fact(out, *note)


def _print_episodes(out: Console, episodes: list[Episode], manifest: Manifest | None) -> None:
    """The agents of an episode share its task and its error."""
    if episodes and episodes[0].task is not None:
        print_entry(out, "Task", episodes[0].task)
        out.print()
    if manifest:  # Only the spaces say which tuples are rows.
        for episode in episodes:
            print_transcript(out, episode, *manifest.spaces())
    if error := next((each.error for each in episodes if each.error), None):
        print_entry(out, "Error", error, "red")
        out.print()


def _shortened(text: str, out: Console) -> str:
    room = max(20, out.width - 8)
    return text if len(text) <= room else text[: room - 3] + "..."


def _has_agents(survey: Survey) -> bool:
    return any(agent is not None for agent in survey.agents)


def _episode_table(survey: Survey) -> Table:
    def cells(row: Any) -> list[str]:
        agent = [str(survey.agents[row["agent"]])] * _has_agents(survey)
        ending = " and ".join(flag for flag in ("terminated", "truncated") if row[flag])
        return [
            str(row["index"]),
            *[str(row["group"])] * has_groups,
            *agent,
            figure(row["total_reward"]),
            f"{row['length']:,}",
            "failed" if row["index"] in survey.errors else ending,
        ]

    has_groups = bool((survey.rows["group"] != survey.rows["index"]).any())
    labels = ["Group"] * has_groups + ["Agent"] * _has_agents(survey)
    header = ["Episode", *labels, "Return", "Length", "Ending"]
    return _table(header, survey.rows, cells)


def _agent_table(survey: Survey) -> Table:
    def cells(pair: Any) -> list[str]:
        agent, rows = pair
        returns = rows["total_reward"]
        figures = returns.mean(0), returns.min(0), returns.max(0), rows["length"].mean()
        return [str(agent), f"{len(rows):,}", *map(figure, figures)]

    header = ["Agent", "Episodes", "Mean return", "Least", "Most", "Mean length"]
    return _table(header, list(survey.by_agent().items()), cells)


def _table(header: list[str], items: Any, cells: Callable[[Any], Iterable[str]]) -> Table:
    """The first and the last items, if there are many."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in header:
        table.add_column(title, justify="left" if title in ("Agent", "Ending") else "right")
    end = _MOST_ROWS // 2 - 1
    for item in items if len(items) <= _MOST_ROWS else [*items[:end], None, *items[-end:]]:
        table.add_row(*(["..."] if item is None else cells(item)))
    return table
