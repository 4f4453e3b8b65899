"""A block of instances of one `kernels.Env`."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from stepwell import kernels
from stepwell._engines.compiled import classic
from stepwell._engines.compiled.block import InfoColumns, Options, Simulator, Tasks
from stepwell._engines.compiled.generators import RowGenerators
from stepwell._engines.compiled.job import Job
from stepwell._engines.compiled.kernel import infos, loops
from stepwell._engines.compiled.kernel.columns import Group, Record, Table, no_field, shared
from stepwell._engines.compiled.kernel.copies import Copies
from stepwell._engines.compiled.kernel.overrides import Overrides
from stepwell._engines.compiled.kernel.reading import attributes_assigned
from stepwell._engines.compiled.options import like_array, like_default, refuse_unknown
from stepwell._errors import UsageError
from stepwell._transport.board import Board
from stepwell._transport.messages import Description, Op, step_op
from stepwell._values.spaces import Array, Layout

_CHUNK_SECONDS = 5e-6  # Of work that a thread claims at once.
_CHUNKS_PER_THREAD = 16  # Where the cost of a step is unknown.


def is_compiled(wanted: bool) -> bool:
    """Whether a kernel will be compiled. `NUMBA_DISABLE_JIT=1` acts as `compiled=False`."""
    if not wanted:
        return False
    import numba

    return not numba.config.DISABLE_JIT


class _UncompiledJob(Job):
    loop: Callable[[int, int], None]

    def _call(self, count: int) -> None:
        self.loop(0, count)


class KernelSimulator(Simulator):
    # Whether the code is compiled for these shapes, with its helpers inlined. That pays where a
    # step takes nanoseconds.
    is_specialised = True

    def __init__(
        self, env: kernels.Env, count: int, threads: int = 1, render_mode: str | None = None
    ) -> None:
        super().__init__()
        self.definition, self.count, self.render_mode = env, count, render_mode
        self.is_compiled = is_compiled(env.compiled)
        if env.step_seconds is None:
            chunk = math.ceil(count / (threads * _CHUNKS_PER_THREAD))
        else:
            chunk = min(count, math.ceil(_CHUNK_SECONDS / env.step_seconds))
        self._job = (
            Job(count, threads, chunk) if self.is_compiled else _UncompiledJob(count, 1, count)
        )
        self.prepare, self.clear = getattr(env, "prepare", loops.nothing), loops.nothing

        size = (env.state_size or 0) + getattr(env, "scratch", 0)
        fields = env.state or {} if env.state_size is None else {"state": np.zeros(size)}
        self._state = Record("state", fields, count)
        self._state_fields = dict(self._state.members)
        self.state: Any = self._state  # What the functions get.
        if env.state_size is not None:
            self.state = self._state_fields["state"]
            self._state_fields["state"] = self.state[:, : env.state_size]

        given = {**env.params, **env.reset_options}
        self._defaults = {name: like_default(name, each, each) for name, each in given.items()}
        self._params = Record("params", self._defaults, count)
        # No reading of the code can tell whether it writes to an array.
        if self.is_compiled and not any(map(np.ndim, self._defaults.values())):
            self._params.is_shared = attributes_assigned(env.reset, env.step).isdisjoint(given)
        self._info = Record("info", env.info or {}, count)
        self.reset_infos = self._info.members
        self._overrides, self._generators = Overrides(count), RowGenerators(count)
        self._lengths = np.zeros(count, np.int64)
        self._failures = np.zeros(count, np.intp if self.is_compiled else object)
        self._table: Table | None = None
        # Infos that are too large for the board are left to the engine, and so are autoresets.
        self.resets_in_step = infos.fits_board(self._info.members)
        self.job = self._job if self.resets_in_step else None

    def describe(self) -> Description:
        env, modes = self.definition, [self.render_mode] if self.render_mode else []
        spaces = env.observation_space, env.action_space
        return Description(*spaces, self.render_mode, {"render_modes": modes})

    def open(self, board: Board) -> None:
        super().open(board)
        env, job, count = self.definition, self._job, self.count
        self._copies = self._plan_copies(board)
        observations = [each if each.ndim > 1 else each[:, None] for each in board.now.arrays]
        generators = self._generators
        columns = {
            **{name: shared(copies.cell, count) for name, copies in self._copies.items()},
            "max_episode_steps": shared(np.int64(env.max_episode_steps or -1), count),
            "cells": job.cells[None],
            "requested": job.rows,
            "due": np.zeros(count, np.int64),  # Room to list the rows to reset.
            "state": self.state,
            "state_bytes": self._state.bytes,
            "initial_state": self._state.initial[None],
            "first_obs": board.now.arrays[0],
            "final_obs": board.final.arrays[0],
            "params": self._params,
            "info": self._info,
            "action": _nest("action", board.action_layout, board.actions),
            "obs": _nest("obs", board.observation_layout, observations),
            "generator": generators.structs if self.is_compiled else generators.objects,
            "reward": board.rewards,
            "terminated": board.terminated,
            "truncated": board.truncated,
            "length": self._lengths,
            "options": self._overrides.countdown,
            "has_tasks": shared(self._overrides.has_tasks, count),
            "tasks": self._overrides.tasks,
            "failure": self._failures,
        }
        block, loop = Group("block", columns), loops.bind(env, self.prepare, self.clear)
        if isinstance(job, _UncompiledJob):
            job.loop = partial(loop, block, 0)
            return
        from stepwell._engines.compiled.kernel.compiler import compile_job

        self._table = table = Table(block, fixed=self.is_specialised)
        job.function = compile_job(loop, table.layout, inline=self.is_specialised)
        job.context = table.address

    def _plan_copies(self, board: Board) -> dict[str, Copies]:
        names = ("clear_info", "after_step", "keep_final", "after_reset")
        plan = {name: Copies() for name in names} | {"undo_options": self._overrides.undo}
        for final, now in zip(board.final.arrays[1:], board.now.arrays[1:], strict=True):
            plan["keep_final"].add(final, now)
        plan["clear_info"].add(self._info.bytes, shared(self._info.initial, self.count))
        if self._info.members and self.resets_in_step:
            infos.add_writing(plan["after_step"], self._info.members, board.now.infos)
            infos.add_writing(plan["keep_final"], self._info.members, board.final.infos)
            infos.add_writing(plan["after_reset"], self.reset_infos, board.now.infos)
        return plan

    def reset(self, rows: Array, seeds: Mapping[int, int], options: Options) -> InfoColumns:
        self._generators.seed(rows, seeds)
        self._overrides.end(rows)
        for alike, given in options:
            try:
                self._override(alike[0] if len(alike) == 1 else alike, given)
            except UsageError as error:
                self.failures |= dict.fromkeys(alike, error)
        valid = np.setdiff1d(rows, list(self.failures)) if self.failures else rows
        self._run(Op.RESET, valid)
        return self._large_infos(self.reset_infos, rows)

    def _override(self, rows: Any, options: Mapping[str, Any]) -> None:
        values = {name: self.check_option(name, value) for name, value in options.items()}
        for name, value in values.items():
            column = self.column(name)
            self._overrides.keep(name, column, rows, column[rows])
            column[rows] = value
        self._overrides.countdown[rows] = loops.NEXT_OPTIONS

    def give_tasks(self, rows: Array, tasks: Tasks, places: Array, stride: int) -> bool:
        checked = [
            {name: self.check_option(name, value) for name, value in (task or {}).items()}
            for task in tasks or ()
        ]
        if checked and not self.resets_in_step:
            return False
        columns = {name: self.column(name) for name in {name for task in checked for name in task}}
        self._overrides.give_tasks(rows, checked, columns, places if checked else rows * 0, stride)
        return True

    def step(self, rows: Array, autoreset: bool) -> InfoColumns:
        self._run(step_op(autoreset and self.resets_in_step), rows)
        return self._large_infos(self._info.members, rows)

    def _large_infos(self, columns: Mapping[str, Array], rows: Array) -> InfoColumns:
        return None if self.resets_in_step else {key: each[rows] for key, each in columns.items()}

    def _run(self, op: Op, rows: Array) -> None:
        if self._job.run(op, rows):
            for row, error in enumerate(self._failures.tolist()):
                if error != 0:
                    self.failures[row] = self.exception(row, error)
            self._failures[:] = 0

    def exception(self, row: int, error: Any) -> Exception:
        """The exception that the loop has noted as `error`."""
        if isinstance(error, Exception):
            return error
        from stepwell._engines.compiled.kernel.numba_internals import exception_of

        return exception_of(error)

    def check_option(self, name: str, value: Any) -> Any:
        """`value` as the column of that name holds it, or a `UsageError`."""
        if name not in self._defaults:
            refuse_unknown([name], self._defaults, "options of this env's reset")
        return like_default(name, value, self._defaults[name])

    def column(self, name: str) -> Array:
        """Return the writable column of a value that options may replace, with a row per env."""
        if self._table and self._params.is_shared:
            self._table.unshare()
            self._params.is_shared = False
        column: Array = self._params.members[name]
        return column

    def get(self, row: int, name: str) -> Any:
        for columns in (self._params.members, self._state_fields):
            if name in columns:
                value = columns[name][row]
                return value.copy() if value.ndim else value.item()
        if name == "state":
            return {name: self.get(row, name) for name in self._state_fields}
        raise AttributeError(no_field("this env", name, self.names()))

    def names(self) -> list[str]:
        """What `set` takes."""
        return list(dict.fromkeys(["state", *self._state_fields, *self.definition.params]))

    def set(self, row: int, name: str, value: Any) -> None:
        if name in self._state_fields:
            self._set_state(row, {name: value})
        elif name == "state":
            if not isinstance(value, Mapping):
                raise UsageError(f"state must be a dict of its fields, not {value!r:.80}.")
            self._set_state(row, value)
        else:
            refuse_unknown([name], self.names(), "attributes to set on this env")
            self.set_column(row, name, value)

    def set_column(self, row: int, name: str, value: Any) -> None:
        checked = self.check_option(name, value)
        self.column(name)[row] = checked
        self._overrides.forget(row, name)

    def _set_state(self, row: int, values: Mapping[str, Any]) -> None:
        fields = self._state_fields
        refuse_unknown(values, fields, "state of this env")
        checked = {
            name: like_array(name, value, fields[name][row], allow_nan=True)
            for name, value in values.items()
        }
        for name, value in checked.items():
            fields[name][row] = value

    def render(self, row: int) -> Any:
        render = self.definition.render
        # The frame may be a part of the state, or a canvas that the next env is drawn on.
        return render and deepcopy(render(self.state_to_draw(row), self._params[row]))

    def state_to_draw(self, row: int) -> Any:
        return self.state[row]

    def identity(self) -> str:
        env = self.definition
        ids = (f"stepwell/{task}" for task, each in classic.TASKS.items() if each.step is env.step)
        fields = (f"{name}: {_form(column)}" for name, column in self._state_fields.items())
        state = ", ".join(fields) if env.state_size is None else env.state_size
        params = [f"{name}{np.shape(env.params[name]) or ''}" for name in sorted(env.params)]
        own = f"the kernel {env.step.__name__}(state[{state}], {params})"
        return f"{next(ids, own)}, max_episode_steps={env.max_episode_steps}"

    def save(self, row: int) -> dict[str, Any]:
        params = self._params.members.items()
        return {
            **{_stored_name(name): column[row] for name, column in self._state_fields.items()},
            "params": {name: column.item(row) for name, column in params if column.ndim == 1},
            **{f"params.{name}": column[row] for name, column in params if column.ndim > 1},
            **{f"before.{name}": value for name, value in self._overrides.of(row)},
            "length": self._lengths.item(row),
            "generator": self._generators.save(row),
        }

    def load(self, row: int, saved: Mapping[str, Any]) -> None:
        for name, column in self._state_fields.items():
            column[row] = saved[_stored_name(name)]
        scalars = saved.get("params", {})
        for name, column in self._params.members.items():
            if (value := scalars.get(name)) is None:
                value = saved.get(f"params.{name}", self._defaults[name])
            if column.ndim > 1 or column.item(row) != value:
                self.column(name)[row] = value
        self._overrides.forget(row)
        self._overrides.countdown[row] = 0
        for key in saved:
            if (name := key.removeprefix("before.")) != key:
                self._overrides.keep(name, self.column(name), row, saved[key])
                self._overrides.countdown[row] = loops.PRESENT_OPTIONS
        self._lengths[row] = saved["length"]
        self._generators.load(row, saved["generator"])

    def renew(self, row: int) -> None:
        self._params.bytes[row] = self._params.initial
        self._overrides.forget(row)

    def reseed(self, row: int, seed: int) -> None:
        self._generators.renew(row, seed)

    def close(self) -> None:
        self._job.threads.close()


def _stored_name(field: str) -> str:
    return field if field == "state" else f"state.{field}"


def _form(column: Array) -> str:
    return f"{column.dtype}{list(column.shape[1:]) or ''}"


def _nest(name: str, layout: Layout, columns: list[Array]) -> Any:
    """The one column of a space, or for a `Dict` a group."""

    def grouped(name: str, part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        return Group(name, {key: grouped(f"{name}.{key}", each) for key, each in part.items()})

    return grouped(name, layout.join(columns))
