"""The engine for simulators that step many envs in one call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from stepwell._engines.base import Engine, Server
from stepwell._engines.compiled.job import Job
from stepwell._engines.compiled.member import BlockMember, call_and_write_back
from stepwell._engines.compiled.server import native_server
from stepwell._errors import UsageError
from stepwell._state.snapshot import pack, unpack
from stepwell._system import monotonic
from stepwell._transport.board import SLOT_BYTES, BlobColumn, Board, Frame, Index
from stepwell._transport.messages import Description, Failure, Setter, Work
from stepwell._transport.row_writer import RowWriter
from stepwell._transport.status import WHOLE_BLOCK, Doing
from stepwell._values.pickling import Sealed
from stepwell._values.records import info_record_format
from stepwell._values.spaces import Array

InfoColumns = Mapping[str, Array] | None
Options = Sequence[tuple[list[int], Mapping[str, Any]]]  # Each with the rows that it is for.
Tasks = Sequence[Mapping[str, Any]] | None


class Simulator(ABC):
    """Many envs that are stepped together. `rows` are ascending int64 arrays.

    `reset` and `step` write observations to `board.now.arrays`, and return the infos as one
    array per key with a row for each of `rows`, whose dtype and shape never change. If either
    raises, all of its rows fail. To fail single rows, it puts their exceptions in `failures`.
    """

    # Whether `step` resets the envs that end, after it has copied their rows to `board.final`.
    resets_in_step = False

    board: Board
    # Set if a step, or a reset with no seeds and options, is no more than a run of this job, which
    # then writes the infos too. The thread backend may run it without asking the simulator.
    job: Job | None = None

    def __init__(self) -> None:
        self.failures: dict[int, Exception] = {}

    @abstractmethod
    def describe(self) -> Description: ...

    def open(self, board: Board) -> None:
        self.board = board

    @abstractmethod
    def reset(self, rows: Array, seeds: Mapping[int, int], options: Options) -> InfoColumns:
        """`seeds` has the rows that get a new seed. The others go on with their generators."""

    @abstractmethod
    def step(self, rows: Array, autoreset: bool) -> InfoColumns:
        """Read `board.actions`; write `rewards`, `terminated` and `truncated` too."""

    def give_tasks(self, rows: Array, tasks: Tasks, places: Array, stride: int) -> bool:
        """As `Engine.give_tasks`."""
        return False

    def get(self, row: int, name: str) -> Any:
        """A copy of one env's attribute."""
        raise AttributeError(f"a compiled env has no attribute {name!r}.")

    def set(self, row: int, name: str, value: Any) -> None:
        raise UsageError(f"{name!r} cannot be set on a compiled env. Pass it in env_kwargs.")

    def render(self, row: int) -> Any:
        """One env's frame, or None with no render mode."""
        return None

    @abstractmethod
    def identity(self) -> str:
        """The task, with those of its options that `save` leaves out."""

    @abstractmethod
    def save(self, row: int) -> dict[str, Any]:
        """One env's state as plain values and arrays, whose names are stored for good."""

    @abstractmethod
    def load(self, row: int, saved: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def reseed(self, row: int, seed: int) -> None: ...

    def renew(self, row: int) -> None:  # noqa: B027
        """Undo all changes to an env that outlast a reset."""

    def close(self) -> None:  # noqa: B027
        """Release what the garbage collector would not."""


class _InfoWriter:
    """Writes columns of infos, whose keys, dtypes and shapes are those of `example`."""

    def __init__(self, writer: RowWriter, blobs: BlobColumn, example: Mapping[str, Array]) -> None:
        self._writer, self._blobs = writer, blobs
        header, record = info_record_format(example)
        self._size = size = len(header) + record.itemsize
        self._fits = size <= SLOT_BYTES
        count = len(blobs.sizes)
        self._bytes = blobs.data[:, :size] if self._fits else np.empty((count, size), np.uint8)
        self._header = np.frombuffer(header, np.uint8)
        self._headers = self._bytes[:, : len(header)]
        records = self._bytes[:, len(header) :].view(record)[:, 0]
        self._columns = [records[name] for name in record.names or ()]

    def write(self, index: Index, infos: Mapping[str, Array]) -> None:
        self._headers[index] = self._header
        for target, column in zip(self._columns, infos.values(), strict=True):
            target[index] = column
        if self._fits:
            self._blobs.sizes[index] = self._size
        else:
            for row in np.arange(len(self._bytes))[index].tolist():
                self._writer.put(self._blobs, row, self._bytes[row].tobytes())


class BlockEngine(Engine):
    """Runs a simulator, and does what they all share: autoreset, infos, failures and timing."""

    def __init__(
        self,
        writer: RowWriter,
        setters: Mapping[int, Mapping[str, Setter]],
        *,
        make_simulator: Sealed[Callable[[int], Simulator]],
        count: int,
    ) -> None:
        super().__init__(writer, setters)
        self._simulator = make_simulator.open()(count)
        self._all_rows = np.arange(count)
        self._needs_new_seed = set(range(count))
        self._discarded: set[int] = set()
        self._has_infos = False
        self._info_writers: dict[tuple[str, ...], _InfoWriter] = {}

    def describe(self) -> Description:
        return self._simulator.describe()

    def open(self, num_envs: int, *, build: bool) -> None:
        self.writer.begin(Doing.BUILDING, WHOLE_BLOCK)
        # A predecessor may have left some on the board.
        self._has_infos = not build and self._simulator.job is None
        self._simulator.open(self.writer.board)
        for row in self.setters:
            self._apply_setters(row)

    def _apply_setters(self, row: int) -> None:
        for setter in self.setters.get(row, {}).values():
            call_and_write_back(setter.open(), BlockMember(self._simulator, row))

    def rebuild(self, row: int) -> None:
        if row in self._discarded:
            self._discarded.remove(row)
            self._simulator.renew(row)
            self._apply_setters(row)

    def native_server(self) -> Server | None:
        return native_server(self._simulator.job, self.writer, self._needs_new_seed)

    def env(self, row: int) -> Any:
        self.rebuild(row)
        return BlockMember(self._simulator, row)

    def as_call_of(self, row: int, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return partial(call_and_write_back, function)

    def give_tasks(
        self, rows: Sequence[int], tasks: Tasks, places: Sequence[int], stride: int
    ) -> bool:
        return self._simulator.give_tasks(np.array(rows, np.int64), tasks, np.array(places), stride)

    def identity(self, row: int) -> str:
        return self._simulator.identity()

    def save(self, row: int, *, partly: bool = False) -> bytes:
        return pack(self._simulator.save(row))

    def load(self, row: int, state: bytes) -> None:
        self._simulator.load(row, unpack(state))
        self._needs_new_seed.discard(row)
        self._discarded.discard(row)

    def reseed(self, row: int, seed: int) -> None:
        self._simulator.reseed(row, seed)

    def discard(self, row: int) -> None:
        self._discarded.add(row)
        self._needs_new_seed.add(row)

    def close(self) -> dict[int, Failure]:
        self.writer.begin(Doing.CLOSING, WHOLE_BLOCK)
        try:
            self._simulator.close()
        except BaseException as error:
            return {0: self.writer.failure(error)}
        return {}

    def reset(self, rows: Sequence[int], request: Work) -> None:
        numbers, index = self._select(request.rows)
        try:
            started = self.writer.begin(Doing.RESETTING, WHOLE_BLOCK)
            for row in self._discarded.intersection(rows) if self._discarded else ():
                self.rebuild(row)
            infos = self._simulator.reset(numbers, self._seeds(rows, request), _options(request))
            self._write_infos(self.writer.board.now, index, infos)
        except BaseException as error:
            self._fail(rows, error)
        else:
            self._answer(rows, index, self.writer.board.reset_seconds, started)

    def step(self, rows: Sequence[int], request: Work) -> None:
        numbers, index = self._select(request.rows)
        board = self.writer.board
        try:
            started = self.writer.begin(Doing.STEPPING, WHOLE_BLOCK)
            infos = self._simulator.step(numbers, request.autoreset)
            if infos or self._has_infos:
                self._write_infos(board.now, index, infos)
            if request.autoreset and not self._simulator.resets_in_step:
                ended = (board.terminated | board.truncated)[index].nonzero()[0]
                if len(ended):
                    self._autoreset(numbers, ended, infos)
        except BaseException as error:
            self._fail(rows, error)
        else:
            self._answer(rows, index, board.step_seconds, started)

    def _autoreset(self, rows: Array, positions: Array, infos: InfoColumns) -> None:
        board, ended = self.writer.board, rows[positions]
        board.final.copy_observations_from(board.now, ended)
        final_infos = infos and {key: column[positions] for key, column in infos.items()}
        self._write_infos(board.final, ended, final_infos)
        self._write_infos(board.now, ended, self._simulator.reset(ended, {}, ()))

    def _select(self, rows: Sequence[int] | None) -> tuple[Array, Index]:
        if rows is None:
            return self._all_rows, slice(None)
        numbers = np.array(rows, np.int64)
        return numbers, numbers

    def _seeds(self, rows: Sequence[int], request: Work) -> dict[int, int]:
        renewed = self._needs_new_seed.intersection(rows) if self._needs_new_seed else set()
        self._needs_new_seed -= renewed
        seeds = {
            row: self.writer.seed_for(row, request.seeds.get(row), newly_built=True)
            for row in {*request.seeds, *renewed}
        }
        return {row: seed for row, seed in seeds.items() if seed is not None}

    def _write_infos(self, frame: Frame, index: Index, infos: InfoColumns) -> None:
        blobs = frame.infos
        if not infos:
            if self._has_infos:
                blobs.sizes[index] = 0
            return
        self._has_infos = True
        writer = self._info_writers.get(key := (blobs.name, *infos))
        if writer is None:
            writer = self._info_writers[key] = _InfoWriter(self.writer, blobs, infos)
        writer.write(index, infos)

    def _answer(self, rows: Sequence[int], index: Index, seconds: Array, started: float) -> None:
        now = monotonic()
        seconds[index] += (now - started) / len(rows)
        if failures := self._simulator.failures:
            rows = [row for row in rows if row not in failures]
            index = np.array(rows, np.int64)
            while failures:
                row, error = failures.popitem()
                self._needs_new_seed.add(row)
                self.writer.fail([row], error)
        self.writer.answer_block(rows, index, now)

    def _fail(self, rows: Sequence[int], error: BaseException) -> None:
        self._simulator.failures.clear()
        self._needs_new_seed.update(rows)
        self.writer.fail(rows, error)


def _options(request: Work) -> Options:
    rows_of: dict[Sealed[Any], list[int]] = {}
    for row, sealed in request.attached.items():
        rows_of.setdefault(sealed, []).append(row)
    return [(rows, given) for sealed, rows in rows_of.items() if (given := sealed.open())]
