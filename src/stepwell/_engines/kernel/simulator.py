"""A block of instances of one `kernels.Env`."""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stepwell import kernels
from stepwell._engines.block import BlockMember, Simulator
from stepwell._engines.kernel import loops
from stepwell._engines.options import like_default, refuse_unknown
from stepwell._errors import UsageError
from stepwell._transport.board import Board
from stepwell._transport.messages import Description
from stepwell._transport.spaces import Array

_BitGeneratorStruct = ctypes.c_size_t * 4  # The state's address, then three functions that draw.
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_NO_ROWS = np.empty(0, np.int64)


class KernelSimulator(Simulator):
    resets_in_step = True

    def __init__(self, env: kernels.Env, count: int) -> None:
        super().__init__()
        self.definition = env
        self.states = np.zeros((count, env.state_size))
        self.params = _records({**env.params, **env.reset_options}, count)
        self._limit = int(env.max_episode_steps or -1)
        self._generators: list[np.random.Generator | None] = [None] * count
        self._addresses = np.zeros((count, 4), np.uintp)
        self._unseeded = set(range(count))

    def describe(self) -> Description:
        env = self.definition
        return Description(env.observation_space, env.action_space, None, {"render_modes": []})

    def open(self, board: Board) -> None:
        env, count = self.definition, len(self.states)
        obs_shape = (count, *(env.observation_space.shape or (1,)))
        self._block = block = loops.Block(
            states=self.states,
            params=self.params,
            generators=self._addresses if env.compiled else self._generators,
            lengths=np.zeros(count, np.int64),
            actions=board.actions[0],
            obs=board.now.arrays[0].reshape(obs_shape),
            final_obs=board.final.arrays[0].reshape(obs_shape),
            rewards=board.rewards,
            terminated=board.terminated,
            truncated=board.truncated,
            ended=np.zeros(count, np.int64),
            cursor=np.zeros(16, np.int64),  # Long enough to share no cache line with another's.
        )
        self._reset_rows: Callable[..., None] = loops.bind(loops.reset_rows, env)
        self._step_rows: Callable[..., int] = loops.bind(loops.step_rows, env)
        if env.compiled:
            from stepwell._engines.kernel.compiler import compile_loop

            rows = np.arange(count)
            self._reset_rows = compile_loop(self._reset_rows, (rows, block, self.params, True))
            self._step_rows = compile_loop(self._step_rows, (rows, block, self._limit))

    def reset(self, rows: Array, seeds: Mapping[int, int], options: dict[str, Any] | None) -> None:
        defaults = self.definition.reset_options
        params = self.params.copy() if options else self.params
        refuse_unknown(options or (), defaults, "options of this env's reset")
        for name, value in (options or {}).items():
            params[name] = like_default(name, value, defaults[name])
        unseeded = self._unseeded.intersection(rows.tolist()) if self._unseeded else ()
        for row in {*seeds, *unseeded}:
            self._seed(row, seeds.get(row))
        self._reset(rows, params, False)

    def _reset(self, rows: Array, params: Array, keep_last: bool) -> None:
        while len(rows):
            try:
                self._reset_rows(rows, self._block, params, keep_last)
                return
            except Exception as error:
                _, rows = self._split_at_failure(rows, error)

    def step(self, rows: Array, autoreset: bool) -> None:
        block = self._block
        while len(rows):
            try:
                count = self._step_rows(rows, block, self._limit)
                ended, rows = block.ended[:count], _NO_ROWS
            except Exception as error:
                stepped, rows = self._split_at_failure(rows, error)
                ended = stepped[block.terminated[stepped] | block.truncated[stepped]]
            if autoreset:
                self._reset(ended, self.params, True)

    def _split_at_failure(self, rows: Array, error: Exception) -> tuple[Array, Array]:
        """Blame the row that was running, and return those before it and those after."""
        position = int(self._block.cursor[0])
        self.failures[int(rows[position])] = error
        return rows[:position], rows[position + 1 :]

    def _seed(self, row: int, seed: int | None) -> None:
        self._generators[row] = generator = np.random.default_rng(seed)
        struct = _open_capsule(generator.bit_generator.capsule, b"BitGenerator")
        self._addresses[row] = _BitGeneratorStruct.from_address(struct)
        self._unseeded.discard(row)

    def env(self, row: int) -> BlockMember:
        return _Instance(self, row)


class _Instance(BlockMember):
    """Gives `get_attr` and `set_attr` one env's `state` and params."""

    def __init__(self, simulator: KernelSimulator, row: int) -> None:
        super().__init__(simulator.describe())
        self._name, self._defaults = repr(simulator.definition), simulator.definition.params
        self._state, self._params = simulator.states[row], simulator.params[row]
        self.state = self._state.copy()
        vars(self).update({name: self._params[name].item() for name in self._defaults})

    def __repr__(self) -> str:
        return self._name

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        refuse_unknown([name], ["state", *self._defaults], "attributes to set on this env")
        if name != "state":
            self._params[name] = like_default(name, value, self._defaults[name])
        elif np.shape(value) == self._state.shape:
            self._state[:] = value
        else:
            raise UsageError(f"state must have shape {self._state.shape}, not {np.shape(value)}.")


def _records(defaults: Mapping[str, Any], count: int) -> Array:
    """Rows whose fields can be read as attributes, in Python as in compiled code."""
    values = {name: like_default(name, value, value) for name, value in defaults.items()}
    values = values or {"_": False}  # Numba cannot index an array of empty records.
    fields = np.dtype([(name, type(value)) for name, value in values.items()], align=True)
    return np.array([tuple(values.values())] * count, np.dtype((np.record, fields)))
