"""Brings a worker's envs back to where they stood: by loading a state, and playing on from it."""

import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

from stepwell._errors import EnvError
from stepwell._state.snapshot import Uncopyable
from stepwell._system import monotonic
from stepwell._transport.history import (
    Checkpoint,
    History,
    Kind,
    Saved,
    action_columns,
    checksum,
    ending,
)
from stepwell._transport.messages import Failed, Failure, Op, Work
from stepwell._transport.status import DOING, Doing
from stepwell._values.pickling import ValuePickler
from stepwell._worker.runner import LocalRunner

_OPS = {int(op): op for op in (Op.STEP_WITH_AUTORESET, Op.STEP, Op.RESET)}


class Rewinder:
    def __init__(self, runner: LocalRunner) -> None:
        self._runner, self._engine, self._writer = runner, runner.engine, runner.writer
        self._setters = cast(dict[int, Any], self._engine.setters)
        self._before_resets: dict[int, Checkpoint] = {}

    def save(self, row: int, ticket: int) -> bytes:
        self._writer.take_up(ticket, eager=False)
        self._writer.begin(Doing.SAVING, row)
        try:
            return self._engine.save(row)
        except Uncopyable as error:
            error.before_reset = self._before_resets.get(row)
            raise

    def checkpoint(self, row: int, ticket: int) -> tuple[Checkpoint | None, float]:
        """Return the env's checkpoint, if it has one, and the seconds that it took.

        An env that cannot be copied is saved in part before its resets, for the next call.
        """
        if self._engine.is_awaiting(row):  # To wait for it would hold up its neighbours.
            return None, 0.0
        started = monotonic()
        try:
            return Checkpoint(ticket, self.save(row, ticket), False), monotonic() - started
        except Uncopyable:
            self._engine.save_before_resets(row, partial(self._keep, row))
            return self._before_resets.pop(row, None), monotonic() - started

    def _keep(self, row: int, state: bytes) -> None:
        self._before_resets[row] = Checkpoint(self._writer.ticket, state, True)

    def rebuild(self, row: int, ticket: int) -> None:
        self._writer.take_up(ticket, eager=False)
        self._engine.discard(row)
        self._engine.rebuild(row)

    def restore(self, rows: Sequence[int], work: Work) -> None:
        writer = self._writer
        saved: dict[int, Saved] = {row: work.attached[row].open() for row in rows}
        for row, each in saved.items():
            each.hand_over_setters(self._setters.setdefault(row, {}))
        histories = {row: each.history for row, each in saved.items()}
        failures = self.replay(histories, work.ticket, work.seeds, is_awaited=True)
        writer.take_up(work.ticket, work.eager)
        for row in rows:
            if row in failures:
                writer.send(Failed(work.ticket, [row], failures[row]))
                writer.answer_by_message.add(row)
            else:
                writer.board.write_row(row, saved[row].row, writer.put)
                writer.answer(row)

    def replay(
        self,
        histories: Mapping[int, History],
        ticket: int,
        seeds: Mapping[int, int],
        *,
        is_awaited: bool,
    ) -> dict[int, Failure]:
        """Play histories again, and return the failures. Their envs' next resets rebuild them.

        `is_awaited` says that the caller would take a row that shows `ticket` for its reply.
        """
        failures: dict[int, Failure] = {}
        for row, history in histories.items():
            self._before_resets.pop(row, None)
            self._attempt(row, failures, self._load, history.state, ticket)
        tapes = {
            row: _Tape(history)
            for row, history in histories.items()
            if len(history.entries) and row not in failures
        }
        if tapes:
            with self._without_setters([row for row in tapes if histories[row].state is None]):
                self._play(tapes, ticket, failures, is_awaited)
        for row in seeds.keys() - failures.keys():
            self._attempt(row, failures, self._reseed, seeds[row])
        for row in failures:
            self._engine.discard(row)
        return failures

    @contextmanager
    def _without_setters(self, rows: list[int]) -> Iterator[None]:
        """Keep `set_attr` from being applied early: a new env's history has it in its place."""
        setters = self._setters
        kept = {row: setters.pop(row) for row in rows if row in setters}
        try:
            yield
        finally:
            setters.update(kept)

    def _attempt(
        self, row: int, failures: dict[int, Failure], function: Callable[..., Any], *args: Any
    ) -> None:
        try:
            function(row, *args)
        except BaseException as error:
            self._writer.status[DOING] = Doing.RESTORING
            failures[row] = self._writer.failure(error)

    def _load(self, row: int, state: bytes | None, ticket: int) -> None:
        if self._engine.is_awaiting(row):  # A request that this one replaces still runs.
            self._engine.env(row)
        self._writer.take_up(ticket, eager=False)
        self._writer.begin(Doing.RESTORING, row)
        if state is None:
            self._engine.discard(row)
        else:
            self._engine.load(row, state)

    def _reseed(self, row: int, seed: int) -> None:
        self._writer.begin(Doing.RESTORING, row)
        self._writer.seed_for(row, seed, newly_built=False)
        self._engine.reseed(row, seed)

    def _play(
        self, tapes: dict[int, "_Tape"], ticket: int, failures: dict[int, Failure], is_awaited: bool
    ) -> None:
        """Play the envs side by side, so that compiled ones and those that await lose no speed."""
        runner, board = self._runner, self._writer.board
        rows = sorted(tapes)
        seconds = board.step_seconds[rows], board.reset_seconds[rows]
        with runner.running():
            for place in range(max(len(tape.kinds) for tape in tapes.values())):
                works: dict[int, Work] = {}
                for row in rows:
                    if place < len(tapes[row].kinds) and row not in failures:
                        self._attempt(row, failures, self._prepare, tapes[row], place, works)
                for work in works.values():
                    if is_awaited:  # The runner drops these messages, so no row shows as answered.
                        self._writer.answer_by_message.update(work.rows or ())
                    runner.run(work._replace(ticket=ticket))
                failures |= runner.failures
        board.step_seconds[rows], board.reset_seconds[rows] = seconds

    def _prepare(self, row: int, tape: "_Tape", place: int, works: dict[int, Any]) -> None:
        """Compare the env's row with what the caller saw, and add its next request to `works`."""
        board, kind, history = self._writer.board, tape.kinds[place], tape.history
        extra = history.extras.get(place)
        attached = extra and extra.attached
        if tape.latest is not None and tape.seen[place]:
            self._compare(row, tape, place, attached if kind == Kind.CHECK else None)
        if kind in _OPS:
            work = works.get(kind) or works.setdefault(kind, Work(0, _OPS[kind], False, [], {}, {}))
            work.rows.append(row)
            if attached:
                work.attached[row] = attached
            if kind != Kind.RESET:
                for target, column in zip(board.actions, tape.actions, strict=True):
                    target[row] = column[place]
            elif (seed := history.seed(place)) is not None:
                work.seeds[row] = seed
            tape.latest = kind
        elif kind == Kind.RESTORE:
            tape.latest = None  # What the caller saw next was the snapshot's row.
            if (seed := history.seed(place)) is not None:
                self._reseed(row, seed)
        elif kind == Kind.CALL and attached:
            self._call(row, attached.open())

    def _call(self, row: int, function: Callable[[Any], Any]) -> None:
        env = self._engine.env(row)
        self._writer.begin(Doing.CALLING, row)
        try:
            self._writer.awaited(self._engine.as_call_of(row, function)(env))
        except Exception:  # It may have raised the first time too. The rows will tell.
            return

    def _compare(self, row: int, tape: "_Tape", place: int, objects: Any) -> None:
        board, what = self._writer.board, None
        if checksum(board, row) != tape.seen[place]:
            what = "observation"
        elif objects and board.now.objects:
            if _plain(board.now.objects.get(row)) != _plain(objects.open()):
                what = "observation"
        if tape.latest != Kind.RESET:
            if board.rewards[row].tobytes() != tape.rewards[place].tobytes():
                what = what or "reward"
            elif ending(board, row) != tape.ended[place]:
                what = what or "end of the episode"
        if what:
            raise EnvError(
                f"the same requests gave another {what} than the first time. The env depends on "
                "more than its seed and its actions: a clock, a file, a server, or another env."
            )


class _Tape:
    """One history as it is played."""

    def __init__(self, history: History) -> None:
        entries = history.entries
        self.history, self.actions = history, action_columns(entries)
        self.kinds: list[int] = entries["kind"].tolist()
        self.seen, self.ended, self.rewards = entries["seen"], entries["ended"], entries["reward"]
        self.latest: int | None = None  # The kind of the entry that wrote the env's row.


def _plain(pickles: bytes) -> bytes:
    """Pickle so that equal values give equal bytes, whichever of their parts are one object."""
    source, target = io.BytesIO(pickles), io.BytesIO()
    pickler = ValuePickler(target)
    pickler.fast = True
    try:
        while source.tell() < len(pickles):
            pickler.dump(pickle.load(source))
    except Exception:  # A value that contains itself.
        return pickles
    return target.getvalue()
