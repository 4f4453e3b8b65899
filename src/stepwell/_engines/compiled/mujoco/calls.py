"""Calls MuJoCo for compiled kernels. This code is compiled once, for all kernels and models.

Each thread has a slot: an `MjData`, and copies of the model's struct that share its arrays. A call
points a struct at the env's own arrays, loads the env's state, runs MuJoCo and stores the state.
"""

from copy import copy as copy_of
from typing import Any

import mujoco
import numpy as np

from stepwell._engines.compiled.kernel import copies
from stepwell._engines.compiled.kernel.columns import Group, Table, shared
from stepwell._engines.compiled.kernel.compiler import compile_job
from stepwell._engines.compiled.kernel.copies import Copies, copy, peek
from stepwell._engines.compiled.kernel.loops import row_of
from stepwell._engines.compiled.kernel.numba_internals import c_function, call_c
from stepwell._engines.compiled.mujoco import internals, methods  # noqa: F401
from stepwell._engines.compiled.mujoco.pairs import Pairs, list_pairs
from stepwell._engines.compiled.mujoco.physics import INTEGRATION, Physics, model_value
from stepwell._engines.compiled.mujoco.state import FUNCTIONS, RESET
from stepwell._values.spaces import Array

_MESSAGE_BYTES = 1024
_C_INT = 2**32 - 1  # The bits of a register that hold a C `int`.
_MUJOCO_FUNCTIONS = ("mj_step", "mj_getState", "mj_setState", "mjb_apply", "mjb_error")
_SEARCHING, _LISTING = 0, 1  # The structs of a slot.
_TRIAL_STEPS = 100


def _run(table: int, thread: int, row: int, request: int) -> None:
    env = row_of(table, row, thread)
    slot = row_of(table, row if env.has_own_slot else thread, thread)

    # Listed pairs would bypass a filter of the user's.
    may_list = env.has_pairs and request != RESET and not peek(env.contact_filter)
    way = _LISTING if may_list else _SEARCHING
    entry = env.must_match
    while peek(entry):
        own = peek(entry + copies.SOURCE) + row * peek(entry + copies.SOURCE_STRIDE)
        if call_c(env.memcmp, (peek(entry), own, peek(entry + copies.SIZE))) & _C_INT:
            way = _SEARCHING
        entry += copies.ENTRY_BYTES
    if way == _LISTING and env.mixes_friction:
        for pair in range(len(env.friction_geoms)):
            one, other = env.friction_geoms[pair, 0], env.friction_geoms[pair, 1]
            for place in range(5):
                axis = (0, 0, 1, 2, 2)[place]
                friction = max(env.geom_friction[one, axis], env.geom_friction[other, axis])
                slot.pair_friction[pair, place] = friction

    model, data, state = slot.models[way], slot.data, env.state.ctypes.data
    call_c(env.mj_setState, (model, data, state, INTEGRATION))
    copy(slot.inputs[way], row, row)
    call = slot.call
    call[0] = env.mj_step if request > 0 else env.functions[-request]
    call[1], call[2] = model, data
    left, failed = max(request, 1), 0
    call_c(env.set_key, (env.clock_key, 1))
    while left and not failed:
        call[3] = min(left, env.most_repeats)
        left -= call[3]
        failed = call_c(env.mjb_apply, (slot.guard, 0, 0, env.repeat, call.ctypes.data, 0)) & _C_INT
    call_c(env.set_key, (env.clock_key, 0))
    if failed:
        text = call_c(env.mjb_error, (slot.guard, 0))
        call_c(env.strncpy, (env.message.ctypes.data, text, _MESSAGE_BYTES))
        call_c(env.functions[RESET], (slot.models[_SEARCHING], data))  # Its stack is still in use.
        env.contacts = 0
    else:
        call_c(env.mj_getState, (model, data, state, INTEGRATION))
        copy(slot.outputs, row, row)


class CompiledCalls:
    """`datas` has an `MjData` for each thread, or with `own` one for each env."""

    def __init__(self, physics: Physics, datas: list[Any], *, own: bool) -> None:
        model, count, slots = physics.model, physics.count, len(datas)
        internals.check_layouts(model, datas[0])
        self._physics, self._datas = physics, datas
        self._guards = [internals.Guard() for _ in datas]
        self.contacts, self.contact_count = np.zeros(count, np.intp), np.zeros(count, np.intc)
        self._messages = np.zeros((count, _MESSAGE_BYTES), np.uint8)
        self._structs = np.tile(internals.struct_of(model), (slots, 2))
        self._pairs = pairs = None if own else _exact_pairs(model)
        friction = pairs.fields["pair_friction"] if pairs else np.zeros((0, 5))
        self._pair_friction = np.repeat(friction[None], slots, axis=0)
        for slot in range(slots if pairs else 0):
            listing = self._structs[slot, _LISTING, ...]
            _list_in(listing, pairs)
            listing["pair_friction"] = self._pair_friction[slot].ctypes.data
        self._must_match = Copies()  # Its entries are compared, not copied.
        self._inputs = [(Copies(), Copies()) for _ in datas]
        self._outputs = [Copies() for _ in datas]
        self._lists = np.zeros((slots, 3), np.int64)  # The addresses of those.
        self._mixes_friction = np.zeros((), bool)
        self._carry_data()
        self._followed: set[str] = set()
        self._own, self._fixed_friction = own, shared(model.geom_friction, count)
        self._repeat, self._clock_key = internals.repeater(), internals.quiet_clock()
        self._address = np.zeros((), np.int64)
        self.table_address = shared(self._address, count)
        self._follow()
        self.function = compile_job(_run, self._table.layout)

    def _carry_data(self) -> None:
        for data, inputs, outputs in zip(self._datas, self._inputs, self._outputs, strict=True):
            struct = internals.struct_of(data)
            for field, column in self._physics.carried.items():
                is_pointer = column.ndim > 1 and not struct[field].ndim
                place = int(struct[field]) if is_pointer else struct[field].ctypes.data
                outputs.add(column, place)
                for each in inputs if column.ndim > 1 else ():  # Counts describe the arena.
                    each.add(place, column)
            outputs.add(self.contacts, struct["contact"].ctypes.data)
            outputs.add(self.contact_count, struct["ncon"].ctypes.data)

    def follow_varied(self) -> None:
        """Take in the model's fields of which the envs have lately got their own."""
        if self._physics.varied.keys() != self._followed:
            self._follow()

    def _follow(self) -> None:
        physics, pairs = self._physics, self._pairs
        for field in sorted(physics.varied.keys() - self._followed):
            self._followed.add(field)
            column = source = physics.varied[field]
            if not field.startswith("opt."):
                source = column.ctypes.data + column.strides[0] * np.arange(physics.count)
            ways = [_SEARCHING]
            if pairs and pairs.follows(field):
                ways.append(_LISTING)
                self._mixes_friction |= field == "geom_friction"
            else:
                self._must_match.add(shared(model_value(physics.model, field), 1), column)
            for structs, inputs in zip(self._structs, self._inputs, strict=True):
                for way in ways:
                    place = structs[way, ...]
                    for name in field.split("."):
                        place = place[name]
                    inputs[way].add(place.ctypes.data, source)
        for lists, inputs, outputs in zip(self._lists, self._inputs, self._outputs, strict=True):
            lists[:] = inputs[_SEARCHING].cell, inputs[_LISTING].cell, outputs.cell
        self._table = Table(self._columns(), fixed=False)
        self._address[()] = self._table.address

    def _columns(self) -> Group:
        """Some have a row per env and some a row per slot. The rest are the same for all."""
        physics, pairs, structs = self._physics, self._pairs, self._structs
        geoms = pairs.friction_geoms if pairs else None
        constants = {
            **{name: internals.function(name) for name in _MUJOCO_FUNCTIONS},
            **{name: c_function(name) for name in ("memcmp", "strncpy")},
            "set_key": internals.python_function("PyThread_tss_set"),
            "functions": np.array([internals.function(name) for name in FUNCTIONS]),
            "contact_filter": internals.function("mjcb_contactfilter"),
            "repeat": self._repeat,
            "most_repeats": internals.MOST_REPEATS,
            "clock_key": self._clock_key,
            "has_own_slot": self._own,
            "has_pairs": pairs is not None,
            "must_match": self._must_match.cell,
            "mixes_friction": self._mixes_friction,
            "friction_geoms": np.zeros((0, 2), np.int64) if geoms is None else geoms,
        }
        friction = physics.varied.get("geom_friction", self._fixed_friction).view()
        friction.flags.writeable = False
        places = structs.ctypes.data + structs.itemsize * np.arange(structs.size)
        columns = {
            **{name: shared(value, 2) for name, value in constants.items()},
            "state": physics.states,
            "geom_friction": friction,
            "contacts": self.contacts,
            "message": self._messages,
            "models": places.reshape(structs.shape),
            "data": np.array([internals.address(data) for data in self._datas]),
            "guard": np.array([guard.address for guard in self._guards]),
            "inputs": self._lists[:, :2],
            "outputs": self._lists[:, 2],
            "pair_friction": self._pair_friction,
            "call": np.zeros((len(structs), 16), np.int64),  # Far enough apart for two cores.
        }
        return Group("calls", columns)

    def take_error(self, row: int) -> Exception | None:
        """The error that MuJoCo has raised for this env, if any."""
        text = self._messages[row].tobytes().partition(b"\0")[0]
        self._messages[row] = 0
        return mujoco.FatalError(text.decode(errors="replace")) if text else None


def _list_in(struct: Array, pairs: Any) -> None:
    struct["npair"] = count = len(pairs.fields["pair_dim"])
    for field, values in pairs.fields.items():
        struct[field] = values.ctypes.data
    if not count:
        struct["opt"]["disableflags"] |= int(mujoco.mjtDisableBit.mjDSBL_CONTACT)


def _exact_pairs(model: Any) -> Pairs | None:
    """The list of pairs, if a short trial also ends in the same bits as it does with the search."""
    try:
        pairs = list_pairs(model)
    except (AttributeError, mujoco.FatalError):  # Another release, or a model with little memory.
        return None
    if not pairs:
        return None
    searching, listing = (copy_of(model) for _ in range(2))
    struct = internals.struct_of(listing)
    before, ends = struct.copy(), []
    datas = mujoco.MjData(searching), mujoco.MjData(listing)
    try:
        _list_in(struct, pairs)
        for each, data in zip((searching, listing), datas, strict=True):
            mujoco.mj_step(each, data, _TRIAL_STEPS)
            ends.append(data.qpos.tobytes() + data.qvel.tobytes())
    except mujoco.FatalError:
        return None
    finally:
        struct[...] = before
    return pairs if ends[0] == ends[1] else None
